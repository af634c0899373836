"""Small random models, saved as ordinary checkpoints, for checking a device without a download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from decodecli.models.quiet import quiet_transformers

VOCABULARY = 2048
_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": 1}
# A device picks its attention kernel by the width of a head, which is 64 or 128 in most real models.
SIZES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 2048},
    "llama": _LLAMA | {"num_attention_heads": 2, "head_dim": 128},
    "mistral": _LLAMA | {"num_attention_heads": 2, "head_dim": 64, "sliding_window": 24},
    "lfm2": _LLAMA | {"num_attention_heads": 2, "layer_types": ["conv", "full_attention"]},
    "t5": {"d_model": 128, "d_kv": 64, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}


class TinyModel:
    def __init__(self, family: str, folder: Path) -> None:
        ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(family, **ids, **SIZES[family])
        self.family = family
        self.is_encoder_decoder = bool(config.is_encoder_decoder)
        self._logprobs: dict[tuple[tuple[int, ...], ...], list[float]] = {}
        auto_model = (
            transformers.AutoModelForSeq2SeqLM if self.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
        with torch.random.fork_rng(devices=[]), quiet_transformers():
            torch.manual_seed(0)
            self._model = auto_model.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
            # Fresh weights are so small that a wrong mask or position would hardly change the logits.
            for parameter in self._model.parameters():
                parameter += torch.randn_like(parameter) * 0.04
            self._model.save_pretrained(folder)
            _tokenizer().save_pretrained(folder)

    def logprobs(self, prompt: Sequence[int], output: Sequence[int]) -> list[float]:
        """The log-probability of each output token, from one uncached forward pass on the CPU in float32."""
        key = tuple(prompt), tuple(output)
        if key not in self._logprobs:  # Most runners and dtypes choose the same tokens.
            logits = self._logits(prompt, output)
            self._logprobs[key] = logits.log_softmax(-1)[range(len(output)), list(output)].tolist()
        return self._logprobs[key]

    @torch.inference_mode()
    def _logits(self, prompt: Sequence[int], output: Sequence[int]) -> Any:
        if self.is_encoder_decoder:
            return self._model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *output[:-1]]])).logits[0]
        return self._model(torch.tensor([[*prompt, *output[:-1]]]), logits_to_keep=len(output)).logits[0]


def _tokenizer() -> Any:
    words = [*_SPECIAL.values(), *(f"w{number}" for number in range(len(_SPECIAL), VOCABULARY))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)


def device_name(device: str) -> str:
    if device.startswith("cuda"):
        return f"{device}, {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    return device
