"""Coherence: how likely another model finds each output, after its prompt."""

from collections.abc import Iterator

from decodecli.errors import RunError
from decodecli.study.collection import Collection
from decodecli.workbench.workbench import Workbench


def judge(collection: Collection, bench: Workbench) -> Iterator[None]:
    """Fills in each sample's `judged`, and yields after each. An empty output has none."""
    pairs = [
        (collection.prompts.get(prompt_id, ""), sample)
        for group in collection.groups.values()
        for prompt_id, samples in group.samples.items()
        for sample in samples.values()
        if sample.text.strip() and sample.finish_reason != "error"
    ]
    prompts = (
        {"prompt" if isinstance(one, str) else "messages": one, "reference": sample.text} for one, sample in pairs
    )
    for (_, sample), scored in zip(pairs, bench.score(prompts, alternatives=0, truncate="left"), strict=True):
        if scored.error:
            raise RunError(f"the judge cannot score {sample.text!r:.40}: {scored.error.partition(': ')[2]}")
        sample.judged = scored.logprob / len(scored.tokens)
        yield
