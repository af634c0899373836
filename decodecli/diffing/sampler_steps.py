"""Turns a server's output into steps: each drawn token, with the distribution that it was drawn from."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from decodecli.diffing.sampler_model import HEAD, Context, Step, Window, column_edges, summarise
from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats, Ints, largest, moments
from decodecli.models.chat import joined_text
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output, Token
from decodecli.workbench.workbench import Workbench

_UNKNOWN = -1  # The id of a server's token that the scorer lacks.
_LIKELY_END = 0.02  # If a server does not list its EOS, a step counts only if an EOS had less probability than this.
_LIST_THE_END = ("llama.cpp", "vllm")
_SHOWN_CONTEXT = 40
_SAME_HEAD = 0.85  # Two lists of the likeliest tokens are from one step if they have this share in common.
_SCORED_SETTINGS = ("chat", "system", "chat_template_kwargs")


class Unusable(Exception):
    """An output cannot be scored. The message completes "outputs were not used because"."""


class StepReader:
    """With `reported`, the server's log-probabilities are used, and the scorer's only for the tokens that it omits."""

    def __init__(self, scorer: Workbench, windows: Collection[Window], *, reported: bool) -> None:
        self._scorer = scorer
        self._windows = windows
        self._reported = reported
        self.vocabulary_size = 0  # This is known once an output has been read.
        self.guessed_a_prompt = False  # Whether the scorer's template had to stand in for the server's.

    def read(self, output: Output) -> list[Step]:
        """Raises `Unusable`."""
        if output.error:
            raise Unusable(f"the request failed: {output.error}")
        tokens = [token for token in output.tokens if token.is_listed or token.text]
        if not tokens:
            raise Unusable("they were empty")
        has_tokens = all(token.is_listed for token in tokens)
        if self._reported and not any(token.alternatives for token in tokens):
            raise Unusable("the server listed no log-probabilities for them")
        if has_tokens or self._reported:
            ids, drawn = self._spelled(tokens)
            scored = self._score(output, reference_ids=ids)
        else:
            scored = self._score(output, reference=output.text)
            ended = output.finish_reason != "length"  # The count then may or may not include an EOS.
            if output.length not in (None, len(scored.tokens), len(scored.tokens) + ended):
                raise Unusable("their text has another number of tokens than the server counted")
            drawn = dict(enumerate(scored.tokens))
        lists_end = has_tokens and output.runtime["backend"] in _LIST_THE_END
        return list(self._steps(scored, drawn, int(output.id), lists_end=lists_end))

    def read_redrawn(self, step: Step, output: Output) -> Step:
        """The one token that the server drew after the step's prefix. Raises `Unusable`."""
        context = step.context
        token = next((token for token in output.tokens if token.alternatives and token.logprob is not None), None)
        if context is None or token is None:
            raise Unusable("the server listed no log-probabilities for them")
        own = self._id_of(token.id, token.label)
        drawn, head = self._as_reported(token, own, step.logits, context.head, context.log_total)
        if np.isin(head, context.head).mean() < _SAME_HEAD:
            raise Unusable("the server did not continue the prefix")
        drawn = with_history(drawn, head, context.ids[: context.position], context.start, self._windows)
        return drawn._replace(text=token.label, after=step.after)

    def _spelled(self, tokens: Sequence[Token]) -> tuple[list[int], dict[int, Token]]:
        """The output in the scorer's ids, and by position among those, the server's tokens that can be scored."""
        ids: list[int] = []
        drawn: dict[int, Token] = {}
        for token in tokens:
            own = self._id_of(token.id, token.label) if token.is_listed else _UNKNOWN
            if token.alternatives and token.logprob is not None if self._reported else own != _UNKNOWN:
                drawn.setdefault(len(ids), token)
            if own != _UNKNOWN:
                ids.append(own)
            elif token.text:
                ids += [
                    piece.id for piece in self._scorer.tokenize(token.text) if piece.text or "\ufffd" in piece.label
                ]
        if not ids or not drawn:
            raise Unusable("the scorer does not have their tokens")
        return ids, drawn

    def _score(self, output: Output, **reference: Any) -> Output:
        """The scorer's record of the output, after the prompt as the server's model saw it."""
        prompt = Prompt("1", **reference)
        settings: dict[str, Any] = {}
        if self._shares_prompt_ids(output):
            prompt = replace(prompt, token_ids=output.prompt_ids)
        elif (text := output.extra.get("rendered_prompt")) or not output.settings["chat"]:
            prompt, settings = replace(prompt, text=text or str(output.prompt)), {"chat": False}
        else:
            given = output.prompt
            prompt = replace(prompt, messages=given) if isinstance(given, list) else replace(prompt, text=given)
            settings = {key: output.settings[key] for key in _SCORED_SETTINGS if output.settings.get(key) is not None}
            self.guessed_a_prompt = True
        try:
            [scored] = self._scorer.score([prompt], alternatives=0, judge=False, **settings)
        except DecodeError as error:
            raise Unusable(f"they could not be scored: {error.cause}") from None
        if scored.error:
            raise Unusable(f"they could not be scored: {scored.error}")
        counted = output.extra["usage"]["prompt_tokens"]
        if not self._reported and counted not in (None, len(scored.prompt_ids)):
            raise Unusable("the server's prompt has another number of tokens, so its template or tokenizer differs")
        return scored

    def _shares_prompt_ids(self, output: Output) -> bool:
        """Whether the server gave its prompt's ids, and they spell the prompt in the scorer's vocabulary too."""
        ids = output.prompt_ids
        if not ids or not all(0 <= token < len(self._scorer.vocabulary) for token in ids):
            return False
        given = joined_text(output.prompt[-1]) if isinstance(output.prompt, list) else output.prompt or ""
        spelled = b"".join(map(self._scorer.token_bytes, ids)).decode(errors="replace")
        return "".join(given.split()) in "".join(spelled.split())

    def _steps(self, scored: Output, drawn: dict[int, Token], request: int, *, lists_end: bool) -> Iterator[Step]:
        ids = [*scored.prompt_ids, *scored.token_ids]
        start = len(scored.prompt_ids)
        rows = self._scorer.distributions(scored, logits=True)
        for at, (own, row) in enumerate(zip(scored.tokens, rows, strict=True)):
            self.vocabulary_size = len(row)
            peak, log_sum, _ = moments(row)
            head = largest(row, HEAD)
            ends = [token for token in head.tolist() if self._is_special(token)]
            if at in drawn and (lists_end or np.exp(row[ends] - peak - log_sum).sum() < _LIKELY_END):
                logits = summarise(np.sort(row)[::-1])
                if self._reported:
                    step, head = self._as_reported(drawn[at], own.id, logits, head, peak + log_sum)
                else:
                    step = Step(logits, self._column_of(own.rank - 1))
                prefix = "".join(token.text for token in scored.tokens[:at])
                step = with_history(step, head, ids[: start + at], start, self._windows)
                context = Context(request, prefix, ids, start, start + at, head, peak + log_sum)
                yield step._replace(text=drawn[at].label, after=prefix[-_SHOWN_CONTEXT:], context=context)

    def _as_reported(self, token: Token, own: int, logits: Floats, head: Ints, log_total: float) -> tuple[Step, Ints]:
        """The step with the server's log-probabilities, and the ids of its first columns."""
        listed = token.alternatives[: len(logits)]
        logprobs = with_reported_head(
            logits - log_total, np.array([one.logprob for one in listed]), self.vocabulary_size
        )
        ids = [self._id_of(one.id, one.text) for one in listed]
        unlisted = [other for other in head.tolist() if other not in ids and other != own]
        if token.rank is not None and token.rank <= len(listed):
            column = token.rank - 1
        else:
            first = min(len(listed), len(logits) - 1)
            column = first + int(np.abs(logprobs[first:] - token.logprob).argmin())
            unlisted.insert(column - first, own)
        # The server does not report the offset of its logits, which the repetition penalty needs.
        return Step(logprobs + np.float32(log_total), column, len(listed)), np.array((ids + unlisted)[: len(head)])

    def _column_of(self, place: int) -> int:
        return int(column_edges(self.vocabulary_size).searchsorted(place, side="right")) - 1

    def _id_of(self, reported: int | None, label: str) -> int:
        """The scorer's id for a server's token. The server's own id is believed only if the texts agree."""
        in_range = reported is not None and 0 <= reported < len(self._labels)
        if reported is not None and in_range and label in (self._labels[reported], ""):
            return reported
        return self._ids_by_label.get(label, _UNKNOWN)

    def _is_special(self, token: int) -> bool:
        """Whether the token is a marker such as `<|im_end|>`, with which a model may end its turn."""
        label = self._labels[token] if token < len(self._labels) else ""
        return len(label) > 2 and label[0] + label[-1] == "<>"

    @cached_property
    def _labels(self) -> list[str]:
        size = len(self._scorer.vocabulary)
        return [self._scorer.token_bytes(token).decode(errors="replace") for token in range(size)]

    @cached_property
    def _ids_by_label(self) -> dict[str, int]:
        """A part of a character has no text of its own, so it cannot be looked up."""
        return {label: token for token, label in enumerate(self._labels) if label and "\ufffd" not in label}


