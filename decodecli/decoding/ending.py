"""Whether a new token ends its output: by being an EOS, by completing a stop, or by reaching a limit."""

from functools import partial

from decodecli.decoding.branch import Branch
from decodecli.decoding.rules import Rollback
from decodecli.decoding.stops import StopScan
from decodecli.decoding.string_index import MatchState
from decodecli.records.output import FinishReason


def scan_after(parent: Branch, child: Branch) -> StopScan | None:
    """Advance the search for stop strings. None may start inside the prefix, or under `think_first` in a thought."""
    rules = child.job.rules
    token = child.choice.token
    if rules.stop_strings is None:
        return None
    fresh = StopScan.start(rules.stop_strings)
    if parent.length < len(rules.prefix) or Rollback("prefix", parent.length, token) in rules.rollbacks:
        return fresh
    scan = parent.scan or fresh
    text, detokenizer, thought, spans = child.decoded
    hidden = detokenizer.hidden_spelling(token)
    completes_a_tag = len(spans) > 1
    if rules.think_first and (completes_a_tag or not parent.thought.in_answer):
        may_end_the_turn = hidden and not completes_a_tag and not thought.is_open
        if not (thought.in_answer or may_end_the_turn):
            return fresh
        # Models write blank lines after the closing tag, so the search starts at the answer's first other character.
        scan = fresh
        text = "" if hidden else spans[-1].text.lstrip() + thought.held
    return scan.advance(text, hidden, may_stop=rules.may_stop_at(child.length))


def finish_reason(branch: Branch) -> FinishReason | None:
    return _stop_reason(branch) or branch.job.rules.limit_at(branch.length)


def _stop_reason(branch: Branch) -> FinishReason | None:
    rules = branch.job.rules
    if branch.length <= len(rules.prefix):
        return None
    if branch.scan and branch.scan.cut:
        return "stop"
    if branch.choice.token in rules.vocabulary.eos_ids and branch.length >= len(rules.given):
        return "eos"
    if branch.scan and branch.scan.matched:
        return "stop"  # The stop string matched only special tokens, so there is no text to cut.
    if (start := rules.stop_sequences) is not None:
        state = branch.fold("stop_sequences", lambda: start, partial(_after_token, start))
        if state.matches and rules.may_stop_at(branch.length):
            return "stop"
    return None


def _after_token(start: MatchState, state: MatchState, child: Branch) -> MatchState:
    """Advance the search for `stop_token_ids`. A special token never waits for the answer, since it ends a turn."""
    rules = child.job.rules
    token = child.choice.token
    waits = rules.think_first and not child.thought.in_answer and not child.tokenizer.is_special(token)
    return start if waits or child.length <= len(rules.prefix) else state.after(chr(token))
