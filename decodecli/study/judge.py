"""Coherence: how likely another model finds each output, after its prompt."""

from collections.abc import Callable
from typing import Any

from decodecli.errors import DecodeError, RunError
from decodecli.study.collection import Collection, Sample
from decodecli.workbench.workbench import Workbench

Progress = Callable[[int, int], None]  # is told how many are done, and of how many


def judge_outputs(collection: Collection, bench: Workbench, progress: Progress | None = None) -> None:
    """Fills in each sample's `judged`. An empty output has none."""
    waiting = [
        (prompt_id, sample)
        for cell in collection.cells.values()
        for prompt_id, samples in cell.samples.items()
        for sample in samples.values()
        if sample.text.strip() and not sample.failed
    ]
    if lost := [prompt_id for prompt_id, _ in waiting if prompt_id in collection.only_ids]:
        raise DecodeError(f"prompt {lost[0]} was given as ids, which the judge cannot read", "give prompts as text")

    done = 0
    # Text that continued its prompt is judged as a continuation, even by a model that has a chat template.
    for continues, chat in ((True, False), (False, "auto")):
        some = [sample for _, sample in waiting if sample.continues == continues]
        prompts = map(_to_score, some)
        outputs = bench.score(prompts, alternatives=0, truncate="left", chat=chat)
        for sample, scored in zip(some, outputs, strict=True):
            if scored.error:
                raise RunError(f"the judge cannot score {sample.text!r:.40}: {scored.error.partition(': ')[2]}")
            sample.judged = scored.logprob / len(scored.tokens)
            done += 1
            if progress:
                progress(done, len(waiting))


def _to_score(sample: Sample) -> dict[str, Any]:
    prompt = sample.prompt or ""
    field = "prompt" if isinstance(prompt, str) else "messages"
    return {field: prompt, "reference": sample.text}
