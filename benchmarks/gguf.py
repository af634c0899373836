"""decode on GGUF files against llama.cpp itself, and six strategies in one batch against running them in turn."""

import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks import workload
from benchmarks.engines import Measures
from benchmarks.llama_cpp import LlamaCpp, convert, quantized
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS, PROMPT_TOKENS
from decodecli.models.checkpoint import Checkpoint

QUANTIZATIONS = ("F16", "Q8_0", "Q4_K_M", "Q4_0")


class OnLibllama:
    def __init__(self, path: str) -> None:
        from decodecli import Workbench

        # llama.cpp is reset between calls, so the prefix cache is off.
        self.bench = Workbench(path, device="cpu", runner="llama.cpp", cache_size=0)

    def run(self, case: str, ids: list[int]) -> Measures:
        from decodecli.profiles.files import MAIN_SIX

        six = list(MAIN_SIX)
        calls = {"greedy": [["greedy"]], "together": [six], "in turn": [[profile] for profile in six]}[case]
        lengths: dict[str, Any] = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        outputs = (one for profiles in calls for one in self.bench.generate([ids], profiles, seed=0, **lengths))
        return {"tokens": [output.to_dict()["token_ids"] for output in outputs]}


def on_gguf_files(rounds: int) -> None:
    checkpoint = Checkpoint.find(MODELS["smollm2"])
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    prompts = [tokenizer.encode(workload.passage(seed)).ids[:PROMPT_TOKENS] for seed in range(rounds + 1)]
    print(f"### {checkpoint.name} as a GGUF file\n")
    header = ["", "llama.cpp, greedy", "decode, greedy", "share of its speed", "six in turn", "six together", "ratio"]
    with tempfile.TemporaryDirectory() as folder:
        original = Path(folder, "F16.gguf")
        convert(checkpoint, original)
        table(header, ([kind, *_measure(quantized(original, kind), prompts)] for kind in QUANTIZATIONS))


def _measure(path: Path, prompts: list[list[int]]) -> list[str]:
    """The first prompt warms both engines up."""
    theirs, ours = Worker(LlamaCpp, str(path)), Worker(OnLibllama, str(path))
    cases = (theirs, "greedy"), (ours, "greedy"), (ours, "in turn"), (ours, "together")
    for worker, case in cases[:2]:
        worker.call("run", case, prompts[0])
    rounds = [[worker.call("run", case, prompt) for worker, case in cases] for prompt in prompts[1:]]
    theirs.close()
    ours.close()
    assert {len(tokens) for runs in rounds for run in runs for tokens in run["tokens"]} == {NEW_TOKENS}
    alone, greedy, in_turn, together = zip(*rounds, strict=True)
    seconds = [f"{median_of(runs):.2f} s" for runs in (alone, greedy, in_turn, together)]
    return [*seconds[:2], f"{ratio(alone, greedy):.2f}", *seconds[2:], f"{ratio(together, in_turn):.2f}"]
