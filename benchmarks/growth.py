"""How time grows with an output's length, and memory with the number of prompts."""

import random
import tempfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from decodecli import Workbench

SHORT = 800
LONG = 8000
SETTINGS: dict[str, dict[str, Any]] = {
    "plain sampling": {},
    "repetition penalty": {"repetition_penalty": 1.2},
    "repetition penalty, in a window": {"repetition_penalty": 1.2, "repetition_window": 64},
    "frequency and presence penalties": {"frequency_penalty": 0.01, "presence_penalty": 0.2},
    "no repeated 4-gram": {"no_repeat_ngram_size": 4},
    "DRY": {"dry_multiplier": 0.8},
    "bad words and a stop string": {"bad_words": ["cat"], "stop_strings": "The end."},
    "regex": {"regex": "[a-z ]+"},
    "plain sampling, 2 outputs": {"num_return_sequences": 2},
    "stochastic_beam, 2 outputs": {"strategy": "stochastic_beam", "num_return_sequences": 2},
}

PROMPTS = 10_000
PROMPT_TOKENS = 64
CACHE_SIZE = 128 << 20


class LongOutputs:
    """Generates on a small random model, so that the forward pass does not hide decode's own costs."""

    def __init__(self, folder: str) -> None:
        self.bench = Workbench(folder, device="cpu", cache_size=0)

    def generate(self, keys: dict[str, Any], length: int) -> Measures:
        profile = {"strategy": "sample", "seed": 0, "min_new_tokens": length, "max_new_tokens": length, **keys}
        assert {len(output.tokens) for output in self.bench.generate("a", profile)} == {length}
        return {}


class ManyPrompts:
    """Fills the prefix cache with unrelated prompts."""

    def __init__(self, folder: str) -> None:
        self.bench = Workbench(folder, device="cpu", cache_size=CACHE_SIZE)
        self.rng = random.Random(0)

    def run(self, count: int) -> Measures:
        prompts = (self.rng.choices(range(1, 257), k=PROMPT_TOKENS) for _ in range(count))
        assert not any(output.error for output in self.bench.generate(prompts, max_new_tokens=4))
        return {"cache": self.bench.usage.cache_bytes, "resident": psutil.Process().memory_info().rss}


def time_by_length(rounds: int) -> None:
    runs: dict[tuple[str, int], list[Measures]] = {(name, length): [] for name in SETTINGS for length in (SHORT, LONG)}
    with tempfile.TemporaryDirectory() as folder:
        save_small_model(Path(folder))
        worker = Worker(LongOutputs, folder)
        for keys in SETTINGS.values():
            worker.call("generate", keys, 8)
        for _ in range(rounds):
            for (name, length), own in runs.items():
                own.append(worker.call("generate", SETTINGS[name], length))
        worker.close()

    growth = {name: ratio(runs[name, LONG], runs[name, SHORT]) for name in SETTINGS}
    rows = []
    for name in SETTINGS:
        times = [f"{median_of(runs[name, length]):.2f} s" for length in (SHORT, LONG)]
        rows.append([name, *times, f"{growth[name]:.1f}x", f"{growth[name] / growth['plain sampling']:.2f}"])
    print("### Long outputs\n")
    table(["", f"{SHORT:,} tokens", f"{LONG:,} tokens", "growth", "relative to plain sampling"], rows)


def memory_by_prompts(rounds: int) -> None:
    """Memory use is the same in every round, so `rounds` is ignored."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_small_model(Path(folder))
        worker = Worker(ManyPrompts, folder)
        done = 0
        for total in (1, PROMPTS // 10, PROMPTS // 4, PROMPTS // 2, PROMPTS):
            measures = worker.call("run", total - done)
            done = total
            rows.append([f"{total:,}", *(f"{measures[name] / 2**20:.0f} MiB" for name in ("cache", "resident"))])
        worker.close()
    print(f"### Unrelated prompts, with a prefix cache of {CACHE_SIZE >> 20} MiB\n")
    table(["prompts", "prefix cache", "whole process"], rows)


def save_small_model(folder: Path) -> None:
    """A two-layer Llama whose tokens are bytes."""
    import tokenizers
    import torch
    import transformers

    letters = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(letters),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2 * LONG,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
