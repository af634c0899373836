"""The jobs of `Workbench.explain`. It traces a replay of the real job, so it shows the numbers that decoding used."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import label
from decodecli.decoding.job import Job
from decodecli.decoding.options import Options
from decodecli.decoding.strategy import Strategy
from decodecli.decoding.teacher_forcing import TeacherForcing
from decodecli.decoding.trace import Fate, Staged, Trace, removed_by
from decodecli.errors import log
from decodecli.profiles import catalog
from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenChance, TokenFate
from decodecli.records.identity import model_changes
from decodecli.records.output import Token
from decodecli.workbench.recording import as_record_data, tokens_of
from decodecli.workbench.replay import Replay


def run_explain(
    replay: Replay, steps: range, top: int, followed: Sequence[int], *, search: bool
) -> Generator[Job, None, list[Explanation]]:
    """Explain these steps, which count from 1. Each shows the `top` likeliest tokens, and those in `followed`."""
    if not steps:
        return []
    record = replay.record
    lengths = range(steps.start + replay.offset, steps.stop + replay.offset)
    tables: dict[Branch, tuple[list[StageResult], list[TokenFate]]] = {}

    def keep_table(chosen: Branch, trail: list[Staged]) -> None:
        tables[chosen] = _table(chosen, trail, top, followed)

    trace = Trace(replay.tokens, lengths, keep_table)
    if replay.is_scored or not search:
        [branch] = yield from replay.teacher_force(TeacherForcing(), trace)
    else:
        _, branch = yield from replay.search_again(trace)
    mismatch = _mismatch(replay, branch)
    rounding = replay.batch_rounding(branch, len(record.tokens), chose_otherwise=mismatch is not None)
    if rounding and mismatch is None and len(steps) == 1 and search:
        log.warning("the replay has the record's tokens, but %s", rounding)
    if tuple(branch.tokens()[: lengths[-1]]) != replay.tokens[: lengths[-1]]:
        # The search chose other tokens this time, so the record's own tokens are forced in order to explain them.
        trace = Trace(replay.tokens, lengths, keep_table)
        [branch] = yield from replay.teacher_force(TeacherForcing(), trace)

    fates: dict[int, dict[Branch, Fate]] = {length: {} for length in lengths}
    for candidate, fate in trace.fates.items():
        if candidate.length in fates:
            fates[candidate.length][candidate] = fate
    changes = runtime_differences(record.runtime, replay.plan.model.runtime)
    replayed = list(zip(branch.lineage(), tokens_of(branch), strict=True))[lengths.start - 1 :]
    return [
        Explanation(
            id=record.id,
            profile=record.profile,
            index=record.index,
            step=step,
            token=_with_recorded_terms(token, record.token_at(step)),
            reproduced=mismatch is None,
            differences=[*filter(None, [mismatch, rounding]), *changes],
            stages=tables[chosen][0],
            tokens=tables[chosen][1],
            candidates=list(_candidates(fates[chosen.length], chosen, replay.plan.profile.strategy)),
            output=record,
        )
        for step, (chosen, token) in zip(steps, replayed, strict=False)
    ]


def runtime_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How the model, device, runner and library versions differ from those that wrote a record."""
    before = {**saved, **(saved.get("versions") or {})}
    after = {**now, **(now.get("versions") or {})}
    keys = ["device", "dtype", "runner", "backend", *(now.get("versions") or {})]
    changed = [key for key in keys if key in after and before.get(key) != after[key]]
    return model_changes(saved, now) + [f"{key} was {before.get(key)}, now {after[key]}" for key in changed]


def _mismatch(replay: Replay, replayed: Branch) -> str | None:
    """The first place where the replayed output differs from the record, in words."""
    recorded = replay.record.tokens
    choices = replayed.choices()[replay.offset :]
    for step, (saved, now) in enumerate(zip(recorded, choices, strict=False), 1):
        if saved.id != now.token:
            return f"step {step} chose token {now.token}, where the record has {saved.id}"
        if abs(saved.logprob - now.logprob) > replay.tolerance:
            return f"step {step} has log-probability {now.logprob:.4f}, where the record has {saved.logprob:.4f}"
    if len(choices) != len(recorded):
        return f"it has {len(choices)} tokens, where the record has {len(recorded)}"
    return None


def _with_recorded_terms(replayed: Token, saved: Token) -> Token:
    """Take the terms that vary between equal runs from the record, and not from the replay."""
    varying = {name for name, column in catalog.columns().items() if column.varies}
    terms = {name: value for name, value in replayed.terms.items() if name not in varying}
    return replace(replayed, terms=terms | {name: value for name, value in saved.terms.items() if name in varying})


def _table(
    chosen: Branch, trail: Sequence[Staged], top: int, followed: Sequence[int]
) -> tuple[list[StageResult], list[TokenFate]]:
    """What each stage did to the tokens of interest, and which stage removed each of them."""
    token = chosen.choice.token
    raw = trail[0].options
    shown = {token, *followed, *raw.head(top), *trail[-1].options.head(top // 2)}
    for (_, before), (_, after) in pairwise(trail):  # The likeliest token that each stage removed is shown too.
        shown.update(before.remove(after.ids[after.values > -math.inf]).head(1))
    ranks = {one: raw.rank(one) for one in shown}
    texts = {one: label(chosen.tokenizer, one) for one in sorted(ranks, key=ranks.__getitem__)}

    stages = []
    for name, options in trail:
        sums = _cumulative(options, list(texts))
        chances = [
            TokenChance(one, text, math.exp(options.logprob(one)), sums.get(one, 0.0)) for one, text in texts.items()
        ]
        stages.append(StageResult(name, options.kept, options.moments.entropy if options.kept else 0.0, chances))
    return stages, [
        TokenFate(one, text, ranks[one], one == token, one in followed, removed_by(trail, one))
        for one, text in texts.items()
    ]


def _cumulative(options: Options, tokens: Sequence[int]) -> dict[int, float]:
    """For each of these tokens that remains, the total probability of it and of the tokens that rank above it."""
    own = options.positions(tokens)
    own = own[options.values[own] > -np.inf]
    if not len(own):
        return {}
    head = np.flatnonzero(options.values >= options.values[own].min())  # Only this part needs to be sorted.
    values = options.values[head]
    ascending = np.sort(values)
    sums = np.exp(ascending[::-1] - options.moments.peak).cumsum(dtype=np.float64) / math.exp(options.moments.log_sum)
    found = {}
    for token, at in zip(options.ids[own].tolist(), head.searchsorted(own), strict=True):
        tied_ahead = np.count_nonzero(values[:at] == values[at])  # Among equal values, the lower id ranks first.
        ahead = len(values) - ascending.searchsorted(values[at], "right") + tied_ahead
        found[token] = min(float(sums[ahead]), 1.0)
    return found


def _candidates(fates: Mapping[Branch, Fate], chosen: Branch, strategy: Strategy) -> Iterator[Candidate]:
    parents = {one: (one.text, one.tokens()) for one in {branch.parent for branch in fates} if one}
    for branch, fate in fates.items():
        assert branch.parent is not None
        token = branch.choice.token
        terms = as_record_data(branch.choice.terms | strategy.explain_candidate(branch), (), "a token's terms")
        text = label(branch.tokenizer, token)
        hypothesis, ids = parents[branch.parent]
        yield Candidate(token, text, hypothesis, fate, branch is chosen, branch.score, terms, ids)
