"""The speed-up of speculative decoding and guidance over plain greedy, after prefill, in decode and transformers."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import workload
from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS

_SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE = "openai-community/gpt2-large"
_DRAFT = "distilbert/distilgpt2"


@dataclass(frozen=True)
class _Case:
    title: str
    model: str
    prompts: str  # "copy" asks the model to repeat a passage, and "text" gives it a passage to continue.
    keys: dict[str, Any]
    wrong_drafts: bool = False  # Whether the draft model is made to propose wrong tokens.


_CASES = [
    _Case("prompt lookup of 10 tokens, SmolLM2-360M copying", _SMOL_360, "copy", {"prompt_lookup_num_tokens": 10}),
    _Case("DistilGPT2 drafting for GPT-2 Large", _LARGE, "text", {"draft_model": _DRAFT}),
    _Case("the same, with every draft made wrong", _LARGE, "text", {"draft_model": _DRAFT}, wrong_drafts=True),
    _Case("guidance on SmolLM2-135M", MODELS["smollm2"], "text", {"guidance_scale": 1.5}),
]


class _Ours:
    def __init__(self, model: str) -> None:
        from decodecli import Workbench

        self.bench = Workbench(model, device="cpu", cache_size=0)

    def run(self, prompt: str, chat: bool, keys: dict[str, Any], wrong_drafts: bool) -> Measures:
        outputs = self.bench.generate(prompt, chat=chat, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **keys)
        if wrong_drafts:
            self._make_drafts_wrong()
        [output] = outputs
        drafts = {name: output.extra.get(name, 0) for name in ("drafts", "drafts_stood")}
        return {
            "decoding": output.timing.decode_seconds,
            "ids": output.prompt_ids,
            "tokens": output.token_ids,
            **drafts,
        }

    def _make_drafts_wrong(self) -> None:
        """Negate the draft model's logits, so that it costs as much as usual but proposes its least likely token."""
        runner: Any = self.bench._auxiliary.loaded[_DRAFT].runner

        def forward(inputs: Any) -> Any:
            outputs = type(runner).forward(runner, inputs)
            for output in outputs:
                for logits in output.logits:
                    logits.values[:] *= -1
            return outputs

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
        for count, own in ((1, {}), (NEW_TOKENS, keys)):  # The first run times the prefill.
            started = perf_counter()
            lengths = {"min_new_tokens": count, "max_new_tokens": count}
            self.model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **own)
            seconds.append(perf_counter() - started)
        return {"decoding": seconds[1] - seconds[0]}


def speed_ups(prompts_file: Path | None, rounds: int) -> None:
    """`prompts_file` is JSON Lines with a `prompt` field. Without the file, synthetic passages are used."""
    count = rounds + 2
    texts = [workload.passage(seed, 3) for seed in range(count)]
    if prompts_file:
        texts = [json.loads(line)["prompt"] for line in prompts_file.read_text("utf-8").splitlines()[:count]]
    copies = [f"Repeat this text exactly:\n\n{workload.passage(seed, 6)}" for seed in range(count)]
    rows = (_row(case, copies if case.prompts == "copy" else texts) for case in _CASES)
    print("### Speculative decoding and guidance\n")
    table(["method", "without it", "with it", "speed-up", "acceptance rate", "the same in transformers"], rows)


def _row(case: _Case, prompts: list[str]) -> list[str]:
    ours = Worker(_Ours, case.model)
    chat = case.prompts == "copy"
    plain = []
    with_method = []
    for prompt in prompts:
        plain.append(ours.call("run", prompt, chat, {}, False))
        with_method.append(ours.call("run", prompt, chat, case.keys, case.wrong_drafts))
        assert "guidance_scale" in case.keys or plain[-1]["tokens"] == with_method[-1]["tokens"]
    ours.close()

    drafts = sum(one["drafts"] for one in with_method)
    acceptance_rate = f"{sum(one['drafts_stood'] for one in with_method) / drafts:.0%}" if drafts else ""
    times = [f"{median_of(runs, 'decoding'):.2f} s" for runs in (plain, with_method)]
    theirs = "" if case.wrong_drafts else _in_transformers(case, plain[0]["ids"])
    return [case.title, *times, f"{ratio(plain, with_method, 'decoding'):.2f}x", acceptance_rate, theirs]


def _in_transformers(case: _Case, ids: list[int]) -> str:
    """Time transformers without and with the method. Only one prompt is used, because each takes minutes."""
    worker = Worker(_Transformers, case.model)
    plain, with_method = (worker.call("run", ids, keys)["decoding"] for keys in ({}, case.keys))
    worker.close()
    return f"{plain:.2f} s, {with_method:.2f} s ({plain / with_method:.2f}x)"
