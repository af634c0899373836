"""The check `template`: whether both models turn the same messages into the same text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from decodecli.diffing.check import Check
from decodecli.diffing.front_ends import FrontEnd, Input, LocalFrontEnd
from decodecli.diffing.prompts import TEMPLATE_PROBES
from decodecli.profiles.common import Common
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.records.output import common_prefix_length

_QUOTED = 40  # The most characters of a difference that a sentence quotes.
_FIXES = {
    "folder": "copy the reference's chat_template.jinja, or the chat_template of its tokenizer_config.json",
    "gguf": "convert again, or copy the template in with gguf-new-metadata --chat-template-file",
    "llama.cpp": "start llama-server with --jinja --chat-template-file, and the reference's template",
    "vllm": "start vLLM with --chat-template, and the reference's template",
    "ollama": "correct TEMPLATE and SYSTEM in the Modelfile, and run ollama create again",
    "openai": "give the server the reference's chat template",
}


class Chat(NamedTuple):
    """One chat, as each model gets it."""

    name: str
    prompt: Prompt
    reference: Input
    candidate: Input
    is_same: bool | None  # Whether the texts are equal apart from a leading BOS. None if a server hides its text.


def render_both(reference: LocalFrontEnd, candidate: FrontEnd, own: Sequence[Prompt], common: Common) -> list[Chat]:
    """The probes that the reference's template supports, and then the person's `own` prompts under their profile."""
    chats = [(name, to_prompt(spec, 1), Common.model_validate({})) for name, spec in TEMPLATE_PROBES.items()]
    chats = [chat for chat in chats if _supports(reference, chat[1])]
    if common.chat is not False:
        chats += [(f"prompt {prompt.id}", prompt, common) for prompt in own if prompt.token_ids is None]
    found = []
    for name, prompt, keys in chats:
        if (ours := reference.chat(prompt, keys)).text is None:
            continue
        theirs = candidate.chat(prompt, keys)
        is_same = False if theirs.refusal else None
        if theirs.text is not None:
            is_same = _without_bos(reference, ours.text) == _without_bos(reference, theirs.text)
        found.append(Chat(name, prompt, ours, theirs, is_same))
    return found


def _supports(reference: LocalFrontEnd, prompt: Prompt) -> bool:
    """A feature that the reference's template ignores, such as tools, is not one that an export can lose."""
    template = reference.tokenizer.chat_template
    needed = ["tools"] if prompt.tools else list(prompt.chat_template_kwargs or ())
    for message in prompt.messages or ():
        needed += ["tool_calls"] * ("tool_calls" in message) + ["think"] * ("<think>" in message["content"])
    return template is not None and all(word in template.source for word in needed)


def _without_bos(reference: LocalFrontEnd, text: str) -> str:
    """Engines disagree on whether the template or the tokenizer writes BOS, so the check `tokenizer` counts it."""
    bos = "" if reference.bos is None else reference.spell(reference.bos)
    while bos and text.startswith(bos):
        text = text.removeprefix(bos)
    return text


def check_template(
    reference: LocalFrontEnd, candidate: FrontEnd, chats: Sequence[Chat], *, counts_agree: bool
) -> Check:
    """`counts_agree` says that both count plain text alike, so that a chat of another length has another text."""
    fix = _FIXES[candidate.kind]
    if not reference.has_template:
        if not isinstance(candidate, LocalFrontEnd):
            return Check("skipped", "the reference has no chat template")
        if not candidate.has_template:
            return Check("same", "neither has a chat template")
        text = candidate.chat(to_prompt("Hi", 1), Common.model_validate({})).text
        example = {"input": "Hi", "reference": "Hi", "candidate": text}
        fix = "compare with a reference that has this template, or send plain prompts"
        return Check("differs", "only the candidate has a chat template", example, fix, {"every_prompt": True})
    if not chats:
        return Check("skipped", "the reference's chat template refuses every chat that was tried")

    def differs(chat: Chat) -> bool:
        if chat.is_same is None:
            return counts_agree and chat.candidate.length not in (None, chat.reference.length)
        return not chat.is_same

    if different := list(filter(differs, chats)):
        chat = min(different, key=lambda one: len(str(one.prompt.as_given)) + len(str(one.prompt.tools)))
        names = [one.name for one in different]
        scope = f"for {chat.name}; {len(different)} of {len(chats)} chats differ"
        detail = f"{_describe(reference, chat)}, {'and every chat differs' if len(different) == len(chats) else scope}"
        figures = {"every_prompt": chats[0].name in names, "chats": len(chats), "differing": names}
        return Check("differs", detail, _example(chat), fix, figures)
    if any(chat.is_same is None for chat in chats):
        agree = all(chat.candidate.length == chat.reference.length for chat in chats)
        lengths = f", but {len(chats)} chats have the reference's number of tokens" if agree else ""
        return Check("skipped", f"the server does not show its prompts{lengths}")
    untried = [name for name in TEMPLATE_PROBES if name not in {chat.name for chat in chats}]
    detail = f"{len(chats)} chats give the same text"
    if features := [word for word in ("tools", "thinking") if any(name.startswith(word) for name in untried)]:
        detail += f"; the reference's template has no switch for {' or '.join(features)}"
    return Check("same", detail, figures={"chats": len(chats), "untried": untried})


def _describe(reference: LocalFrontEnd, chat: Chat) -> str:
    ours, theirs = chat.reference.text or "", chat.candidate.text
    if chat.candidate.refusal:
        return f"the candidate gives no prompt ({chat.candidate.refusal})"
    if theirs is None:
        return f"the server's prompt has {chat.candidate.length} tokens in place of {chat.reference.length}"
    if (ours == _without_bos(reference, ours)) != (theirs == _without_bos(reference, theirs)):
        ours, theirs = _without_bos(reference, ours), _without_bos(reference, theirs)
    start, end = differing_span(ours, theirs)
    lost, added = (_quote(text[start : len(text) - end]) for text in (ours, theirs))
    if lost and added:
        return f"the candidate's prompt has {added} in place of {lost}"
    return f"the candidate's prompt adds {added}" if added else f"the candidate's prompt lacks {lost}"


def differing_span(first: Sequence[object], second: Sequence[object]) -> tuple[int, int]:
    """The lengths of the common start and of the common end, which do not overlap."""
    start = common_prefix_length(first, second)
    return start, common_prefix_length(first[start:][::-1], second[start:][::-1])


def _quote(text: str) -> str:
    return text and repr(text if len(text) <= _QUOTED else f"{text[: _QUOTED - 1]}…")


def _example(chat: Chat) -> dict[str, Any]:
    prompt = chat.prompt
    given = {"input": prompt.as_given, "tools": prompt.tools, "chat_template_kwargs": prompt.chat_template_kwargs}
    texts = {"reference": chat.reference.text, "candidate": chat.candidate.text}
    return {name: value for name, value in given.items() if value} | texts
