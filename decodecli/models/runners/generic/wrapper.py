"""A uniform way to call transformers models, whose signatures vary by family and by version."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

from decodecli.errors import ModelError
from decodecli.models.arrays import Ints
from decodecli.models.logits import split_logits
from decodecli.models.multimodal import text_side
from decodecli.models.runners.contract import ForwardInput, ForwardOutput, HiddenStates, KVState, ModelShape
from decodecli.models.runners.fast.rope import scaled_window
from decodecli.models.runners.outputs import logits_by_input, wanted_exits, whole_rows
from decodecli.models.runners.transfer import Summariser, download, upload

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_WINDOW_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# These families state a length in their config, but nothing in the model depends on that length.
_NO_WINDOW = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "rwkv", "xlnet")


class ModelWrapper:
    def __init__(self, module: Any, *, on_kernel: bool) -> None:
        self.module = module = text_side(module).eval()
        self.on_kernel = on_kernel  # Whether the module's linear layers have been moved to the CPU kernel.
        self.config = module.config.get_text_config(decoder=True)
        self.encoder_decoder = bool(module.config.is_encoder_decoder)
        # A forward method silently accepts unknown keywords, so only its signature shows what it supports.
        self.parameters = set(inspect.signature(module.forward).parameters)
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        # FSMT masks later tokens only if it gets `input_ids` and uses no cache.
        self._is_fsmt = self.config.model_type == "fsmt"
        if self._is_fsmt:
            self.cache_name = None
        self.takes_positions = self._decoder_name("position_ids") in self.parameters
        self.summariser: Summariser | None = None  # A CPU has none, since it has no transfer to save.

        # Configs name their sizes in many ways and do not describe hidden states, so one token is run to find out.
        with torch.inference_mode():
            source = self.encode([(0,)]) if self.encoder_decoder else ()
            result = self.call(self.tensor([[0]]), [ForwardInput((0,), layers=frozenset([0]))], *source)
            states = self._states_of(result) or ()
            self.shape = self._measure_shape(result.logits, states)
            self.hidden_states, usable = _usable_states(states)
            self.lm_head = self._head_accepts(usable)
            self._check_causal(source)

    def tensor(self, values: Any) -> torch.Tensor:
        return upload([np.asarray(values)], self.module.device)[0]

    def encode(self, sources: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """The encoder's output [sources, longest, width] and its mask [sources, longest], padded on the right."""
        ids = self.tensor(pad_rows(sources, 0, "right"))
        mask = self.tensor(pad_rows([[1] * len(source) for source in sources], 0, "right"))
        return self.module.get_encoder()(input_ids=ids, attention_mask=mask)[0], mask

    def call(
        self,
        ids: torch.Tensor,  # [rows, new]
        batch: Sequence[ForwardInput],
        encoded: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
        *,
        cache: Any = None,
        use_cache: bool = False,  # A `cache` implies this.
        mask: torch.Tensor | None = None,  # [rows, past + new]
        positions: torch.Tensor | None = None,  # [rows, new]
    ) -> Any:
        kwargs: dict[str, Any] = {self._decoder_name("input_ids"): ids, "use_cache": use_cache or cache is not None}
        if encoded is not None:
            output_type = MoEModelOutput if hasattr(self.config, "num_experts") else BaseModelOutput
            kwargs.update(encoder_outputs=output_type(last_hidden_state=encoded), attention_mask=source_mask)
        if self._is_fsmt:
            kwargs["input_ids"] = ids  # Their values are not used.
        if cache is not None:
            kwargs[str(self.cache_name)] = cache
        if mask is not None:
            kwargs[self._decoder_name("attention_mask")] = mask
        if positions is not None and self.takes_positions:
            kwargs[self._decoder_name("position_ids")] = positions
        if "logits_to_keep" in self.parameters:
            # Every model takes a count of final positions, so indices are passed only when a count will not do.
            columns = _logits_columns(batch)
            kwargs["logits_to_keep"] = len(columns) if columns[0] == -len(columns) else self.tensor(columns)
        needs_states = any(seq.layers or seq.spec.exits for seq in batch)
        return self.module(**kwargs, output_hidden_states=needs_states, return_dict=True)

    def split_result(
        self, result: Any, batch: Sequence[ForwardInput], states: Sequence[Sequence[KVState | None]]
    ) -> list[ForwardOutput]:
        """Split a call's result, whose rows are aligned at their ends. The wanted parts are downloaded together."""
        logits = _wanted_logits(result.logits, batch)
        wanted = [(row, layer) for row, seq in enumerate(batch) for layer in seq.layers]
        tensors = [self._states_of(result)[layer][row, -len(batch[row].tokens) :] for row, layer in wanted]
        if exits := list(wanted_exits(batch)):
            places = [(row, offset) for row, seq in enumerate(batch) for offset in seq.logits_at]
            exit_states = torch.stack([self._states_of(result)[layer][places[row]].to(logits) for row, layer in exits])
            tensors.append(self.module.get_output_embeddings()(exit_states.to(self.module.device, self.module.dtype)))
        if self.summariser is None:
            rows = split_logits(*download([logits]))
            hidden = download(tensors) if tensors else []
        else:
            rows, hidden = self.summariser.to_host(
                logits, self.summariser.summarise(logits), whole_rows(batch), tensors
            )

        by_input = logits_by_input(batch, rows, hidden.pop() if exits else None)
        by_row_and_layer = dict(zip(wanted, hidden, strict=True))
        return [
            ForwardOutput(states[row], by_input[row], {layer: by_row_and_layer[row, layer] for layer in seq.layers})
            for row, seq in enumerate(batch)
        ]

    def new_cache(self) -> Any:
        """The cache that a causal model builds for itself, after one token."""
        with torch.inference_mode():
            return self.cache_of(self.call(self.tensor([[0]]), [ForwardInput((0,))], use_cache=True))

    def cache_of(self, result: Any) -> Any:
        return next((result[name] for name in _CACHE_NAMES if name in result), None)

    def _states_of(self, result: Any) -> Any:
        return getattr(result, self._decoder_name("hidden_states"), None)

    def _decoder_name(self, name: str) -> str:
        return f"decoder_{name}" if self.encoder_decoder else name

    def _measure_shape(self, logits: torch.Tensor, states: Sequence[torch.Tensor]) -> ModelShape:
        stated = next((found for name in _WINDOW_NAMES if (found := getattr(self.config, name, None))), None)
        stated = None if self.config.model_type in _NO_WINDOW or (stated or 0) <= 0 else stated
        window = stated and scaled_window(self.config.to_dict(), stated)
        first, *later = states or [logits[..., :0]]
        tied = bool(getattr(self.module.config, "tie_word_embeddings", False))
        shape = ModelShape(logits.shape[-1], len(later), window, self.encoder_decoder, stated, tied=tied)
        configs = [self.config] * shape.layers
        if getattr(self.config, "is_heterogeneous", False):  # Gemma 4 has wider heads in its global layers.
            configs = list(self.config.per_layer_config)
        heads = [getattr(config, "num_attention_heads", 0) for config in configs]
        if not heads or not all(type(count) is int and count for count in heads):
            return shape
        # The last layers of Gemma 3n and Gemma 4 read the keys and values of earlier layers.
        caching = configs[: len(configs) - (getattr(self.config, "num_kv_shared_layers", None) or 0)]
        token_bytes = 2 * sum(_key_width(config, first.shape[-1]) for config in caching) * first.element_size()
        # For each head, a pair of tokens has three floats: a score, its bias and its softmax.
        return replace(shape, token_bytes=token_bytes, pair_bytes=12 * max(heads) if window is None else 0)

    def _check_causal(self, source: Sequence[torch.Tensor]) -> None:
        """Refuse a model that looks ahead, since it would give wrong logits for a cached prefix or a scored text."""
        rows = [[token % self.shape.vocabulary for token in row] for row in ((11, 12, 13, 14), (11, 12, 15, 16))]
        batch = [ForwardInput(tuple(row), logits_at=(-4, -3, -2, -1)) for row in rows]
        result = self.call(self.tensor(rows), batch, *(torch.cat([one, one]) for one in source))
        logits, other = result.logits[:, -4:-2].float()
        tolerance = 1e-3 if self.module.dtype == torch.float32 else 0.05
        if (logits - other).abs().max() > tolerance * logits.abs().max():
            raise ModelError("its attention is bidirectional, so its logits for a token depend on the tokens after it")

    def _head_accepts(self, states: Sequence[torch.Tensor]) -> bool:
        """Some models, such as OPT-350m, project their hidden states to another width before the LM head."""
        by_width = {one.shape[-1]: one[0].to(self.module.device, self.module.dtype) for one in states}
        try:
            shapes = {self.module.get_output_embeddings()(one).shape for one in by_width.values()}
        except Exception:  # The head may be missing, or may be any module.
            return False
        return shapes == {(1, self.shape.vocabulary)}


