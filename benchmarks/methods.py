"""Speculation and guidance against plain greedy, in the time after the prompt's pass, here and in transformers."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import workload
from benchmarks.engines import Measures
from benchmarks.tables import middle, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS

_SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE = "openai-community/gpt2-large"
_DRAFT = "distilbert/distilgpt2"


@dataclass(frozen=True)
class _Case:
    title: str
    model: str
    prompts: str  # "copy" asks for a passage again, and "text" is one to continue.
    keys: dict[str, Any]
    spoiled: bool = False  # The draft is made to guess wrong.


_CASES = [
    _Case("lookup of 10, SmolLM2-360M copying", _SMOL_360, "copy", {"prompt_lookup_num_tokens": 10}),
    _Case("DistilGPT2 drafting for GPT-2 Large", _LARGE, "text", {"draft_model": _DRAFT}),
    _Case("the same, where no draft stands", _LARGE, "text", {"draft_model": _DRAFT}, spoiled=True),
    _Case("guidance, SmolLM2-135M", MODELS["smollm2"], "text", {"guidance_scale": 1.5}),
]


class _Ours:
    def __init__(self, model: str) -> None:
        from decodecli import Workbench

        self.bench = Workbench(model, device="cpu", cache_size=0)

    def run(self, prompt: str, chat: bool, keys: dict[str, Any], spoiled: bool) -> Measures:
        outputs = self.bench.generate(prompt, chat=chat, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **keys)
        if spoiled:
            self._spoil_drafts()
        [output] = outputs
        drafts = {name: output.extra.get(name, 0) for name in ("drafts", "drafts_stood")}
        return {
            "decoding": output.timing.decode_seconds,
            "ids": output.prompt_ids,
            "tokens": output.token_ids,
            **drafts,
        }

    def _spoil_drafts(self) -> None:
        """The draft model does all its work, and then prefers its least likely token."""
        runner: Any = self.bench._auxiliary.loaded[_DRAFT].runner

        def forward(feeds: Any) -> Any:
            readings = type(runner).forward(runner, feeds)
            for reading in readings:
                for logits in reading.logits:
                    logits.values[:] *= -1
            return readings

        vars(runner)["forward"] = forward


class _Transformers:
    def __init__(self, model: str) -> None:
        import torch
        import transformers

        load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
        self.model = load(model)
        self.draft = load(_DRAFT) if model == _LARGE else None

    def run(self, ids: list[int], keys: dict[str, Any]) -> Measures:
        import torch

        prompt = torch.tensor([ids])
        keys = {"assistant_model": self.draft} if "draft_model" in keys else keys
        seconds = []
        for count, own in ((1, {}), (NEW_TOKENS, keys)):  # The first times the prompt's pass.
            started = perf_counter()
            lengths = {"min_new_tokens": count, "max_new_tokens": count}
            self.model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **own)
            seconds.append(perf_counter() - started)
        return {"decoding": seconds[1] - seconds[0]}


def speeds(prompts_file: Path | None, rounds: int) -> None:
    """The file has a `prompt` on each line of JSON. Without one, the texts are made up."""
    count = rounds + 2
    texts = [workload.passage(seed, 3) for seed in range(count)]
    if prompts_file:
        texts = [json.loads(line)["prompt"] for line in prompts_file.read_text("utf-8").splitlines()[:count]]
    copies = [f"Repeat this text exactly:\n\n{workload.passage(seed, 6)}" for seed in range(count)]
    rows = (_row(case, copies if case.prompts == "copy" else texts) for case in _CASES)
    print("### Speculation and guidance\n")
    table(["", "plain", "with it", "as fast", "drafts that stood", "transformers, plain and with it"], rows)


def _row(case: _Case, prompts: list[str]) -> list[str]:
    ours = Worker(_Ours, case.model)
    chat = case.prompts == "copy"
    plain = []
    changed = []
    for prompt in prompts:
        plain.append(ours.call("run", prompt, chat, {}, False))
        changed.append(ours.call("run", prompt, chat, case.keys, case.spoiled))
        assert "guidance_scale" in case.keys or plain[-1]["tokens"] == changed[-1]["tokens"]
    ours.close()

    drafts = sum(one["drafts"] for one in changed)
    stood = f"{sum(one['drafts_stood'] for one in changed) / drafts:.0%}" if drafts else ""
    times = [f"{middle(runs, 'decoding'):.2f} s" for runs in (plain, changed)]
    theirs = "" if case.spoiled else _in_transformers(case, plain[0]["ids"])
    return [case.title, *times, f"{ratio(plain, changed, 'decoding'):.2f}x", stood, theirs]


def _in_transformers(case: _Case, ids: list[int]) -> str:
    """On one prompt, since it takes minutes."""
    worker = Worker(_Transformers, case.model)
    plain, changed = (worker.call("run", ids, keys)["decoding"] for keys in ({}, case.keys))
    worker.close()
    return f"{plain:.2f} s, {changed:.2f} s ({plain / changed:.2f}x)"
