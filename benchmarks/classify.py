"""Compares `classify` with lm-evaluation-harness's `hf` back end, on a multiple-choice task that is generated here.

The harness builds the five-shot prompts, and both programs score the same texts in float32.
"""

import importlib.util
import random
from typing import Any

import decodecli
from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS

QUESTIONS = 6  # The harness takes several seconds for each.
SHOTS = 5
BATCH_SIZES = (1, 8)  # The harness is timed at each, and the faster counts.
# The harness's samplers of examples. MMLU uses the first, and the second is the default.
SAMPLERS = {"first_n": "the same five examples", "default": "five examples drawn for each question"}

_NAMES = ("Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana")
_THINGS = ("blue umbrella", "map", "box of old letters", "key", "small brass lamp", "notebook", "wooden flute")
_PLACES = (
    *("in the kitchen", "in the garden shed", "under the stairs", "on the top shelf of the library"),
    *("at school", "behind the sofa", "on the train", "in a drawer"),
)


def questions(seed: str, count: int) -> list[dict[str, Any]]:
    """Each question says where four things were left, and asks for one of the places."""
    rng = random.Random(seed)
    found = []
    for _ in range(count):
        things, places = rng.sample(_THINGS, 4), rng.sample(_PLACES, 4)
        facts = [f"{rng.choice(_NAMES)} left the {thing} {place}." for thing, place in zip(things, places, strict=True)]
        rng.shuffle(facts)
        label = rng.randrange(4)
        found.append(
            {"question": f"{' '.join(facts)} Where is the {things[label]}?", "choices": places, "label": label}
        )
    return found


class Harness:
    def __init__(self, model: str) -> None:
        from lm_eval.models.huggingface import HFLM

        self.model = HFLM(model, device="cpu", dtype="float32")

    def prepare(self, seed: int, sampler: str, count: int) -> Measures:
        """Build the task's requests, so that only the model's work is timed. Returns them as prompts for decode."""
        from datasets import Dataset, DatasetDict
        from lm_eval.api.task import ConfigurableTask

        sizes = {"train": 100, "test": count}
        splits = {name: Dataset.from_list(questions(f"{name} {seed}", size)) for name, size in sizes.items()}
        config = {
            "task": "places",
            "custom_dataset": lambda **_: DatasetDict(splits),
            "test_split": "test",
            "fewshot_split": "train",
            "fewshot_config": {"sampler": sampler},
            "num_fewshot": SHOTS,
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": name} for name in ("acc", "acc_norm")],
        }
        self.task = ConfigurableTask(config=config)
        self.task.set_fewshot_seed(seed + 1)
        self.task.build_all_requests()
        firsts = self.task.instances[::4]
        return {
            "prompts": [
                {"prompt": one.args[0], "choices": one.doc["choices"], "reference": one.doc["label"]} for one in firsts
            ]
        }

    def run(self, batch_size: int) -> Measures:
        self.model.batch_size_per_gpu = batch_size
        requests = self.task.instances
        results = self.model.loglikelihood(requests, disable_tqdm=True)
        scores = [self.task.process_results(requests[at].doc, results[at : at + 4]) for at in range(0, len(results), 4)]
        accuracies = {name: 100 * sum(one[name] for one in scores) / len(scores) for name in ("acc", "acc_norm")}
        return {"logprobs": [logprob for logprob, _ in results], **accuracies}


class Ours:
    def __init__(self, model: str) -> None:
        self.bench = decodecli.Workbench(model, device="cpu", dtype="float32")

    def run(self, prompts: list[dict[str, Any]]) -> Measures:
        """Two profiles give the two accuracies, and share every forward pass."""
        profiles = ["classify,name=acc", "classify,name=acc_norm,choice_length=characters"]
        self.outputs = list(self.bench.generate(prompts, profiles, chat=False))
        return {"logprobs": [one["logprob"] for output in self.outputs[::2] for one in output.extra["choice_scores"]]}

    def accuracies(self) -> Measures:
        return {row.name: row.metrics["accuracy"].value for row in decodecli.report(self.outputs).ranked[:2]}


def against_harness(rounds: int, count: int = QUESTIONS) -> None:
    print("### classify against lm-evaluation-harness\n")
    if not importlib.util.find_spec("lm_eval"):
        print("This part is skipped, since it needs `pip install 'lm_eval[hf]'`.\n")
        return
    harness, ours = (Worker(engine, MODELS["smollm2"]) for engine in (Harness, Ours))
    ours.call("run", harness.call("prepare", -1, "default", 1)["prompts"])
    harness.call("run", 1)

    rows = []
    for number, (sampler, title) in enumerate(SAMPLERS.items()):
        our_runs, their_runs = [], []
        for seed in range(number * rounds, (number + 1) * rounds):  # No round finds its prompts in the prefix cache.
            prompts = harness.call("prepare", seed, sampler, count)["prompts"]
            their_runs.append(min((harness.call("run", size) for size in BATCH_SIZES), key=lambda run: run["seconds"]))
            timed = ours.call("run", prompts)
            our_runs.append(ours.call("accuracies") | timed)
        pairs = list(zip(our_runs, their_runs, strict=True))
        gap = max(abs(a - b) for one, other in pairs for a, b in zip(one["logprobs"], other["logprobs"], strict=True))
        assert gap < 1e-3, gap
        assert all(abs(one[name] - other[name]) < 1e-9 for one, other in pairs for name in ("acc", "acc_norm"))
        times = [f"{median_of(runs):.2f} s" for runs in (our_runs, their_runs)]
        accuracies = [f"{median_of(our_runs, name):.1f}%" for name in ("acc", "acc_norm")]
        rows.append([title, *times, f"{ratio(their_runs, our_runs):.1f}x", *accuracies, f"{gap:.0e}"])
    harness.close()
    ours.close()
    header = ["decode", "the harness", "speed-up", "acc, in both", "acc_norm, in both", "largest gap in log-likelihood"]
    table([f"{count} questions with four choices", *header], rows)
