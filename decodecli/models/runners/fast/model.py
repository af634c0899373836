"""The interface of a fast model, and the checks that a config asks for nothing that the model does not implement."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.idle_keys import is_idle
from decodecli.models.runners.fast.ops import DeviceBatch, Tensor
from decodecli.models.runners.fast.weights import Linear, Unsupported

Config = Mapping[str, Any]
Allowed = dict[str, list[Any]]  # The values that we implement, for each config key that has others too.

# transformers reads these config keys, but they have no effect on the forward pass at inference.
_UNUSED = {
    *("architectures", "model_type", "dtype", "torch_dtype", "transformers_version", "transformers.js_config"),
    *("initializer_range", "use_cache", "task_specific_params", "id2label", "label2id", "gradient_checkpointing"),
    *("output_past", "return_dict", "do_sample", "max_length", "attention_dropout", "problem_type", "num_labels"),
    *("output_hidden_states", "output_attentions", "cache_implementation", "hidden_dropout", "classifier_dropout"),
}


class FastModel(Protocol):
    shape: ModelShape
    kv_heads: int
    head_width: int
    head: Linear

    def hidden_states(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield each layer's input and then the final norm's output, as transformers lists them: [rows, width]."""

    def encode(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> None:
        """Run the encoder, and write every decoder layer's cross-attention keys and values to the batch's slots."""
        raise NotImplementedError("this model has no encoder")

    def logits(self, x: Tensor) -> Tensor:
        """Apply the LM head, with any scaling or capping that the model family adds."""
        return self.head(x)


def check_config(config: Config, known: Sequence[str], allowed: Allowed) -> None:
    """Raise Unsupported unless every key is `known`, has an `allowed` value, or has no effect."""
    for key, value in config.items():
        unused = key in _UNUSED or key.startswith(("_", "summary_", "unsloth")) or key.endswith(("_token_id", "_pdrop"))
        is_text = key in known and isinstance(value, str)  # The string "false" would count as true.
        if is_text or (key in allowed and value not in allowed[key]):
            raise Unsupported(f"its config has {key} = {value!r:.40}")
        is_handled = key in allowed or key in known or unused or value is None
        if not is_handled and not is_idle(config["model_type"], key):
            raise Unsupported(f"its config has the unrecognised key {key}")


def required_sizes(config: Config, *keys: str) -> list[int]:
    """Defaults vary between families and releases, so a config that omits a size is left to the generic runner."""
    if missing := [key for key in keys if type(config.get(key)) is not int or config[key] < 1]:
        raise Unsupported(f"its config does not state {missing[0]}")
    return [config[key] for key in keys]
