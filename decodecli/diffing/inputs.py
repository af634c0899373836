"""Chooses the prompts and the profile for each part of a `diff`, from what the person gave and what the model has."""

from dataclasses import dataclass, replace

from decodecli.diffing.prompts import CHATS, OPENINGS
from decodecli.errors import DecodeError, InputError, Option
from decodecli.models.chat import ChatTemplate
from decodecli.profiles import catalog
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import ProfileSpec, from_mapping, resolve
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import Prompt, iter_specs, read_specs, to_prompt, with_last_message
from decodecli.workbench.workbench import Prompts

WRITING_PROFILE = "top_p"  # Without a profile, the reference writes with this one, and answers with the next.
ANSWERING_PROFILE = "greedy"

_FEWEST_TEXTS = 16  # With few tokens, the texts get shorter, so that the interval still has this many prompts.
_SHORTEST_TEXT = 8


@dataclass(frozen=True)
class Inputs:
    own: list[Prompt]  # The person's prompts. The list is empty if they gave none.
    profile: Profile | None  # The person's profile.
    seed: int
    writing: Profile
    answering: Profile
    to_compare: list[Prompt]  # A reference here is a text to score.

    @property
    def to_sample(self) -> list[Prompt]:
        """The prompts for a server's sampler. Servers misreport parts of characters, so other scripts are left out."""
        plain = (one for one in self.to_compare if not one.tools and not one.chat_template_kwargs)
        return self.own or [one for one in plain if str(one.as_given).isascii()]

    def for_model(self, template: ChatTemplate | None, tokens: int) -> "Inputs":
        """Add the built-in prompts that suit the reference, and fit the default profile to it."""
        writing = self.writing
        if self.profile is None:
            length = min(writing.common.max_new_tokens, max(tokens // _FEWEST_TEXTS, _SHORTEST_TEXT))
            keys = {"max_new_tokens": length}
            if template and writing.thinking_tags[0] in template.source:
                keys["thinking_budget"] = length // 2  # A short text would otherwise never reach its answer.
            [writing] = resolve(writing, from_mapping(keys, "diff"))
        return replace(self, writing=writing, to_compare=self.to_compare or _built_in(template, writing))


def read_inputs(prompts: Prompts | None, spec: ProfileSpec | None, seed: int | None, *, is_graded: bool) -> Inputs:
    profile = None if spec is None else resolve([spec])[0]
    if seed is None:
        seed = (profile.common.seed if profile else None) or 0
    if type(seed) is not int or seed < 0:
        raise DecodeError(f"seed should be a whole number of at least 0, got {seed!r}")
    if prompts is None and is_graded:
        raise DecodeError("the built-in prompts have no answers to grade", Option("give yours with {}", "prompts"))
    writing, answering = (profile or resolve(name)[0] for name in (WRITING_PROFILE, ANSWERING_PROFILE))
    own = []
    if prompts is not None:
        layouts = Layout.for_each([writing.about.template], key_fields=catalog.per_prompt_keys())
        own = [with_last_message(one, None, scoring=True) for one in read_specs(iter_specs(prompts), layouts)]
        if not own:
            raise InputError("there are no prompts")
        for prompt in own:
            if prompt.error:
                raise prompt.error.at(f"prompt {prompt.id}")
    # A reference to grade by, such as a number, is not a text that the model would write.
    to_compare = [replace(one, reference=None, reference_ids=None) for one in own] if is_graded else own
    return Inputs(own, profile, seed, writing, answering, to_compare)


def _built_in(template: ChatTemplate | None, profile: Profile) -> list[Prompt]:
    if template is None or profile.common.chat is False:
        return [to_prompt({"id": name, "prompt": text}, 1) for name, text in OPENINGS.items()]
    prompts = []
    for name, chat in CHATS.items():
        # The profile's own system message and variables win, and what the template cannot take is left out.
        has_system = profile.common.system is None
        record: dict[str, object] = {
            "id": name,
            "messages": [one for one in chat["messages"] if has_system or one["role"] != "system"],
        }
        if "tools" in chat and "tools" in template.source:
            record["tools"] = chat["tools"]
        if "enable_thinking" in template.source and not profile.common.chat_template_kwargs:
            record["chat_template_kwargs"] = chat.get("chat_template_kwargs")
        prompts.append(to_prompt(record, 1))
    return prompts
