"""Drawing the examples of `--shots` from a set of solved prompts, and giving them to each prompt."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from decodecli.errors import InputError
from decodecli.prompts.choices import Choices, Reading, best_reading
from decodecli.prompts.messages import INSTRUCTING_ROLES, Message, text_of
from decodecli.prompts.paths import opening_text
from decodecli.prompts.prompt import Prompt, with_last_message
from decodecli.prompts.reader import Input, Reader
from decodecli.prompts.shots import SEPARATOR, Example, Shots


@dataclass(frozen=True)
class Draw:
    """What `--shots` asks for."""

    count: int
    seed: int = 0
    source: str | None = None  # The file of `--shots-from`. Without one, the examples come from the prompts.
    choices: Choices | None = None  # The profiles' choices, which a reference may name if its prompt has none.


class Examples:
    """The same examples for every prompt and template. A spare one stands in for an example that is the prompt."""

    def __init__(self, draw: Draw, reader: Reader, prompts: Input | None = None) -> None:
        """`prompts` are drawn from if `draw` has no source. All of them count, whatever the limit and the shard."""
        pool = prompts if draw.source is None else reader.open([draw.source])
        assert pool is not None
        self._count = draw.count
        self._templates = [layout.template for layout in reader.layouts]
        self._note = reader.layouts[0].note
        solved = self._solved(pool)
        drawn = _distinct(_shuffled(solved, draw.seed), draw.count + 1)
        if len(drawn) < draw.count + (pool is prompts):
            raise _too_few(pool.name, draw.count, len(drawn), are_prompts=pool is prompts)
        ids = ", ".join(row[0].id for row in drawn[: draw.count])
        self._note(f"the seed {draw.seed} draws the examples with these ids from {pool.name}: {ids:.200}")

        self._examples: dict[str | None, list[Example]] = {}
        self._stops: dict[str | None, tuple[str, ...]] = {}
        for at, template in enumerate(self._templates):
            questions = ((row[at].choices or draw.choices, _answer(row[at])) for row in solved)
            reading = best_reading((choices, reference) for choices, reference in questions if choices)
            self._examples[template] = [_as_example(row[at], draw.choices, reading) for row in drawn]
            self._stops[template] = _stops(template, self._examples[template])

    def _solved(self, pool: Input) -> list[list[Prompt]]:
        """The rows that can be examples, each as a prompt for every template."""
        prompts = [with_last_message(prompt, None, scoring=True) for _, prompt, _ in pool.entries if prompt]
        rows = [[prompt.for_template(template) for template in self._templates] for prompt in prompts]
        solved = [row for row in rows if all(map(_is_solved, row))]
        if rows and not solved:
            for prompt in rows[0]:
                prompt.check()
        elif len(solved) < len(rows):
            self._note(f"only {len(solved):,} of the {len(rows):,} rows of {pool.name} are solved, and can be examples")
        return solved

    def give(self, prompt: Prompt) -> Prompt:
        first, *others = (self._give(prompt.for_template(template), template) for template in self._templates)
        return replace(first, variants=dict(zip(self._templates[1:], others, strict=True)))

    def _give(self, prompt: Prompt, template: str | None) -> Prompt:
        """A failed prompt gets the stop strings too, since all the records of a cell must have the same settings."""
        examples = []
        if prompt.token_ids is not None and not prompt.error:
            prompt = replace(prompt, error=InputError("--shots cannot put examples before prompt_ids", "give the text"))
        if not prompt.error:
            own = _wording(prompt.as_given or "")
            examples = [one for one in self._examples[template] if _wording(one.question) != own][: self._count]
            if len(examples) < self._count:
                self._note(f"prompt {prompt.id} is one of the examples, and there is no spare, so it gets one fewer")
        fields = {"shots": [example.id for example in examples]} | prompt.fields
        return replace(prompt, shots=Shots(tuple(examples), self._stops[template]), fields=fields)


def _is_solved(prompt: Prompt) -> bool:
    is_answered_already = prompt.messages and prompt.messages[-1]["role"] == "assistant"
    return bool(prompt.as_given and _answer(prompt) and not prompt.error and not is_answered_already)


def _answer(prompt: Prompt) -> str:
    """The first reference, or an empty text. A reference that is a JSON object is kept among the prompt's fields."""
    if not prompt.references and isinstance(structured := prompt.fields.get("reference"), dict | list):
        return json.dumps(structured, ensure_ascii=False)
    return next(iter(prompt.references), "")


def _shuffled(rows: Sequence[list[Prompt]], seed: int) -> list[list[Prompt]]:
    """Sort by a hash, which unlike `random` gives the same order in every version of Python."""
    order = sorted(range(len(rows)), key=lambda at: hashlib.sha256(f"{seed};{at}".encode()).digest())
    return [rows[at] for at in order]


def _distinct(rows: Iterable[list[Prompt]], count: int) -> list[list[Prompt]]:
    """The first `count` rows that differ from each other under every template, so that one spare is enough."""
    kept: list[list[Prompt]] = []
    seen: set[tuple[int, str]] = set()
    for row in rows:
        wordings = {(at, _wording(prompt.as_given or "")) for at, prompt in enumerate(row)}
        if seen.isdisjoint(wordings):
            seen |= wordings
            kept.append(row)
        if len(kept) == count:
            break
    return kept


def _wording(question: str | list[Message]) -> str:
    """What makes two questions duplicates: the user's words, whatever their letter case and spacing."""
    if not isinstance(question, str):
        turns = [message for message in question if message["role"] not in INSTRUCTING_ROLES]
        turns = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
        question = " ".join(text_of(message) or json.dumps(message) for message in turns)
    return "".join(question.casefold().split())


def _as_example(prompt: Prompt, default: Choices | None, reading: Reading) -> Example:
    """Where `classify` scores the options' texts, an example is answered with a text too, and not with an index."""
    answer = _answer(prompt)
    choices = prompt.choices or default
    if choices and not prompt.is_lettered and (at := choices.position(answer, [reading, "letter"])) is not None:
        answer = choices.texts[at]
    return Example(prompt.id, prompt.as_given or "", answer.strip())


def _stops(template: str | None, examples: Sequence[Example]) -> tuple[str, ...]:
    """The texts that start a next question, less any that an example's answer holds, such as a blank line."""
    opening = opening_text(template or "").strip().partition("\n")[0].rstrip()
    starts = [SEPARATOR, *([f"\n{opening}"] if opening else [])]
    return tuple(start for start in starts if not any(start in example.answer for example in examples))


def _too_few(name: str, count: int, found: int, *, are_prompts: bool) -> InputError:
    other_file = "add --shots-from FILE" if are_prompts else ""
    if not found:
        cause = f"--shots needs solved examples, but no row of {name} has a prompt and a reference"
        return InputError(cause, "name one with --field reference=NAME", other_file)
    besides = " besides the prompt itself" if are_prompts else ""
    cause = f"--shots {count} needs as many different solved examples{besides}, but {name} has {found} in all"
    return InputError(cause, "lower it", other_file)