def pad_rows(rows: Sequence[Any], filler: int, side: Literal["left", "right"]) -> Ints:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[slice(-len(row), None) if side == "left" else slice(len(row))] = row
    return padded


def _key_width(config: Any, width: int) -> int:
    """The number of values in one token's keys, in a layer of the given width."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(kv_heads * (getattr(config, "head_dim", None) or width // heads))


def _usable_states(states: Sequence[torch.Tensor]) -> tuple[HiddenStates, Sequence[torch.Tensor]]:
    """Find the hidden states of a one-token pass that are [1, 1, width]. Some models have several residual streams."""
    is_usable = [torch.is_tensor(one) and one.shape[:-1] == (1, 1) for one in states]
    if not states or not is_usable[-1]:
        return "none", ()
    return ("all", states) if all(is_usable) else ("last", states[-1:])


def _wanted_logits(logits: torch.Tensor, batch: Sequence[ForwardInput]) -> torch.Tensor:
    """Select the logits that the batch asks for: [rows, columns, vocabulary] to [wanted, vocabulary]."""
    columns = _logits_columns(batch)
    if logits.shape[1] != len(columns):  # The model returned logits for every position.
        columns = list(range(-logits.shape[1], 0))
    if all(len(seq.logits_at) == len(columns) for seq in batch):
        return logits.flatten(0, 1)
    index_of = {offset: index for index, offset in enumerate(columns)}
    wanted = [row * len(columns) + index_of[offset] for row, seq in enumerate(batch) for offset in seq.logits_at]
    # Indexing with the list itself would upload it with a blocking copy.
    return logits.flatten(0, 1)[upload([np.array(wanted, np.int64)], logits.device)[0]]


def _logits_columns(batch: Sequence[ForwardInput]) -> list[int]:
    """The negative positions whose logits are wanted. The last is always included, as a model cannot return none."""
    return sorted({-1, *(offset for seq in batch for offset in seq.logits_at)})
