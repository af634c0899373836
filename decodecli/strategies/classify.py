"""Classification by likelihood, as multiple-choice benchmarks do it."""

import heapq
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from decodecli.decoding.detokenize import spelled_out
from decodecli.decoding.memory_estimate import given_chunk
from decodecli.decoding.rules import Continuation
from decodecli.decoding.stops import StopScan
from decodecli.decoding.strategy import OutputStart, Ranker
from decodecli.decoding.string_index import MatchState
from decodecli.errors import DecodeError, Option
from decodecli.models.arrays import Floats
from decodecli.plugin import Branch, Column, Job, Search, Stage
from decodecli.records.choices import softmax

_MAX_ROWS = 32  # This many sequences run in one forward pass. More choices take more passes.
_MAX_EXPLAINED = 20  # `explain` and `--tree` show this many of the best choices.


@dataclass(eq=False)
class _Trie:
    """The choices' tokens, in which choices that start alike share nodes."""

    children: "dict[int, _Trie]" = field(default_factory=dict)
    longest: tuple[int, ...] = ()  # The longest run of tokens that follows this node.
    branch: Branch | None = None  # The search sets this when it reaches the node.

    def add(self, tokens: tuple[int, ...]) -> "_Trie":
        """Returns the node of the last token."""
        node = self
        for position, token in enumerate(tokens):
            if len(tokens) - position > len(node.longest):
                node.longest = tokens[position:]
            node = node.children.setdefault(token, _Trie())
        return node

    @property
    def reached(self) -> Branch:
        assert self.branch is not None
        return self.branch


