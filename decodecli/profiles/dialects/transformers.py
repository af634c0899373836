"""transformers' generation_config.json, or the keywords of `generate`."""

from collections.abc import Sequence
from typing import Any

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.errors import DecodeError
from decodecli.profiles.dialects.ledger import Ledger, check_order

_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_FILTERS = {"temperature": 1.0, "top_h": None, "top_k": 50, "top_p": 1.0, "min_p": None, "typical_p": 1.0}
_FILTERS |= {"epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_ORDER = ["logit_bias", *_PENALTIES, "bad_words", "min_length", "min_new_tokens", "suppress_tokens", *_FILTERS]
_TOKEN_IDS = [f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start", "forced_bos")]
# These change how it runs, or what it returns beside the tokens.
_INERT = [
    *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "low_memory", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "remove_invalid_values"),
]


def to_profile(ledger: Ledger) -> None:
    result, beams, samples = ledger.result, ledger.take("num_beams", 1), ledger.take("do_sample", False)
    alpha, groups = ledger.take("penalty_alpha", 0.0), ledger.take("num_beam_groups", 1)
    if beams > 1:
        result.update(strategy="beam", num_beams=beams, do_sample=samples, num_beam_groups=groups)
        ledger.carry(length_penalty=1.0, early_stopping=None, **({"diversity_penalty": 0.0} if groups > 1 else {}))
    elif alpha and not samples and (top_k := ledger.take("top_k", 50)) > 1:
        result.update(strategy="contrastive", top_k=top_k, penalty_alpha=alpha)
    else:
        result["strategy"] = "sample" if samples else "greedy"
    if samples:
        ledger.carry(**_FILTERS)
        result["order"] = list(_FILTERS)
    if beams == 1:
        ledger.drop(["renormalize_logits"])
    ledger.drop([*_FILTERS, "length_penalty", "early_stopping", "diversity_penalty"])  # it ignores them too

    ledger.carry(
        **_PENALTIES, num_return_sequences=1, suppress_tokens=None, forced_eos_token_id=None, stop_strings=None
    )
    result.update(bad_words=ledger.take("bad_words_ids", []), logit_bias=_biases(ledger), **_lengths(ledger))
    if ids := [f"{key} {ledger.unread[key]}" for key in _TOKEN_IDS if key in ledger.unread]:
        cure = "where the model's own differ, use stop_token_ids or prefix"
        ledger.notes.append(f"token ids come from the model, so {', '.join(ids)} are not written; {cure}")
    if samples and "top_k" in ledger.nulls:
        ledger.notes.append("top_k is null, which a config file reads as 50; as a keyword it is off, so set top_k: 0")
    _check_minimum(ledger)
    ledger.drop([*_TOKEN_IDS, *_INERT])
    ledger.drop_neutral(renormalize_logits=False, token_healing=False, guidance_scale=1, begin_suppress_tokens=[])
    ledger.drop_neutral(encoder_repetition_penalty=1, encoder_no_repeat_ngram_size=0)


def _lengths(ledger: Ledger) -> dict[str, Any]:
    """A limit on new tokens replaces the one that counts the prompt. With neither, it writes 20 new tokens."""
    total, least = ledger.take("max_length", None, int), ledger.take("min_length", 0)
    new, least_new = ledger.take("max_new_tokens", None, int), ledger.take("min_new_tokens", None, int)
    most = {"max_length": total, "max_new_tokens": total - 1} if total and new is None else {}
    return (most or {"max_new_tokens": 20 if new is None else new}) | (
        {"min_length": least} if least_new is None else {"min_new_tokens": least_new}
    )


def _check_minimum(ledger: Ledger) -> None:
    if ledger.result.get("min_new_tokens") and ledger.result["stop_strings"]:
        ledger.lose("min_new_tokens", "here it suspends stop_strings too, and there it does not; min_length never does")


def _biases(ledger: Ledger) -> dict[str, float]:
    found = {}
    for entry in ledger.take("sequence_bias", []):
        match entry:
            case [[int(token)], int(bias) | float(bias)]:
                found[str(token)] = max(bias, -1e30)
            case [[*_], int() | float()]:
                ledger.lose("sequence_bias", "a bias on several tokens in a row")
            case _:
                raise DecodeError(f"{ledger.origin}: sequence_bias should hold pairs such as [[13], -2.0]")
    return found


def from_profile(ledger: Ledger, order: Sequence[str]) -> None:
    """Neutral values are written too, or the model's own generation config would fill them in."""
    result, strategy = ledger.result, ledger.take("strategy")
    result.update(do_sample=strategy not in ("greedy", "beam", "contrastive"), num_beams=1)
    if strategy == "beam":
        ledger.carry(do_sample=False, num_beams=4, length_penalty=1.0, early_stopping=None)
        result["early_stopping"] = result["early_stopping"] or False
        if "num_beam_groups" in ledger.unread:
            ledger.carry(num_beam_groups=1, diversity_penalty=0.0)
        if result["do_sample"]:
            ledger.notes.append("in beam sampling, its filters always leave at least two tokens")
    elif strategy == "contrastive":
        ledger.carry(top_k=4, penalty_alpha=0.6)
    elif strategy not in ("greedy", "sample", "top_k", "top_p"):
        ledger.lose("strategy", f"it has no {strategy}")
    if strategy == "contrastive" or "num_beam_groups" in result:
        ledger.notes.append("since version 5 this strategy needs custom_generate, which runs code from the Hub")
    if result["do_sample"] and ledger.unread.get("temperature") == 0 and strategy != "beam":
        result["do_sample"] = False
        # Of the filters, only typical_p can remove the likeliest token, and only if it comes first.
        ledger.drop(set(_FILTERS) - ({"typical_p"} & set(order[: order.index("temperature")])))
    elif result["do_sample"]:
        ledger.carry(**_FILTERS | {"top_k": 0, "min_p": 0.0})
        if result["temperature"] == 0:
            result["temperature"] = 1.0
            ledger.lose("temperature", "it refuses 0")

    ledger.carry(**_PENALTIES, max_new_tokens=64, num_return_sequences=1)
    ledger.carry(suppress_tokens=None, forced_eos_token_id=None, stop_strings=None)
    if "max_length" in ledger.unread and ledger.unread["max_length"] <= result["max_new_tokens"] + 1:
        result.update(max_length=ledger.take("max_length"), max_new_tokens=None)
    elif "max_length" in ledger.unread:
        ledger.lose("max_length", "there max_new_tokens replaces it")
    ledger.carry(**({"min_new_tokens": 0} if "min_new_tokens" in ledger.unread else {"min_length": 0}))
    if result["stop_strings"]:
        ledger.notes.append("it keeps a stop string in the output, and needs generate(tokenizer=...) to find it")
    _check_minimum(ledger)
    _write_tokens(ledger)
    check_order(ledger, order, _ORDER)


def _write_tokens(ledger: Ledger) -> None:
    biases = [(as_id_or_text(name), float(bias)) for name, bias in ledger.take("logit_bias", {}).items()]
    words = [[word] if isinstance(word, int) else word for word in ledger.take("bad_words", [])]
    ledger.result["sequence_bias"] = [[[token], bias] for token, bias in biases if isinstance(token, int)] or None
    ledger.result["bad_words_ids"] = [word for word in words if isinstance(word, list)] or None
    for key, names in (("logit_bias", [name for name, _ in biases]), ("bad_words", words)):
        if any(isinstance(name, str) for name in names):
            ledger.lose(key, "it takes ids, not text")
