"""The texts on which two models are compared: given references, or else what the reference model writes."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice
from typing import Literal

from decodecli.decoding.detokenize import label
from decodecli.diffing.scorer import Scorer
from decodecli.errors import DecodeError, InputError, log
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.thinking import ThoughtScan

Part = Literal["thinking", "answers", "tool_calls"]

# The ways in which the common model families open a tool call.
TOOL_CALL = re.compile(
    r"<.?(?:start_)?(?:tool.?calls?|function|python_tag)|\[TOOL_CALLS\]|to=functions\.|```tool_code"
    r'|\[?\s*\{\s*"(?:name|tool_call|function)"'
)

_SELECTION_KEYS = ("num_return_sequences", "select", "keep", "seed")


@dataclass(frozen=True)
class Text:
    prompt: Prompt  # It has both `token_ids` and `reference_ids`, so that every model gets the same ids.
    prompt_id: str  # Several texts may come from one prompt, and an interval treats them as one observation.
    parts: Sequence[Part | None]  # The part that each token is in. A forced token has None, and is not compared.

    def piece(self, start: int, end: int) -> "Text":
        """The tokens from `start` to `end`, with the earlier ones moved into the prompt."""
        before, ids = self.prompt.token_ids or [], self.prompt.reference_ids or []
        name = f"{self.prompt.id}+{start}" if start else self.prompt.id
        prompt = replace(self.prompt, id=name, token_ids=before + ids[:start], reference_ids=ids[start:end])
        return Text(prompt, self.prompt_id, self.parts[start:end])


class Texts:
    """Writes texts when they are first needed, and keeps their ids, so that every candidate gets the same ones."""

    def __init__(
        self, prompts: Sequence[Prompt], profile: Profile, tokens: int, seed: int, *, is_built_in: bool
    ) -> None:
        self.given = 0  # The number of texts that are references.
        self._settings = {key: value for key, value in profile.changed.items() if key not in _SELECTION_KEYS}
        self._is_built_in = is_built_in
        self._left = tokens
        self._longest = profile.common.max_new_tokens
        self._queue = _repeated(prompts, seed, samples=profile.strategy.samples)
        self._texts: list[Text] = []

    def rounds(self, reference: Callable[[], Scorer], rows: int) -> Iterator[list[Text]]:
        """Groups of texts with at most `rows` tokens. `reference` returns the reference model, loaded."""
        done = 0
        while done < len(self._texts) or self._add(reference(), rows):
            sizes = accumulate(len(text.parts) for text in islice(self._texts, done, None))
            taken = max(sum(size <= rows for size in sizes), 1)
            yield self._texts[done : done + taken]
            done += taken

    def _add(self, scorer: Scorer, rows: int) -> bool:
        """Make about one round of texts. Returns False if there are enough, or no prompt is left."""
        before = len(self._texts)
        while self._left and len(self._texts) == before:
            # Some outputs end early, and one batch with a spare prompt is quicker than a further batch.
            wanted = min(max(rows // self._longest, 1), math.ceil(1.15 * self._left / self._longest))
            if not (batch := list(islice(self._queue, wanted))):
                break
            texts = list(self._texts_of(scorer, batch))
            if self._is_built_in and not texts and not self._texts and "#" in batch[-1][1].id:
                raise InputError("the reference cannot run any of the built-in prompts", "give prompts of your own")
            for text in texts:
                length = min(len(text.parts), self._left)
                self._left -= length
                self.given += length > 0 and text.prompt.reference is not None
                step = max(length, 1) if scorer.is_encoder_decoder else rows
                self._texts += [text.piece(start, min(start + step, length)) for start in range(0, length, step)]
        return len(self._texts) > before

    def _texts_of(self, scorer: Scorer, batch: Sequence[tuple[str, Prompt]]) -> Iterator[Text]:
        unwritten = [prompt for _, prompt in batch if not has_reference(prompt)]
        outputs = iter(list(scorer.generate(unwritten, self._settings, alternatives=0)))
        for prompt_id, prompt in batch:
            if has_reference(prompt):
                try:
                    prompt_ids, rules = scorer.tokenized(prompt, self._settings)
                except DecodeError as error:
                    raise InputError(error.cause, *error.fixes[:1]).at(f"prompt {prompt.id}") from None
                ids, scan, forced = list(rules.given), rules.first_scan, [False] * len(rules.given)
            else:
                output = next(outputs)
                if output.failure and not self._is_built_in:
                    raise output.failure.at(f"prompt {prompt.id}")
                if output.failure and output.failure.kind not in ("input", "context_length"):
                    raise output.failure.at("the reference")
                if output.failure or not output.tokens:
                    log.warning("the built-in prompts that the reference cannot take are left out")
                    continue
                prompt_ids, ids, scan = output.prompt_ids, output.token_ids, output.first_scan
                forced = [token.forced for token in output.tokens]
            labels = [label(scorer.model.tokenizer, token) for token in ids]
            parts = parts_of(labels, scan, has_tools=bool(prompt.tools or self._settings.get("tools")))
            # The ids already hold whatever the chat template and the prefix add.
            fixed = replace(prompt, token_ids=list(prompt_ids), reference_ids=ids, prefix=None, variants={})
            fixed = replace(fixed, tools=None, chat_template_kwargs=None)
            yield Text(fixed, prompt_id, [None if skip else part for part, skip in zip(parts, forced, strict=True)])


def has_reference(prompt: Prompt) -> bool:
    return prompt.reference is not None or prompt.reference_ids is not None


def _repeated(prompts: Sequence[Prompt], seed: int, *, samples: bool) -> Iterator[tuple[str, Prompt]]:
    """Each prompt after its id. A sampler then writes from the prompts again and again, with other seeds."""
    again = [prompt for prompt in prompts if samples and not has_reference(prompt)]
    yield from ((prompt.id, replace(prompt, seed=seed)) for prompt in prompts)
    for turn in count(1) if again else ():
        yield from ((prompt.id, replace(prompt, id=f"{prompt.id}#{turn + 1}", seed=seed + turn)) for prompt in again)


def parts_of(labels: Sequence[str], scan: ThoughtScan, *, has_tools: bool) -> list[Part]:
    """The part of an output that each token is in. A tool call lasts from its opening to the output's end."""
    parts: list[Part] = []
    for text in labels:
        was_open = scan.is_open
        _, scan = scan.advance(text)
        parts.append("thinking" if was_open or scan.is_open else "answers")
    visible = [text if part == "answers" else "" for text, part in zip(labels, parts, strict=True)]
    if has_tools and (call := TOOL_CALL.search("".join(visible))):
        ends = accumulate(map(len, visible))
        return ["tool_calls" if end > call.start() else part for part, end in zip(parts, ends, strict=True)]
    return parts
