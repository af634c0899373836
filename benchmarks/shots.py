"""What few-shot examples cost, given that the prefix cache prefills them once for all the prompts."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS
from decodecli import Workbench
from decodecli.prompts.examples import Draw
from decodecli.prompts.sources import PromptSource

PROBLEMS = 50
SHOTS = 4
TEMPLATE = "Question: {prompt}\nAnswer:"

_NAMES = ["Ada", "Bram", "Chidi", "Dana", "Emil", "Farah", "Goran", "Hana"]
_GOODS = ["pencils", "apples", "stamps", "candles", "tiles", "buttons"]


class FewShot:
    def __init__(self, model: str) -> None:
        self.bench = Workbench(model, device="cpu")

    def solve(self, seed: int, shots: int) -> Measures:
        """Read a file of problems and answer them. Neither the problems nor the examples are cached yet."""
        rng = random.Random(f"{seed} {shots}")
        with tempfile.TemporaryDirectory() as folder:
            problems, examples = Path(folder, "problems.jsonl"), Path(folder, "examples.jsonl")
            for path in (problems, examples):
                path.write_text("".join(json.dumps(_problem(rng)) + "\n" for _ in range(PROBLEMS)))
            draw = Draw(shots, seed, str(examples)) if shots else None
            prompts = PromptSource(str(problems), template=TEMPLATE, shots=draw)
        outputs = list(self.bench.generate(prompts, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS))
        assert [len(output.tokens) for output in outputs] == [NEW_TOKENS] * PROBLEMS
        tokens = sum(len(output.prompt_ids) for output in outputs)
        return {"tokens": tokens, "prefilled": tokens - sum(output.timing.cached_tokens or 0 for output in outputs)}


def cost_of_examples(rounds: int) -> None:
    rows = []
    for name, model in MODELS.items():
        worker = Worker(FewShot, model)
        runs: dict[int, list[Measures]] = {0: [], SHOTS: []}
        for seed in range(rounds):
            for shots, own in runs.items():
                own.append(worker.call("solve", seed, shots))
        worker.close()
        for shots, own in runs.items():
            counts = [f"{median_of(own, measure):,.0f}" for measure in ("tokens", "prefilled")]
            rows.append([name, str(shots), *counts, f"{median_of(own):.2f} s", f"{ratio(own, runs[0]):.2f}x"])
    print(f"### Few-shot examples: {PROBLEMS} problems, {NEW_TOKENS} new tokens each\n")
    table(["model", "shots", "prompt tokens", "prefilled", "time", "against none"], rows)


def _problem(rng: random.Random) -> dict[str, str]:
    name, goods = rng.choice(_NAMES), rng.choice(_GOODS)
    boxes, each, given = rng.randrange(3, 20), rng.randrange(6, 40), rng.randrange(2, 18)
    total = boxes * each
    return {
        "prompt": f"{name} buys {boxes} boxes of {goods} at the market, and each box holds {each} of them. On the way "
        f"home, {name} gives {given} {goods} to a neighbour. How many {goods} does {name} have left?",
        "reference": f"The boxes hold {boxes} * {each} = {total} {goods} in all. After giving {given} away, {name} has "
        f"{total} - {given} = {total - given} {goods} left. The answer is {total - given}.",
    }
