"""What the views say about one prompt's outputs."""

from collections.abc import Iterable, Sequence

from decodecli.records.output import Output
from decodecli.render.parts.figures import counted, number


def by_profile(outputs: Iterable[Output]) -> dict[str, list[Output]]:
    groups: dict[str, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.profile, []).append(output)
    return groups


def output_names(outputs: Sequence[Output]) -> list[str]:
    """Each one's profile, and its index too where that profile has several."""
    numbered = {output.profile for output in outputs if output.index}
    return [f"{one.profile} [{one.index}]" if one.profile in numbered else one.profile for one in outputs]


def mean_logprob(output: Output) -> float | None:
    return output.logprob / len(output.tokens) if output.tokens else None


def output_facts(output: Output) -> list[str]:
    found = [
        counted(len(output.tokens), "token"),
        f"finish: {output.finish_reason}",
        f"logprob {number(output.logprob)}",
    ]
    if output.score is not None:
        found.append(f"score {number(output.score, 3)}")
    if output.extra.get("drafts"):
        found.append(f"{output.extra.get('drafts_stood')} of {output.extra['drafts']} drafts stood (in bold)")
    if "thinking_tokens" in output.extra:
        found.append(f"thought for {output.extra['thinking_tokens']}")
    return found


def seed_fact(outputs: Iterable[Output]) -> str | None:
    seeds = dict.fromkeys(str(output.seed) for output in outputs if output.sample is not None)
    return f"seed {', '.join(seeds)}" if seeds else None


def parting(output: Output, outputs: Sequence[Output]) -> int | None:
    """The position where it parts from all the others. Its twins are left out, since it never parts from them."""
    ids = output.token_ids
    rivals = [other.token_ids for other in outputs if other.tokens and other.token_ids != ids]
    return max((_shared_length(ids, rival) for rival in rivals), default=None)


def _shared_length(first: list[int], second: list[int]) -> int:
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return at
    return min(len(first), len(second))
