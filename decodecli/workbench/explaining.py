"""A replay's trace to an explanation. Every number in it is one that the engine used."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.spelling import pieces
from decodecli.decoding.text import label
from decodecli.decoding.trace import Fate, Staged, Trace, removed_by
from decodecli.models.vocabulary import Codec
from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenChance, TokenFate
from decodecli.records.output import Token
from decodecli.workbench.replay import Replay, runtime_differences
from decodecli.workbench.request import tokens_of

_CONTEXT = 4  # The tokens shown before one that a candidate resembles.


class _Table(NamedTuple):
    """What is kept of a step's trail."""

    stages: list[StageResult]
    tokens: list[TokenFate]


def explain(replay: Replay, steps: range, top: int, followed: Sequence[int] = ()) -> list[Explanation]:
    """One replay serves all the steps, which count from 1."""
    record = replay.record
    codec = replay.plan.model.tokenizer
    lead = len(replay.lead)
    lengths = range(steps.start + lead, steps.stop + lead)
    tables: dict[Branch, _Table] = {}

    def take(chosen: Branch, trail: list[Staged]) -> None:
        tables[chosen] = _table(trail, chosen.choice.token, top, followed, codec)

    trace = Trace(replay.tokens, lengths, take)
    branch = replay.again(trace)
    mismatch = replay.mismatch(branch)
    if tuple(branch.tokens()[: lengths[-1]]) != replay.tokens[: lengths[-1]]:
        trace = Trace(replay.tokens, lengths, take)
        branch = replay.followed(trace)

    tokens = tokens_of(branch)
    lineage = branch.lineage()
    rivals: dict[int, dict[Branch, Fate]] = {length: {} for length in lengths}
    for candidate, fate in trace.fates.items():
        if candidate.length in rivals:
            rivals[candidate.length][candidate] = fate
    changes = runtime_differences(record.runtime, replay.plan.model.runtime)
    return [
        Explanation(
            id=record.id,
            profile=record.profile,
            index=record.index,
            step=length - lead,
            token=_as_drafted(tokens[length - 1], record.token_at(length - lead)),
            reproduced=mismatch is None,
            differences=[mismatch, *changes] if mismatch else changes,
            stages=tables[lineage[length - 1]].stages,
            tokens=tables[lineage[length - 1]].tokens,
            candidates=list(_candidates(rivals[length], lineage[length - 1], codec)),
            output=record,
        )
        for length in lengths
    ]


def _as_drafted(replayed: Token, saved: Token) -> Token:
    """Whether a token was drafted depends on the run, and a replay drafts nothing."""
    terms = {name: value for name, value in replayed.terms.items() if name != "drafted"}
    return replace(replayed, terms=terms | {name: saved.terms[name] for name in saved.terms.keys() & {"drafted"}})


def _table(trail: Sequence[Staged], chosen: int, top: int, followed: Sequence[int], codec: Codec) -> _Table:
    raw = trail[0].options
    ranks = {one: raw.rank(one) for one in _rows(trail, top, [chosen, *followed])}
    ids = sorted(ranks, key=ranks.__getitem__)
    fates = [
        TokenFate(one, label(codec, one), ranks[one], one == chosen, one in followed, removed_by(trail, one))
        for one in ids
    ]
    return _Table([_stage(staged, ids, codec) for staged in trail], fates)


def _rows(trail: Sequence[Staged], top: int, wanted: Sequence[int]) -> set[int]:
    """The likeliest before and after the stages, and the likeliest that each stage removed."""
    raw = trail[0].options
    ids = {*wanted, *raw.head(top), *trail[-1].options.head(top // 2)}
    for (_, before), (_, after) in pairwise(trail):
        ids.update(before.remove(after.ids[after.values > -math.inf]).head(1))
    return ids


def _stage(staged: Staged, ids: Sequence[int], codec: Codec) -> StageResult:
    name, options = staged
    chances = [TokenChance(one, label(codec, one), math.exp(options.logprob(one))) for one in ids]
    return StageResult(name, options.kept, options.moments.entropy if options.kept else 0.0, chances)


def _candidates(fates: Mapping[Branch, Fate], chosen: Branch, codec: Codec) -> Iterator[Candidate]:
    hypotheses = {parent: "".join(pieces(parent)) for parent in {branch.parent for branch in fates} if parent}
    for branch, fate in fates.items():
        assert branch.parent is not None
        token = branch.choice.token
        terms = dict(branch.choice.terms)
        if "resembles" in terms:
            seen = branch.history()[: terms["resembles"] + 1][-_CONTEXT - 1 :].tolist()
            *context, terms["resembles_text"] = (label(codec, one) for one in seen)
            terms["resembles_context"] = "".join(context)
        hypothesis = hypotheses[branch.parent]
        yield Candidate(token, label(codec, token), hypothesis, fate, branch is chosen, branch.score, terms)
