"""Coherence: how likely another model finds each output, after its prompt."""

from collections.abc import Iterator

from decodecli.errors import DecodeError, RunError
from decodecli.study.collection import Collection
from decodecli.workbench.workbench import Workbench


def judge(collection: Collection, bench: Workbench) -> Iterator[None]:
    """Fills in each sample's `judged`, and yields after each. An empty output has none."""
    waiting = [
        (prompt_id, sample)
        for group in collection.groups.values()
        for prompt_id, samples in group.samples.items()
        for sample in samples.values()
        if sample.text.strip() and sample.finish_reason != "error"
    ]
    if lost := [key for key, _ in waiting if key in collection.only_ids]:
        raise DecodeError(f"prompt {lost[0]} was given as ids, which the judge cannot read; give prompts as text")
    # Text that continued its prompt is judged as a continuation, even by a model that has a chat template.
    for continues, chat in ((True, False), (False, "auto")):
        some = [(collection.prompts.get(key, ""), sample) for key, sample in waiting if sample.continues == continues]
        prompts = (
            {"prompt" if isinstance(one, str) else "messages": one, "reference": sample.text} for one, sample in some
        )
        for (_, sample), scored in zip(
            some, bench.score(prompts, alternatives=0, truncate="left", chat=chat), strict=True
        ):
            if scored.error:
                raise RunError(f"the judge cannot score {sample.text!r:.40}: {scored.error.partition(': ')[2]}")
            sample.judged = scored.logprob / len(scored.tokens)
            yield
