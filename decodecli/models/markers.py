"""The special tokens with which a chat template opens and closes turns, found by rendering a short chat."""

from decodecli.errors import DecodeError
from decodecli.models.tokenizer import Tokenizer

_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "\ue000"}


def opens_turns(tokenizer: Tokenizer, token: int) -> bool:
    """A BOS that only starts the text stands once in a chat, and one that opens each turn more often."""
    chat = _rendered(tokenizer, [_QUESTION], add_generation_prompt=True)
    return tokenizer.encode(chat).count(token) > 1


def closing_token(tokenizer: Tokenizer) -> int | None:
    """The special token that follows the assistant's answer, if one does."""
    chat = _rendered(tokenizer, [_QUESTION, _ANSWER], add_generation_prompt=False)
    after = chat.partition(_ANSWER["content"])[2].lstrip()
    # SentencePiece may put a space before it.
    for token in tokenizer.encode(after)[:2]:
        if tokenizer.is_special(token) and after.startswith(str(tokenizer.spelling(token))):
            return token
    return None


def _rendered(tokenizer: Tokenizer, messages: list[dict[str, str]], **variables: bool) -> str:
    """Nothing, if there is no template or it refuses."""
    if not tokenizer.has_chat_template or tokenizer.chat_template is None:
        return ""
    try:
        return tokenizer.chat_template.render(messages, variables)
    except DecodeError:
        return ""
