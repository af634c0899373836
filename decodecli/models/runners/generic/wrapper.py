"""One way to call every transformers model, whose signatures differ by family and by version."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from decodecli.models.logits import rows_of
from decodecli.models.runners.contract import ForwardInput, ForwardOutput, KVState, ModelShape
from decodecli.models.runners.transfer import Summariser, download

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_WINDOW_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# These name a length in their config, but nothing in the model depends on it.
_NO_WINDOW = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "rwkv", "xlnet")


class Wrapped:
    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.config = model.config.get_text_config(decoder=True)
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        # Forwards swallow keywords that they do not know, so only the signature says what they take.
        self.parameters = set(inspect.signature(model.forward).parameters)
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        self.positions_name = self.decoder_name("position_ids")
        self.takes_positions = self.positions_name in self.parameters
        self.summariser: Summariser | None = None  # On a CPU there is no crossing for one to save.

    def decoder_name(self, name: str) -> str:
        return f"decoder_{name}" if self.encoder_decoder else name

    def shape(self) -> ModelShape:
        window = next((found for name in _WINDOW_NAMES if (found := getattr(self.config, name, None))), None)
        window = None if self.config.model_type in _NO_WINDOW or (window or 0) <= 0 else window
        with torch.inference_mode():  # configs name these two in many ways; one token through the model settles them
            source = self.encode([(0,)]) if self.encoder_decoder else ()
            output = self.call(self.tensor([[0]]), [ForwardInput((0,), layers=frozenset([0]))], *source)
        states = self._hidden_states(output) or [output.logits[..., :0]]
        layers = len(states) - 1
        tied = bool(getattr(self.model.config, "tie_word_embeddings", False))
        shape = ModelShape(output.logits.shape[-1], layers, window, self.encoder_decoder, window, tied=tied)
        heads = getattr(self.config, "num_attention_heads", 0)
        if type(heads) is not int or not heads:
            return shape
        kv_heads = getattr(self.config, "num_key_value_heads", None) or heads
        head_width = getattr(self.config, "head_dim", None) or states[0].shape[-1] // heads
        token_bytes = 2 * layers * kv_heads * head_width * states[0].element_size()
        # The scores, their bias and their softmax are each a float for every head.
        pair_bytes = 12 * heads if window is None else 0
        return replace(shape, token_bytes=token_bytes, pair_bytes=pair_bytes)

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.model.device)

    def encode(self, sources: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """The encoder's output [sources, longest, width] and its mask [sources, longest], padded on the right."""
        longest = max(map(len, sources))
        ids = self.tensor([[*source, *[0] * (longest - len(source))] for source in sources])
        mask = self.tensor([[1] * len(source) + [0] * (longest - len(source)) for source in sources])
        return self.model.get_encoder()(input_ids=ids, attention_mask=mask)[0], mask

    def call(
        self,
        ids: torch.Tensor,  # [rows, new]
        feeds: Sequence[ForwardInput],
        encoded: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
        *,
        cache: Any = None,
        use_cache: bool = False,
        mask: torch.Tensor | None = None,  # [rows, past + new]
        positions: torch.Tensor | None = None,  # [rows, new]
    ) -> Any:
        inputs: dict[str, Any] = {self.decoder_name("input_ids"): ids, "use_cache": use_cache}
        if encoded is not None:
            inputs.update(encoder_outputs=self._encoder_output(encoded), attention_mask=source_mask)
        if cache is not None:
            inputs[str(self.cache_name)] = cache
        if mask is not None:
            inputs[self.decoder_name("attention_mask")] = mask
        if positions is not None and self.takes_positions:
            inputs[self.positions_name] = positions
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = self._logits_to_keep(_scored_columns(feeds))
        return self.model(**inputs, output_hidden_states=any(feed.layers for feed in feeds), return_dict=True)

    def readings(
        self, output: Any, feeds: Sequence[ForwardInput], states: Sequence[Sequence[KVState | None]]
    ) -> list[ForwardOutput]:
        """Rows are aligned at their ends. What the feeds want of them crosses to the host at once."""
        logits = _wanted_logits(output.logits, feeds)
        wanted = [(row, layer) for row, feed in enumerate(feeds) for layer in feed.layers]
        tensors = [self._hidden_states(output)[layer][row, -len(feeds[row].tokens) :] for row, layer in wanted]
        if self.summariser is None:
            rows = iter(rows_of(*download([logits])))
            hidden = download(tensors) if tensors else []
        else:
            summaries, *hidden = download([self.summariser.summarise(logits), *tensors])
            rows = iter(self.summariser.rows_of(logits, summaries))

        found = dict(zip(wanted, hidden, strict=True))
        readings = []
        for row, feed in enumerate(feeds):
            own_hidden = {layer: found[row, layer] for layer in feed.layers}
            readings.append(ForwardOutput(states[row], list(islice(rows, len(feed.logits_at))), own_hidden))
        return readings

    def _logits_to_keep(self, columns: Sequence[int]) -> int | torch.Tensor:
        """A count where the columns are the last few, since every model takes that. Otherwise their indices."""
        return len(columns) if columns[0] == -len(columns) else self.tensor(columns)

    def cache_of(self, output: Any) -> Any:
        return next((output[name] for name in _CACHE_NAMES if name in output), None)

    def _hidden_states(self, output: Any) -> Any:
        return getattr(output, self.decoder_name("hidden_states"), None)

    def _encoder_output(self, encoded: torch.Tensor) -> Any:
        from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

        return (MoEModelOutput if hasattr(self.config, "num_experts") else BaseModelOutput)(last_hidden_state=encoded)


def _wanted_logits(logits: torch.Tensor, feeds: Sequence[ForwardInput]) -> torch.Tensor:
    """[rows, columns, vocabulary] to those that the feeds ask for, one after another."""
    columns = _scored_columns(feeds)
    if logits.shape[1] != len(columns):  # The model scored every position.
        columns = list(range(-logits.shape[1], 0))
    if all(len(feed.logits_at) == len(columns) for feed in feeds):
        return logits.flatten(0, 1)
    places = {offset: place for place, offset in enumerate(columns)}
    wanted = [row * len(columns) + places[offset] for row, feed in enumerate(feeds) for offset in feed.logits_at]
    return logits.flatten(0, 1)[wanted]


def _scored_columns(feeds: Sequence[ForwardInput]) -> list[int]:
    """Counted from the end. The last is always among them, since a model cannot be asked for none."""
    return sorted({-1, *(offset for feed in feeds for offset in feed.logits_at)})
