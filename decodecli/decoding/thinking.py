"""How decoding treats a thought: where an output starts, which stages run inside it, and what a constraint allows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import label, spelled_out, token_texts
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.models.arrays import Ints, Mask
from decodecli.models.vocabulary import Codec, Vocabulary
from decodecli.records.thinking import ThoughtScan, thinking_fields


def scan_after_prompt(codec: Codec, prompt: tuple[int, ...], tags: tuple[str, ...]) -> ThoughtScan:
    """The state at the start of the output. It starts inside a thought if the prompt's last turn leaves a tag open."""
    if not tags:
        return ThoughtScan(tags)
    opening, closing = tags
    backwards = reversed(range(len(prompt)))
    turn = next((at for at in backwards if codec.is_special(prompt[at]) and label(codec, prompt[at]) not in opening), 0)
    _, opened, since = spelled_out(codec, prompt[turn:]).rpartition(opening)
    return ThoughtScan(tags, is_open=bool(opened) and closing not in since)


class ByPhase(Stage):
    """One stage with two settings, of which `while_thinking` gave the one for inside the thought."""

    outside: Stage
    inside: Stage

    @property
    def name(self) -> str:
        return self._active[0].name

    @property
    def active(self) -> bool:
        return bool(self._active)

    @property
    def leaves_one_token(self) -> bool:
        return self.outside.leaves_one_token and self.inside.leaves_one_token

    @property
    def by_chance(self) -> bool:
        return any(stage.by_chance for stage in self._active)

    @property
    def _active(self) -> list[Stage]:
        return [stage for stage in (self.outside, self.inside) if stage.active]

    def check(self, vocabulary: Vocabulary) -> None:
        for stage in self._active:
            stage.check(vocabulary)

    def apply(self, options: Options, branch: Branch) -> Options:
        stage = self.inside if branch.thought.is_open else self.outside
        return stage.apply(options, branch) if stage.active else options

    def notes(self, output: Branch) -> Iterator[str]:
        for stage in self._active:
            yield from stage.notes(output)
        if not output.thought.has_thought:
            yield "while_thinking had no effect, since the output has no thought"


@lru_cache
def by_phase(stage: type[Stage]) -> type[ByPhase]:
    """A `ByPhase` that takes the place of this kind of stage in the running order."""
    place = {name: getattr(stage, name) for name in ("key", "order", "sampling")}
    return type(f"{stage.__name__}ByPhase", (ByPhase,), {"__module__": __name__, **place})


@lru_cache(64)
def allowed_in_thought(vocabulary: Vocabulary, scan: ThoughtScan) -> Mask:
    """What a constraint allows before its answer: any token that neither ends the output nor starts the answer."""
    mask = np.ones(vocabulary.size, np.bool_)
    mask[list(vocabulary.eos_ids)] = False
    texts = token_texts(vocabulary)
    for token in _tokens_with(vocabulary, scan.tags[1][-1]).tolist():
        spans, after = scan.advance(texts[token])
        mask[token] &= after.is_open or not spans[-1].text
    return mask


@lru_cache(64)
def tokens_opening_a_thought(vocabulary: Vocabulary, scan: ThoughtScan) -> Ints:
    """The tokens that continue the opening tag. There are none once the answer has begun."""
    if not scan.may_open:
        return np.zeros(0, np.int64)
    rest = scan.tags[0].removeprefix(scan.held)
    labels = enumerate(_labels(vocabulary))
    return np.array([token for token, own in labels if own and rest.startswith(own[: len(rest)])], np.int64)


@lru_cache(8)
def _tokens_with(vocabulary: Vocabulary, character: str) -> Ints:
    """The tokens that have more text after this character."""
    return np.flatnonzero([character in text[:-1] for text in token_texts(vocabulary)])


@lru_cache(2)
def _labels(vocabulary: Vocabulary) -> list[str]:
    codec = vocabulary.codec
    texts = enumerate(token_texts(vocabulary))
    return [label(codec, token) if codec.is_special(token) else text for token, text in texts]


def split_output(output: Branch, pieces: Sequence[str]) -> dict[str, Any]:
    """The record's thinking fields, given the text that each token has in the record."""
    rules = output.job.rules
    steps = output.lineage()
    hidden = [rules.detokenizer.hidden_spelling(step.choice.token) for step in steps]
    fields = thinking_fields(rules.first_scan, zip(pieces, hidden, strict=True), always=rules.has_thinking_budget)
    if not (fields.get("thinking_finished", True) or output.thought.is_open):
        # The model closed its thought, but a stop string has cut the tag from the text.
        uncut = thinking_fields(rules.first_scan, zip((step.decoded.piece for step in steps), hidden, strict=True))
        fields |= {"thinking_finished": True, "thinking_tokens": uncut["thinking_tokens"]}
    return fields


def thinking_notes(output: Branch, fields: Mapping[str, Any]) -> Iterator[str]:
    """`fields` holds the result of `split_output`."""
    rules = output.job.rules
    if rules.is_constrained and not rules.think_first and (rules.prompt_scan.is_open or rules.has_thinking_budget):
        fix = "set think_first: true to let the model think first"
        yield f"the constraint left no room for a thought, so the whole text counts as the answer; {fix}"
    if output.thought.overran:
        yield "the model went on after its thought and closed it again, so its answer follows the last closing tag"
    is_all_given = bool(rules.given[output.length - 1 :])
    has_thought = output.thought.tags and output.thought.has_thought and fields
    if not has_thought or fields["after_thinking"].strip() or is_all_given or output.finish_reason is None:
        return
    where = "right after its thought" if fields["thinking_finished"] else "inside its thought"
    if output.finish_reason == "stop":
        fix = "" if rules.think_first else "; set think_first: true to make stops wait for the answer"
        yield f"a stop ended the output {where}, so it has no answer{fix}"
    elif output.finish_reason == "length":
        fix = "raise max_new_tokens, or set a thinking_budget below it"
        yield f"the output was cut off {where}, so it has no answer; {fix}"
    elif output.finish_reason == "context":
        yield f"the output was cut off {where}, so it has no answer; shorten the prompt, or set a thinking_budget"
    else:
        yield f"the output ended {where}, so it has no answer"


def scoring_notes(rules: Rules, fields: Mapping[str, Any]) -> Iterator[str]:
    """A text to score is usually an answer, but the model takes it for a thought if the prompt has opened one."""
    if rules.prompt_scan.is_open and fields.get("thinking_finished") is False:
        fix = f"to score it as an answer, start it with {rules.prompt_scan.tags[1]}"
        yield f"the prompt opens a thought that the text never closes, so the text was scored as a thought; {fix}"