class Classify(Ranker):
    """Score each of `choices` as a continuation of the prompt, and output the best."""

    key = "classify"
    record_columns: ClassVar = {
        "choices_probability": Column("choices", "the probability of the choices that go on this way"),
    }

    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = Field(
        None,
        description="The texts to score. A prompt's own `choices` replace them.",
        json_schema_extra={"per_prompt": True},
    )
    choice_end: str | None = Field(
        None,
        description='Text scored after each choice, or `eos`, or `""` for nothing. Unset, it is nothing unless one '
        "choice begins another; then it is `eos` in a chat or an encoder-decoder, and otherwise a newline.",
    )
    choice_length: Literal["none", "tokens", "characters"] = Field(
        "none", description="Divides each choice's log-probability by its length in this unit."
    )
    choice_prior: dict[str, float] | None = Field(
        None,
        description="Each choice's mean log-probability, which is subtracted before choosing. "
        "`report --calibrate --save` writes it.",
    )

    @field_validator("choices")
    @classmethod
    def _are_distinct(cls, choices: list[str] | None) -> list[str] | None:
        _check_choices(choices or [])
        return choices

    @property
    def follows_one_path(self) -> bool:
        return False

    def rows(self, outputs: int) -> int:
        return min(len(self.choices or ()), _MAX_ROWS) or 1

    def takes(self, stage: type[Stage]) -> bool:
        """A choice's score is the model's own probability, so no stage runs. The thinking tags still apply."""
        return stage.keys_only and not stage.sampling

    def continuations(self, start: OutputStart) -> tuple[Continuation, ...]:
        if not self.choices:
            fixes = "set them, as in choices=[yes, no]", "give each prompt a field named choices"
            raise DecodeError("classify has no choices for this prompt", *fixes, key="choices")
        _check_choices(self.choices)  # A prompt's own choices have not been validated.
        if self.choice_prior is not None:
            self._prior()
        end = self._end(start)
        if end == "eos" and start.eos is None:
            cause = "this model has no EOS token to end the choices with"
            raise DecodeError(cause, "set choice_end to some text", key="choice_end")

        found: dict[tuple[int, ...], Continuation] = {}
        for choice in self.choices:
            text = choice if choice[0].isspace() else start.space + choice
            tokens = start.tokenize(text if end == "eos" else text + end)
            if not tokens:
                raise DecodeError(f"this model's tokenizer makes no tokens of the choice {choice!r:.40}", key="choices")
            if end == "eos" and start.eos is not None:
                tokens += (start.eos,)
            if same := found.get(tokens):
                cause = f"the choices {same.choice!r:.40} and {choice!r:.40} have the same tokens for this model"
                raise DecodeError(cause, "reword one", key="choices")
            found[tokens] = Continuation(choice, text, end, tokens)
        return tuple(found.values())

    def _end(self, start: OutputStart) -> str:
        if self.choice_end is not None:
            return self.choice_end
        if not _one_begins_another(self.choices or []):
            return ""
        return "eos" if start.is_whole_turn else "\n"

    def _prior(self) -> Floats:
        prior = {choice.strip(): value for choice, value in (self.choice_prior or {}).items()}
        choices = [choice.strip() for choice in self.choices or ()]
        if missing := [choice for choice in choices if choice not in prior]:
            cause = f"choice_prior has no value for the choice {missing[0]!r:.40}"
            again = Option("measure it again with report {}", "calibrate", True)
            raise DecodeError(cause, again, "set it to null", key="choice_prior")
        return np.array([prior[choice] for choice in choices])

    def search(self, job: Job, root: Branch) -> Search:
        rules = job.rules
        trie = _Trie(branch=root)
        leaves = [trie.add(rules.prefix + one.tokens) for one in rules.continuations]
        # A branch of a saved output may fix its first tokens, which rules out the choices that start otherwise.
        is_possible = [(rules.prefix + one.tokens)[: len(rules.given)] == rules.given for one in rules.continuations]
        if not any(is_possible):
            job.fail(root, "no choice starts with the given tokens", "use another strategy from here", key="choices")

        waiting = [trie]
        while waiting:
            batch = _take_batch(waiting)
            waiting += yield from _follow_longest(job, batch)

        ends = [leaf.reached for leaf in leaves]
        scores = np.where(is_possible, self._scores(ends, rules.continuations, len(rules.prefix)), -np.inf)
        if scores.max() == -np.inf:
            job.fail(root, "the model gives every choice a probability of 0", "check the choices", key="choices")
        probabilities = softmax(scores)
        best = int(scores.argmax())
        job.memo[self.key] = _Result(ends, probabilities, best)
        for end, continuation, score in zip(ends, rules.continuations, scores.tolist(), strict=True):
            end.score = score
            end.finish_reason = "eos" if continuation.end == "eos" else "stop"
        _cut_end(ends[best], rules.continuations[best])
        if job.trace:
            _judge(job, ends, probabilities)
        return [ends[best]]

    def _scores(self, ends: Sequence[Branch], continuations: Sequence[Continuation], start: int) -> Floats:
        """What the choices are ranked by. `start` is the number of forced tokens, which no choice is charged for."""
        scores = np.array([_logprob(end, start) for end in ends])
        if self.choice_length != "none":
            scores /= [len(one.tokens if self.choice_length == "tokens" else one.choice) for one in continuations]
        return scores if self.choice_prior is None else scores - self._prior()

    def explain_candidate(self, candidate: Branch) -> dict[str, Any]:
        result: _Result = candidate.job.memo[self.key]
        through = [end.ancestor(candidate.length) is candidate for end in result.ends]
        return {"choices_probability": float(result.probabilities[through].sum())}

    def summary(self, output: Branch) -> dict[str, Any]:
        rules = output.job.rules
        result: _Result = output.job.memo[self.key]
        chosen = rules.continuations[result.best]
        scored = list(zip(rules.continuations, result.ends, result.probabilities.tolist(), strict=True))
        return {
            "choice": chosen.choice,
            "choice_scores": [
                {"text": one.choice, "logprob": _logprob(end, len(rules.prefix)), "probability": probability}
                for one, end, probability in scored
            ],
            "scored_texts": [_scored_text(output, one) for one in rules.continuations],
        }

    def notes(self, output: Branch) -> Iterator[str]:
        rules = output.job.rules
        continuations = rules.continuations
        changes = ["a space before it"] if any(one.text != one.choice for one in continuations) else []
        if end := continuations[0].end:
            shown = spelled_out(output.tokenizer, continuations[0].tokens[-1:]) if end == "eos" else repr(end)
            changes.append(
                f"{shown} after it" + (", since one choice begins another" if self.choice_end is None else "")
            )
        if changes:
            yield f"each choice was scored with {' and '.join(changes)}"
        if len(continuations) == 1:
            yield "there is only one choice, so its probability is 1; write several as a list, as in [yes, no]"
        in_order = sorted(one.tokens for one in continuations)
        if any(shorter == longer[: len(shorter)] for shorter, longer in pairwise(in_order)):
            yield (
                "one choice's tokens begin another's, so the longer one can never have the higher log-probability; "
                "set choice_end to eos, or to text that follows a whole choice"
            )


