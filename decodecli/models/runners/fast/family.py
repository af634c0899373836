"""What the runner asks of a model family, and the allow-list that guards each one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.ops import Sent, Tensor
from decodecli.models.runners.fast.weights import Linear, Unsupported

# Keys that say nothing about the forward pass at inference.
_INERT = {
    *("architectures", "model_type", "dtype", "torch_dtype", "transformers_version", "transformers.js_config"),
    *("initializer_range", "use_cache", "task_specific_params", "id2label", "label2id", "gradient_checkpointing"),
    *("output_past", "return_dict", "do_sample", "max_length", "attention_dropout", "problem_type", "num_labels"),
    *("output_hidden_states", "output_attentions", "cache_implementation", "hidden_dropout", "classifier_dropout"),
}


class Family(Protocol):
    shape: ModelShape
    kv_heads: int
    head_width: int
    head: Linear

    def hidden_states(self, rows: Sent, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        """As transformers lists them: the input of each layer, then the final norm's output. Each is [rows, width]."""
        ...

    def encode(self, rows: Sent, caches: Sequence[Tensor]) -> None:
        """Fill the slots of whole sources with the keys and values that each layer will cross-attend to."""
        raise NotImplementedError("this model has no encoder")

    def logits(self, x: Tensor) -> Tensor:
        """The head, and whatever the family does after it."""
        ...


def check_config(config: Mapping[str, Any], read: Sequence[str], only: Mapping[str, Sequence[Any]]) -> None:
    """Every key must be one that we `read`, one whose value is among the `only` ones we implement, or inert."""
    for key, value in config.items():
        inert = key in _INERT or key.startswith(("_", "summary_", "unsloth")) or key.endswith(("_token_id", "_pdrop"))
        is_text = key in read and isinstance(value, str)  # "false" would count as true
        if is_text or (key in only and value not in only[key]):
            raise Unsupported(f"its config has {key} = {value!r:.40}")
        if key not in only and key not in read and not inert and value is not None:
            raise Unsupported(f"its config has the unrecognised key {key}")


def sizes(config: Mapping[str, Any], *keys: str) -> list[int]:
    """Defaults differ between families and releases, so a size that is not stated is left to transformers."""
    if missing := [key for key in keys if type(config.get(key)) is not int or config[key] < 1]:
        raise Unsupported(f"its config does not state {missing[0]}")
    return [config[key] for key in keys]
