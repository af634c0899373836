"""Token healing: the last token of a prompt, prefix or forced text is removed, and the output must spell it again."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from decodecli.decoding.detokenize import label, tokens_spelling
from decodecli.decoding.method import Retokenizer
from decodecli.decoding.rules import Rollback
from decodecli.errors import DecodeError, InputError
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Options


class TokenHealing(Retokenizer):
    key = "token_healing"
    order = 1
    replaceable = True

    token_healing: bool = Field(
        False, description="Removes the last token of the prompt or prefix, so that a longer token may spell its text."
    )

    def can_roll_back(self, token: int, vocabulary: Vocabulary) -> bool:
        """A special token is not part of a word, and part of a character cannot be matched as text."""
        return not vocabulary.codec.is_special(token) and "\ufffd" not in label(vocabulary.codec, token)

    def apply(self, options: Options, branch: Branch) -> Options:
        if text := branch.text_to_respell():
            return options.keep(options.positions(tokens_spelling(branch.job.rules.vocabulary, text)))
        return options

    def summary(self, output: Branch) -> dict[str, Any]:
        healed = [
            {"of": of, "step": position + 1, "id": token, "text": label(output.tokenizer, token)}
            for of, position, token in output.job.rules.rollbacks
        ]
        return {"healed": healed} if healed else {}

    def recorded_rollbacks(self, fields: Mapping[str, Any]) -> tuple[Rollback, ...]:
        try:
            found = tuple(Rollback(one["of"], int(one["step"]) - 1, int(one["id"])) for one in fields.get("healed", ()))
        except (KeyError, TypeError, ValueError):
            raise InputError("damaged record: healed is not as decode writes it") from None
        if found and not self.active:
            raise DecodeError("token_healing cannot be turned off when branching from a healed output", key=self.key)
        return found

    def notes(self, output: Branch) -> Iterator[str]:
        rules = output.job.rules
        continues_prompt = not (rules.chat or rules.source or rules.prefix)
        is_healable = len(rules.start) > 1 and self.can_roll_back(rules.start[-1], rules.vocabulary)
        if continues_prompt and not is_healable and not any(one.of == "prompt" for one in rules.rollbacks):
            yield "token_healing left the prompt's last token, which is its only one, special, or part of a character"
        if text := output.text_to_respell():
            yield f"the output ended before it had spelled {text!r}, which token_healing removed"
