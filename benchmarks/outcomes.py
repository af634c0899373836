"""The width of `decode outcomes`' interval for a right answer, against plain sampling with five times the tokens.

This counts tokens rather than time, so it gives the same figures on a busy machine.
"""

from statistics import median
from typing import Any

from benchmarks.tables import table

BUDGET = 2000
FACTOR = 5
LENGTHS = (16, 64)  # Room for one sentence, and the default limit.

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
    for length in LENGTHS:
        print(f"At most {length} new tokens:\n")
        _compare(bench, f"top_p,max_new_tokens={length}", rounds)


def _compare(bench: Any, profile: str, rounds: int) -> None:
    rows = []
    ratios = []
    for question, answer in QUESTIONS.items():
        options: dict[str, Any] = {"budget": BUDGET, "grade": "contains", "reference": answer}
        found = [next(bench.outcomes(question, profile, seed=seed, **options)).correct for seed in range(rounds)]
        chances = [one for one in found if one is not None]
        ours = median(one.high - one.low for one in chances)
        share, theirs, samples = _plain_sampling(bench, profile, question, answer)
        ratios.append(ours / theirs)
        estimate = median(one.probability for one in chances)
        figures = (f"{value:.3f}" for value in (estimate, ours, share, theirs))
        rows.append([question, *figures, str(samples), f"{ratios[-1]:.2f}"])
    header = ["Question", f"outcomes, {BUDGET:,} tokens", "Width", f"Sampling, {FACTOR * BUDGET:,} tokens", "Width"]
    table([*header, "Samples", "Ratio of widths"], [*rows, ["Median", *[""] * 5, f"{median(ratios):.2f}"]])


def _plain_sampling(bench: Any, profile: str, question: str, answer: str) -> tuple[float, float, int]:
    """The share of right samples, the width of the same kind of interval, and the number of samples."""
    from decodecli.study.judge import RuleJudge

    records: list[dict[str, Any]] = []
    tokens = 0
    prompt = {"prompt": question, "reference": answer}
    for output in bench.generate(prompt, profile, seed=0, num_return_sequences=FACTOR * BUDGET):
        if (tokens := tokens + len(output.tokens)) > FACTOR * BUDGET:
            break
        records.append(output.to_dict())
    judge = RuleJudge("contains", None)
    scores = [verdict.score or 0.0 for verdict in judge.verdicts(records)]
    low, high = judge.interval(scores)
    return sum(scores) / len(scores), high - low, len(scores)
