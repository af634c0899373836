"""The jobs of `Workbench.branch`, which keeps the start of an output, forces other tokens, and decodes the rest."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import Detokenizer
from decodecli.decoding.job import Job
from decodecli.decoding.rules import Rollback
from decodecli.errors import DecodeError
from decodecli.records.output import Output, common_prefix_length, with_note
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
    kept = common_prefix_length(start, replay.tokens)

    def results(job: Job, branch: Branch, index: int) -> list[Output]:
        output = replace(finished_record(replay, job, branch, index), profile=f"{record.profile}@{step}")
        changes_nothing = kept == len(start) and output.settings == record.settings and not replay.is_scored
        strays = changes_nothing and output.token_ids[: len(record.tokens)] != record.token_ids
        if rounding := replay.batch_rounding(branch, kept - replay.offset, chose_otherwise=strays):
            output = with_note(output, f"the branch may differ for another reason too: {rounding}")
        return [output]

    if force is not None and kept == len(start) and ranks_outputs and not replay.is_scored:
        # Forcing the record's own token should change nothing. A beam search that started from those tokens would
        # lack its other beams, so the original search is repeated instead.
        job, branch = yield from replay.search_again()
        if tuple(branch.tokens()[:kept]) == start:
            return results(job, branch, record.index)

    rules = replay.rules_keeping(kept - replay.offset)
    if kept < len(start):
        rollbacks = [one for one in rules.rollbacks if one.of != "force" or one.position < kept]
        if isinstance(force, str) and replay.plan.rolls_back(start[-1]):
            rollbacks.append(Rollback("force", len(start) - 1, start[-1]))
            start = start[:-1]
        rules = replace(rules, rollbacks=tuple(rollbacks))
    forced_positions = rules.forced_positions | set(range(kept, len(start)))
    job = replay.search_job(replace(rules, given=start, forced_positions=forced_positions))
    yield job
    return results(job, job.results[0] if job.results else job.leader, 0 if ranks_outputs else record.index)