@dataclass(frozen=True)
class _Result:
    ends: list[Branch]  # The branch that ends with each choice's last token, in the order of the choices.
    probabilities: Floats  # [choice]
    best: int


def _check_choices(choices: Sequence[str]) -> None:
    counts = Counter(choice.strip() for choice in choices)
    if "" in counts:
        position = [choice.strip() for choice in choices].index("") + 1
        raise DecodeError(f"choice {position} of {len(choices)} is empty", "remove it", key="choices")
    if repeated := [choice for choice, count in counts.items() if count > 1]:
        raise DecodeError(f"choices has {repeated[0]!r:.40} more than once", "remove the duplicate", key="choices")


def _one_begins_another(choices: Sequence[str]) -> bool:
    """In sorted order, a choice that begins any other also begins the next one."""
    return any(longer.startswith(shorter) for shorter, longer in pairwise(sorted(one.lstrip() for one in choices)))


def _take_batch(waiting: list[_Trie]) -> list[_Trie]:
    """Remove nodes for one forward pass. Each token of a node's longest run needs a row of logits, which is large."""
    count = rows = 0
    while count < min(len(waiting), _MAX_ROWS) and (not count or rows + len(waiting[count].longest) <= given_chunk(0)):
        rows += len(waiting[count].longest)
        count += 1
    batch = waiting[:count]
    del waiting[:count]
    return batch


def _follow_longest(job: Job, nodes: list[_Trie]) -> Generator[Sequence[Branch], None, list[_Trie]]:
    """Score the longest run after each node. Returns the nodes that fork from those runs, and have runs of their own.

    The first `yield` names each run as a lookahead, so one forward pass computes them all. The later ones are answered
    by the prefix cache.
    """
    forks: list[_Trie] = []
    # A recurrent model keeps a state only where a pass ends, and every choice has to resume from the prompt's end.
    stops_at_prompt = job.rules.runner.capabilities.resumes == "at_ends"
    while nodes:
        for node in nodes:
            is_prompt = node.reached.parent is None
            node.reached.lookahead = () if is_prompt and stops_at_prompt else node.longest[:-1][: given_chunk(0) - 1]
        yield [node.reached for node in nodes]
        following: list[_Trie] = []
        for node in nodes:
            options = job.trail(node.reached)[-1].options
            for token, child in node.children.items():
                child.branch = job.extend(node.reached, token, options)
                child.branch.finish_reason = None  # Only the end of a choice ends it, and not an EOS inside it.
                if child.children:
                    is_computed = node.reached.lookahead[:1] == (token,)
                    (following if is_computed else forks).append(child)
        nodes = following
    return forks


def _logprob(end: Branch, start: int) -> float:
    return math.fsum(choice.logprob for choice in end.choices()[start:])


def _cut_end(output: Branch, continuation: Continuation) -> None:
    """Leave `choice_end` out of the output's text, as a stop string is. Its tokens stay in the record."""
    if continuation.end not in ("", "eos") and output.text.endswith(continuation.end):
        scan = StopScan.start(MatchState.start([continuation.end]))
        output.scan = scan._replace(matched=True, cut=len(continuation.end))


def _scored_text(output: Branch, continuation: Continuation) -> str:
    is_eos = continuation.end == "eos"
    return continuation.text + (spelled_out(output.tokenizer, continuation.tokens[-1:]) if is_eos else continuation.end)


def _judge(job: Job, ends: Sequence[Branch], probabilities: Floats) -> None:
    for at in heapq.nlargest(_MAX_EXPLAINED, range(len(ends)), key=probabilities.__getitem__):
        for branch in ends[at].lineage():
            job.judge(branch, "finished" if branch.finish_reason else "kept")
