"""The check `tokenizer`: whether equal text becomes equal token ids, including those that start a prompt."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from decodecli.diffing.check import Check
from decodecli.diffing.front_ends import FrontEnd, Input, LocalFrontEnd
from decodecli.diffing.prompts import TOKENIZER_PROBES
from decodecli.diffing.template import Chat, differing_span
from decodecli.models.shared_tokens import added_tokens
from decodecli.prompts.prompt import Prompt

_WORDS_AT_ONCE = 4096
_FIXES = {
    "folder": "copy the reference's tokenizer.json and tokenizer_config.json",
    "gguf": "convert again with the reference's tokenizer files and a current llama.cpp, and check tokenizer.ggml.pre",
}
_SERVER_FIX = "serve a model that was exported with the reference's tokenizer files"
_BOS_FIXES = {
    "folder": "restore add_bos_token, the post_processor of tokenizer.json, or bos_token in the chat template",
    "gguf": "let only one of tokenizer.ggml.add_bos_token and the chat template add BOS, as the reference does",
}
_SERVER_BOS_FIX = (
    "let only one of the served model's add_bos_token and its chat template add BOS, as the reference does"
)


def counts_agree(reference: LocalFrontEnd, candidate: FrontEnd) -> bool:
    text = TOKENIZER_PROBES[1]
    return reference.plain(text).length == candidate.plain(text).length


def check_tokenizer(
    reference: LocalFrontEnd, candidate: FrontEnd, chats: Sequence[Chat], own: Sequence[Prompt]
) -> Check:
    """Of the `chats`, only those with equal text are compared, so that a changed template is not found again here."""
    texts = [*TOKENIZER_PROBES, *(prompt.text for prompt in own if prompt.text)]
    fix = _FIXES.get(candidate.kind, _SERVER_FIX)
    if candidate.tokenizes_freely:
        of_chats = [chat.reference.text for chat in chats if chat.reference.text]
        if found := _first_difference(reference, candidate, [*texts, *of_chats, *_vocabulary_texts(reference)]):
            return found
        texts = texts[:1]  # Only the tokens around a prompt are left to compare.

    pairs = [(reference.plain(text), candidate.plain(text)) for text in texts]
    pairs += [(chat.reference, chat.candidate) for chat in chats if chat.is_same]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours.ids is not None and theirs.length is not None]
    if different := [pair for pair in pairs if _differ(*pair)]:
        ours, theirs = min(different, key=lambda pair: len(pair[0].text or ""))
        if detail := _about_bos(reference, ours, theirs):
            fix = _BOS_FIXES.get(candidate.kind, _SERVER_BOS_FIX)
        every_prompt = bool(detail) or len(different) == len(pairs)
        detail = detail or _about_ids(reference, candidate, ours, theirs)
        return Check(
            "differs", detail, _example(reference, candidate, ours, theirs), fix, {"every_prompt": every_prompt}
        )

    if isinstance(candidate, LocalFrontEnd) and (found := _other_entry(reference, candidate)):
        return found
    if candidate.tokenizes_freely:
        added = added_tokens(candidate.spellings, reference.spellings) if isinstance(candidate, LocalFrontEnd) else []
        more = f"; the candidate adds {len(added):,} tokens, such as {candidate.spell(added[0])!r}" if added else ""
        return Check("same", f"test texts and the words of the whole vocabulary give the same ids{more}")
    if pairs and all(theirs.ids is not None for _, theirs in pairs):
        return Check("same", f"{len(pairs)} texts give the same ids")
    counts = f", but {len(pairs)} texts have the reference's number of tokens" if pairs else ""
    return Check("skipped", f"the server does not show token ids{counts}")


def _differ(ours: Input, theirs: Input) -> bool:
    return ours.length != theirs.length if theirs.ids is None else ours.ids != theirs.ids


def _vocabulary_texts(reference: LocalFrontEnd) -> Iterator[str]:
    """Every printable token on a line of its own. A lost merge shows in the word that it made, however rare that is."""
    tokenizer = reference.tokenizer
    for start in range(0, len(reference.spellings), _WORDS_AT_ONCE):
        tokens = range(start, min(start + _WORDS_AT_ONCE, len(reference.spellings)))
        words = (tokenizer.decode([token]) for token in tokens)
        text = "\n".join(word for word in words if word.strip() and word.isprintable() and "\ufffd" not in word)
        yield unicodedata.normalize("NFC", text)


def _first_difference(reference: LocalFrontEnd, candidate: FrontEnd, texts: Sequence[str]) -> Check | None:
    def both(text: str) -> tuple[Input, Input]:
        return reference.plain(text, adds_special=False), candidate.plain(text, adds_special=False)

    def differs(text: str) -> bool:
        ours, theirs = both(text)
        return ours.ids is not None and _differ(ours, theirs)

    if (text := next(filter(differs, filter(None, texts)), None)) is None:
        return None
    ours, theirs = both(_smallest(text, differs))
    example = _example(reference, candidate, ours, theirs)
    fix = _FIXES.get(candidate.kind, _SERVER_FIX)
    return Check("differs", _about_ids(reference, candidate, ours, theirs), example, fix, {"every_prompt": False})


def _smallest(text: str, differs: Callable[[str], bool]) -> str:
    """Cut ever shorter pieces from both ends of the text, for as long as the rest still shows the difference."""
    size = len(text) // 2
    while size:
        shorter = next(filter(differs, (text[:-size], text[size:])), None) if size < len(text) else None
        if shorter is None:
            size //= 2
        else:
            text = shorter
    return text


def _about_bos(reference: LocalFrontEnd, ours: Input, theirs: Input) -> str | None:
    """The difference in words, if it is only in the number of BOS tokens at the start."""
    if ours.ids is None or theirs.ids is None or reference.bos is None:
        return None
    counts = [
        next((at for at, one in enumerate(ids) if one != reference.bos), len(ids)) for ids in (ours.ids, theirs.ids)
    ]
    if ours.ids[counts[0] :] != theirs.ids[counts[1] :]:
        return None
    what = "doubles" if counts == [1, 2] else "adds" if counts[1] > counts[0] else "lacks"
    bos = reference.spell(reference.bos)
    return f"the candidate {what} the BOS token {bos!r}: a prompt starts with {counts[1]} in place of {counts[0]}"


def _about_ids(reference: LocalFrontEnd, candidate: FrontEnd, ours: Input, theirs: Input) -> str:
    text = f"{ours.text!r:.60}"
    if theirs.refusal:
        return f"the candidate cannot tokenize {text} ({theirs.refusal})"
    if ours.ids is None or theirs.ids is None:
        return f"{text} is {theirs.length} tokens in place of {ours.length}"
    start, end = differing_span(ours.ids, theirs.ids)
    lost, added = (ids[start : len(ids) - end][:8] for ids in (ours.ids, theirs.ids))
    expected, found = list(map(reference.spell, lost)), list(map(candidate.spell, added))
    if expected == found:
        return f"{text} gets the ids {added} in place of {lost}"
    return f"{text} is split with {found} in place of {expected}"


def _example(reference: LocalFrontEnd, candidate: FrontEnd, ours: Input, theirs: Input) -> dict[str, Any]:
    return {
        "input": ours.text,
        "reference": ours.ids and list(map(reference.spell, ours.ids)),
        "candidate": theirs.ids and list(map(candidate.spell, theirs.ids)),
        "reference_ids": ours.ids,
        "candidate_ids": theirs.ids,
    }


def _other_entry(reference: LocalFrontEnd, candidate: LocalFrontEnd) -> Check | None:
    """A token of the reference that the candidate lacks or has renamed, such as a special one that no text reached."""
    for token, spelling in enumerate(reference.spellings):
        if spelling is None or candidate.spell(token) == spelling:
            continue
        ours, theirs = (side.plain(spelling, adds_special=False) for side in (reference, candidate))
        if ours.ids == [token] != theirs.ids:
            detail = f"token {token} is {candidate.spell(token)!r} in place of {spelling!r}"
            example = _example(reference, candidate, ours, theirs)
            return Check("differs", detail, example, _FIXES[candidate.kind], {"every_prompt": False})
    return None
