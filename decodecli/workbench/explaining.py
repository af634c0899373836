"""A replay's trace to an explanation. Every number in it is one that the engine used."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from decodecli.decoding.branch import Branch
from decodecli.decoding.spelling import pieces
from decodecli.decoding.text import label
from decodecli.decoding.trace import Staged, Trace, removed_by
from decodecli.models.vocabulary import Codec
from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenChance, TokenFate
from decodecli.workbench.replay import Replay, runtime_differences
from decodecli.workbench.request import tokens_of

_CONTEXT = 4  # The tokens shown before one that a candidate resembles.


def explain(replay: Replay, step: int, top: int, followed: Sequence[int] = ()) -> Explanation:
    record = replay.record
    codec = replay.plan.model.tokenizer
    length = len(replay.lead) + step
    wanted = list(replay.tokens[:length])

    trace = Trace(wanted[:-1])
    branch = replay.again(trace)
    mismatch = replay.mismatch(branch)
    if branch.tokens()[:length] != wanted:
        trace = Trace(wanted[:-1])
        branch = replay.followed(trace)
    token = tokens_of(branch)[length - 1]
    chosen = branch.lineage()[length - 1]

    trail = trace.trails[trace.chosen_from[chosen]]
    raw = trail[0].options
    ids = _rows(trail, top, [token.id, *followed])
    changes = runtime_differences(record.runtime, replay.plan.model.runtime)
    return Explanation(
        id=record.id,
        profile=record.profile,
        index=record.index,
        step=step,
        token=token,
        reproduced=mismatch is None,
        differences=[mismatch, *changes] if mismatch else changes,
        stages=[_stage(staged, ids, codec) for staged in trail],
        tokens=[
            TokenFate(one, label(codec, one), raw.rank(one), one == token.id, one in followed, removed_by(trail, one))
            for one in ids
        ],
        candidates=list(_candidates(trace, chosen, codec)),
        output=record,
    )


def _rows(trail: Sequence[Staged], top: int, wanted: Sequence[int]) -> list[int]:
    """The likeliest before and after the stages, and the likeliest that each stage removed."""
    raw = trail[0].options
    ids = {*wanted, *raw.head(top), *trail[-1].options.head(top // 2)}
    for (_, before), (_, after) in pairwise(trail):
        ids.update(before.remove(after.ids[after.values > -math.inf]).head(1))
    return sorted(ids, key=raw.rank)


def _stage(staged: Staged, ids: Sequence[int], codec: Codec) -> StageResult:
    name, options = staged
    chances = [TokenChance(one, label(codec, one), math.exp(options.logprob(one))) for one in ids]
    return StageResult(name, options.kept, options.moments.entropy if options.kept else 0.0, chances)


def _candidates(trace: Trace, chosen: Branch, codec: Codec) -> Iterator[Candidate]:
    for branch, fate in trace.fates.items():
        if branch.length == chosen.length and branch.parent:
            token = branch.choice.token
            terms = dict(branch.choice.terms)
            if "resembles" in terms:
                seen = branch.history()[: terms["resembles"] + 1].tolist()[-_CONTEXT - 1 :]
                *context, terms["resembles_text"] = (label(codec, one) for one in seen)
                terms["resembles_context"] = "".join(context)
            text = "".join(pieces(branch.parent))
            yield Candidate(token, label(codec, token), text, fate, branch is chosen, branch.score, terms)
