"""The edits that run the branches in view on a new prompt. In a chat, each pane keeps its own history."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from decodecli import DecodeError, Output
from decodecli.explorer.branch import Branch, GenerateRequest, PromptInput
from decodecli.explorer.editing import without_forks
from decodecli.explorer.session import Session
from decodecli.render.thought import thinking_of

Messages = list[dict[str, Any]]


def editable_text(output: Output) -> str:
    """The prompt, or in a chat the user's last message."""
    if isinstance(output.prompt, list):
        return str(output.prompt[_last_user_message(output.prompt)].get("content") or "")
    return str(output.extra.get("rendered_prompt", "") if output.prompt is None else output.prompt)


async def edit_prompt(session: Session, text: str) -> None:
    await _run_on(session, {branch: _edited(branch.output, text) for branch in _panes(session)})


def chats_in_view(session: Session) -> list[Branch]:
    """Raises `DecodeError` unless the current branch is one of them."""
    if session.current.output.settings.get("chat") is not True:
        raise DecodeError("this prompt used no chat template, so it has no turns", "press e to edit it")
    return [branch for branch in _panes(session) if branch.output.settings.get("chat") is True]


async def add_turn(session: Session, chats: list[Branch], text: str) -> None:
    """Answer each of these branches with the same message, once they are finished."""
    await session.finish(chats)
    message = {"role": "user", "content": text}
    await _run_on(session, {branch: [*_history(branch.output), message] for branch in chats})


def _panes(session: Session) -> list[Branch]:
    return list(dict.fromkeys([session.current, *session.pinned]))


def _edited(output: Output, text: str) -> str | Messages:
    if not isinstance(prompt := output.prompt, list):
        return text
    at = _last_user_message(prompt)
    return [*prompt[:at], prompt[at] | {"content": text}, *prompt[at + 1 :]]


def _last_user_message(messages: Messages) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)


def _history(output: Output) -> Messages:
    """The chat so far, which ends with this output."""
    messages = output.prompt if isinstance(output.prompt, list) else [{"role": "user", "content": output.prompt}]
    reply: dict[str, Any] = {"role": "assistant", "content": output.text}
    if messages[-1]["role"] == "assistant" and output.settings.get("prefix"):
        *messages, continued = messages  # The output continued that message, and starts with its text.
        reply = continued | reply
    if thinking := thinking_of(output):  # The chat template decides whether the model sees an earlier thought.
        reply |= {"content": thinking["after_thinking"], "reasoning_content": thinking["thinking"]}
    return [*messages, reply]


async def _run_on(session: Session, prompts: Mapping[Branch, str | Messages]) -> None:
    """Run each branch's settings on its new prompt, in the same pane. A prompt that was used before keeps its id."""
    known = {branch.output.id: branch.output.prompt for branch in session.branches}
    requests = []
    for branch, content in prompts.items():
        unused = (str(number) for number in count(1) if str(number) not in {*known, *session.other_ids})
        prompt_id = next((one for one, other in known.items() if other == content), next(unused))
        known[prompt_id] = content
        name = without_forks(branch.output.profile) or branch.settings["strategy"]
        requests.append(GenerateRequest(name, branch.settings, PromptInput(prompt_id, content)))
    new = dict(zip(prompts, await session.add(requests, 1, list(prompts)), strict=True))
    session.pinned = [new.get(branch, branch) for branch in session.pinned]
    session.select(session.current)
