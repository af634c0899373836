"""The jobs of `Workbench.branch`, which keeps the start of an output, forces other tokens, and decodes the rest."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import Detokenizer
from decodecli.decoding.job import Job
from decodecli.decoding.rules import Rollback, Rules
from decodecli.errors import DecodeError
from decodecli.records.output import Output, common_prefix_length, with_note
from decodecli.workbench.call import Submission
from decodecli.workbench.encoding import join_notes
from decodecli.workbench.recording import finished_record
from decodecli.workbench.replay import Replay

Force = str | Sequence[int] | None


def branch_start(replay: Replay, step: int, force: Force) -> tuple[int, ...]:
    """The record's tokens before `step`, followed by the forced ones. Raises `DecodeError` if they do not fit."""
    rules = replay.rules
    start = replay.tokens_before(step)
    if isinstance(force, str):
        if replay.shown_token(step, force) is None and replay.plan.retokenizer is None:
            before = Detokenizer.after(rules.vocabulary.codec, rules.detokenizer.context + start)
            replay.notes += join_notes("the forced text", force, before)
        start += replay.tokenize_at(step, force)
    elif force:
        rules.vocabulary.check("the forced ids", force)
        start += tuple(force)

    needed = len(start) + (force is None)
    if needed > rules.room:
        raise DecodeError(
            f"that makes {needed} tokens, but the model's window has room for {rules.room}", kind="context_length"
        )
    if needed > rules.limit:
        raise DecodeError(
            f"that makes {needed} tokens, above {rules.limit}", "raise max_new_tokens", key="max_new_tokens"
        )
    return start


def run_branch(replay: Replay, step: int, force: Force, start: tuple[int, ...]) -> Generator[Job, None, list[Output]]:
    record = replay.record
    ranks_outputs = replay.plan.profile.strategy.ranks_outputs
    keeps_its_own = force is not None and common_prefix_length(start, replay.tokens) == len(start)
    if keeps_its_own and ranks_outputs and not replay.is_scored:
        # Forcing the record's own token should change nothing. A beam search that started from those tokens would
        # lack its other beams, so the original search is repeated instead.
        job, branch = yield from replay.search_again()
        if tuple(branch.tokens()[: len(start)]) == start:
            return [_branch_record(replay, step, start, job, branch, record.index)]

    job = replay.search_job(_branch_rules(replay, force, start))
    yield job
    branch = job.results[0] if job.results else job.leader
    return [_branch_record(replay, step, start, job, branch, 0 if ranks_outputs else record.index)]


def branch_submissions(replay: Replay, step: int, force: Force, start: tuple[int, ...]) -> Iterator[Submission[Output]]:
    """`num_return_sequences` branches, which share a batch. The first has the record's own random numbers."""
    rules = _branch_rules(replay, force, start)
    strategy = replay.plan.profile.strategy

    def outputs(job: Job, first_index: int) -> list[Output]:
        branches = enumerate(job.results or [job.leader], first_index)
        return [_branch_record(replay, step, start, job, branch, index) for index, branch in branches]

    for index in range(1 if strategy.ranks_outputs else rules.outputs):
        job = Job(rules, strategy, replay.plan.stages, (replay.record.sample or 0) + index)
        yield Submission(replay, [job], partial(outputs, job, index))


def _branch_rules(replay: Replay, force: Force, start: tuple[int, ...]) -> Rules:
    kept = common_prefix_length(start, replay.tokens)
    rules = replay.rules_keeping(kept - replay.offset)
    if kept < len(start):
        rollbacks = [one for one in rules.rollbacks if one.of != "force" or one.position < kept]
        if isinstance(force, str) and replay.plan.rolls_back(start[-1]):
            rollbacks.append(Rollback("force", len(start) - 1, start[-1]))
            start = start[:-1]
        rules = replace(rules, rollbacks=tuple(rollbacks))
    return replace(rules, given=start, forced_positions=rules.forced_positions | set(range(kept, len(start))))


def _branch_record(replay: Replay, step: int, start: tuple[int, ...], job: Job, branch: Branch, index: int) -> Output:
    record = replay.record
    kept = common_prefix_length(start, replay.tokens)
    output = replace(finished_record(replay, job, branch, index), profile=f"{record.profile}@{step}")
    is_the_same_run = (output.settings, output.sample) == (record.settings, record.sample)
    changes_nothing = kept == len(start) and is_the_same_run and not replay.is_scored
    strays = changes_nothing and output.token_ids[: len(record.tokens)] != record.token_ids
    if rounding := replay.batch_rounding(branch, kept - replay.offset, chose_otherwise=strays):
        return with_note(output, f"the branch may differ for another reason too: {rounding}")
    return output