def with_reported_head(own: Floats, reported: Floats, vocabulary_size: int) -> Floats:
    """Log-probabilities [columns] that start with the server's, and go on with the shape of the scorer's `own`.

    The scorer's tail is stretched to start at the last reported value, and to hold the probability that is left.
    """
    count = len(reported)
    sizes = np.diff(column_edges(vocabulary_size))[count:]
    drops = own[count:] - own[count - 1]
    stretches = np.geomspace(3, 1 / 3, 41)
    masses = np.exp(reported[-1] + stretches[:, None] * drops) @ sizes  # [stretches], ascending
    left = 1 - np.exp(reported).sum()
    stretch = np.interp(left, masses, stretches) if left > 1e-4 else 1.0  # Less than this is mostly rounding.
    return np.concatenate([reported, reported[-1] + stretch * drops]).astype(np.float32)


def with_history(step: Step, head: Ints, history: Sequence[int], start: int, windows: Collection[Window]) -> Step:
    """The step with its repeated tokens marked. `head` has its first columns' ids, and the output begins at `start`."""
    ids = head.tolist()
    repeats = {}
    for window in windows:
        first = max(len(history) - window.size, 0) if window.size else 0
        seen = set(history[first:])
        counts = Counter(history[first if window.count_prompt else max(first, start) :])
        repeats[window] = marks = np.zeros((2, len(step.logits)), np.int16)
        marks[:, : len(ids)] = [token in seen for token in ids], [counts.get(token, 0) for token in ids]
    followers = {history[at] for at in range(2, len(history)) if history[at - 2 : at] == history[-2:]}
    continues = np.zeros(len(step.logits), np.bool_)
    continues[: len(ids)] = [token in followers for token in ids]
    return step._replace(repeats=repeats, continues=continues)
