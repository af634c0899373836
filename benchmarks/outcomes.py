"""The width of `decode outcomes`' interval for a right answer, against plain sampling with five times the tokens.

This counts tokens rather than time, so it gives the same figures on a busy machine.
"""

from statistics import median
from typing import Any

from benchmarks.tables import table

BUDGET = 2000
FACTOR = 5
PROFILE = "top_p"
_SAMPLES_AT_ONCE = 400

QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the largest planet in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What is the largest ocean on Earth?": "Pacific",
    "In which country are the pyramids of Giza?": "Egypt",
    "What language is spoken in Brazil?": "Portuguese",
    "Which planet is known as the Red Planet?": "Mars",
    "What is the tallest mountain on Earth?": "Everest",
    "Who painted the Mona Lisa?": "Leonardo",
}


def interval_widths(rounds: int) -> None:
    """Each round repeats the search with another seed. Plain sampling runs once, since its width hardly varies."""
    from decodecli import Workbench

    bench = Workbench(device="cpu")
    rows = []
    ratios = []
    for question, answer in QUESTIONS.items():
        options: dict[str, Any] = {"budget": BUDGET, "grade": "contains", "reference": answer}
        found = [next(bench.outcomes(question, PROFILE, seed=seed, **options)).correct for seed in range(rounds)]
        chances = [one for one in found if one is not None]
        ours = median(one.high - one.low for one in chances)
        share, theirs, samples = _plain_sampling(bench, question, answer)
        ratios.append(ours / theirs)
        estimate = median(one.probability for one in chances)
        figures = (f"{value:.3f}" for value in (estimate, ours, share, theirs))
        rows.append([question, *figures, str(samples), f"{ratios[-1]:.2f}"])
    header = ["Question", f"outcomes, {BUDGET:,} tokens", "Width", f"Sampling, {FACTOR * BUDGET:,} tokens", "Width"]
    table([*header, "Samples", "Ratio of widths"], [*rows, ["Median", *[""] * 5, f"{median(ratios):.2f}"]])


def _plain_sampling(bench: Any, question: str, answer: str) -> tuple[float, float, int]:
    """The share of right samples, the width of the same kind of interval, and the number of samples."""
    from decodecli.study.judge import RuleJudge

    records: list[dict[str, Any]] = []
    tokens = 0
    while True:
        prompt = {"prompt": question, "reference": answer}
        for output in bench.generate(prompt, PROFILE, seed=len(records), num_return_sequences=_SAMPLES_AT_ONCE):
            if (tokens := tokens + len(output.tokens)) > FACTOR * BUDGET:
                judge = RuleJudge("contains", None)
                scores = [verdict.score or 0.0 for verdict in judge.verdicts(records)]
                low, high = judge.interval(scores)
                return sum(scores) / len(scores), high - low, len(scores)
            records.append(output.to_dict())
