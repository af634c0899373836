"""The check `stop_tokens`: whether the candidate ends an output at the tokens where the reference does."""

from collections.abc import Sequence

from decodecli.diffing.check import Check
from decodecli.diffing.front_ends import FrontEnd, LocalFrontEnd, ServerFrontEnd
from decodecli.diffing.texts import TOOL_CALL
from decodecli.errors import DecodeError
from decodecli.prompts.prompt import to_prompt
from decodecli.records.thinking import DEFAULT_TAGS

_CERTAIN = 100  # A logit bias that makes a token the likeliest. OpenAI's API allows no more.
_ANSWER_TOKENS = 48
_FIXES = {
    "folder": "add {id} to eos_token_id in generation_config.json",
    "gguf": "make {id} the file's EOS or EOT token, as with gguf-new-metadata --special-token-by-id eot {id}",
    "llama.cpp": "make {id} the EOS or EOT token of the served file",
    "vllm": "add {id} to eos_token_id in the served generation_config.json, or send it in stop_token_ids",
    "ollama": "add the token's text to the Modelfile as PARAMETER stop, or make {id} the file's EOS token",
    "openai": "add {id} to the served model's stop tokens",
}


def check_stop_tokens(reference: LocalFrontEnd, candidate: FrontEnd, *, has_same_ids: bool) -> Check:
    needed = _needed(reference)
    if isinstance(candidate, ServerFrontEnd):
        return _check_server(reference, candidate, needed, has_same_ids=has_same_ids)
    # Tokens are compared by their spelling, so that a changed vocabulary is not found again here.
    stops = list(map(candidate.spell, candidate.eos_ids))
    if candidate.kind == "folder":  # decode adds the end of a turn to both folders alike.
        needed = [token for token in needed if token not in reference.turn_ends]
    if missing := [token for token in needed if reference.spell(token) not in stops]:
        return _missing(reference, candidate, missing, stops)

    known = set(map(reference.spell, (*reference.eos_ids, *reference.turn_ends)))
    extra = [spelling for spelling in stops if spelling not in known]
    if harmful := [spelling for spelling in extra if _is_part_of_answers(reference, spelling)]:
        example = {"reference": sorted(known), "candidate": stops}
        detail = f"the candidate also stops at {harmful[0]!r}, so answers are cut short"
        return Check("differs", detail, example, f"remove {harmful[0]!r} from the candidate's stop tokens")
    detail = f"both stop at {_names(reference, needed)}" if needed else "the reference lists no stop token"
    if extra:
        detail += (
            f"; the candidate also stops at the control {'token' if len(extra) == 1 else 'tokens'} {', '.join(extra)}"
        )
    return Check("same", detail)


def _needed(reference: LocalFrontEnd) -> list[int]:
    """llama.cpp adds stop tokens by their spelling alone, and another candidate does not have to repeat those."""
    if reference.kind == "gguf":
        return [token for token in reference.eos_ids if token in (reference.tokenizer.eos, reference.end_of_turn)]
    return [*reference.eos_ids, *(reference.turn_ends if reference.has_template else ())]


def _is_part_of_answers(reference: LocalFrontEnd, spelling: str) -> bool:
    """A control token, such as the end of a document, is no loss unless it marks a thought or a tool call."""
    if spelling not in reference.spellings:
        return False
    is_control = reference.tokenizer.is_special(reference.spellings.index(spelling))
    return not is_control or spelling in DEFAULT_TAGS or bool(TOOL_CALL.match(spelling))


def _names(reference: LocalFrontEnd, tokens: Sequence[int]) -> str:
    return ", ".join(map(reference.spell, tokens))


def _missing(reference: LocalFrontEnd, candidate: FrontEnd, missing: list[int], stops: list[str]) -> Check:
    detail = f"the candidate does not stop at {_names(reference, missing)}, so answers run on"
    example = {"reference": list(map(reference.spell, _needed(reference))), "candidate": stops, "missing_ids": missing}
    return Check("differs", detail, example, _FIXES[candidate.kind].format(id=missing[0]))


def _check_server(reference: LocalFrontEnd, server: ServerFrontEnd, needed: list[int], *, has_same_ids: bool) -> Check:
    """A server does not list its stop tokens. So each is forced with a logit bias, to see whether the output ends."""
    if not needed:
        return Check("skipped", "the reference lists no stop token")
    if not has_same_ids:
        return Check("skipped", "the server's token ids may not be the reference's, so no stop token can be forced")
    missing = []
    for token in needed:
        try:
            output = server.ask(to_prompt("Count to ten.", 1), max_new_tokens=3, logit_bias={token: _CERTAIN})
        except DecodeError:
            output = None
        if output is None or output.error or output.runtime.get("left_out"):
            return _check_by_an_answer(reference, server, needed)
        if output.finish_reason == "eos" and not output.text and (output.length or 0) <= 1:
            continue
        was_forced = any(one.id == token for one in output.tokens) or not output.text.replace(
            reference.spell(token), ""
        )
        if not was_forced:
            return Check(
                "skipped", "the server does not list its stop tokens, and ignored the logit_bias that tries them"
            )
        missing.append(token)
    if missing:
        return _missing(reference, server, missing, [reference.spell(one) for one in needed if one not in missing])
    return Check("same", f"the server stops when it is made to write {_names(reference, needed)}")


def _check_by_an_answer(reference: LocalFrontEnd, server: ServerFrontEnd, needed: list[int]) -> Check:
    """Without a logit bias, a missing stop token shows only if the server writes it out as text."""
    output = server.ask(to_prompt("Say hello.", 1), max_new_tokens=_ANSWER_TOKENS)
    if missing := [token for token in needed if reference.spell(token) in output.text]:
        return _missing(reference, server, missing, [])
    ending = "ended by itself" if output.finish_reason in ("eos", "stop") else f"did not end in {_ANSWER_TOKENS} tokens"
    seen = "" if output.error else f"; a short answer {ending}"
    return Check("skipped", f"{server.api.title} neither lists its stop tokens nor takes a logit_bias{seen}")
