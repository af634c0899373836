"""transformers' generation_config.json, or the keywords of `generate`."""

from collections.abc import Iterator

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.errors import DecodeError
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import check_order, stages_before
from decodecli.profiles.dialects.shared import take_banned_ids
from decodecli.profiles.profile import Profile

_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_FILTERS = {
    "temperature": 1.0,
    "top_h": None,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
_ORDER = ["logit_bias", *_PENALTIES, "bad_words", "min_length", "min_new_tokens", "suppress_tokens", *_FILTERS]
_TOKEN_IDS = [f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start", "forced_bos")]
# These change how it runs, or what it returns beside the tokens.
_INERT = [
    *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "low_memory", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size", "remove_invalid_values"),
]
_BAN = -1e30  # the strongest bias that a profile holds


def differences(profile: Profile) -> Iterator[str]:
    settings = profile.changed
    if "token_healing" in settings:
        yield "its healing completes one token greedily, as part of the prompt; here the strategy chooses it"
    if "dola_layers" in settings:
        yield "after version 4.55, DoLa needs custom_generate, which runs code from the Hub"


def to_profile(ledger: Conversion) -> None:
    _read_strategy(ledger)
    ledger.carry(**_PENALTIES, num_return_sequences=1)
    ledger.carry(suppress_tokens=None, forced_eos_token_id=None, stop_strings=None)
    ledger.carry(guidance_scale=1.0, token_healing=False)
    _read_methods(ledger)
    _read_bad_words(ledger)
    _read_biases(ledger)
    _read_lengths(ledger)
    _check_minimum(ledger)
    if ids := [f"{key} {ledger.unread[key]}" for key in _TOKEN_IDS if key in ledger.unread]:
        cure = "where the model's own differ, use stop_token_ids or prefix"
        ledger.note(f"token ids come from the model, so {', '.join(ids)} are not written; {cure}")
    ledger.drop([*_TOKEN_IDS, *_INERT])
    ledger.drop_neutral(renormalize_logits=False, begin_suppress_tokens=[])
    ledger.drop_neutral(encoder_repetition_penalty=1, encoder_no_repeat_ngram_size=0)


def _read_strategy(ledger: Conversion) -> None:
    result = ledger.result
    beams = ledger.take("num_beams", 1)
    groups = ledger.take("num_beam_groups", 1)
    samples = ledger.take("do_sample", False)
    alpha = ledger.take("penalty_alpha", 0.0)
    if beams > 1:
        result.update(strategy="beam", num_beams=beams, do_sample=samples, num_beam_groups=groups)
        ledger.carry(length_penalty=1.0, early_stopping=None)
        if groups > 1:
            ledger.carry(diversity_penalty=0.0)
    elif samples:
        result["strategy"] = "sample"
    elif alpha and (top_k := ledger.take("top_k", 50)) > 1:
        result.update(strategy="contrastive", top_k=top_k, penalty_alpha=alpha)
    else:
        result["strategy"] = "greedy"

    if samples:
        ledger.carry(**_FILTERS)
        result["order"] = list(_FILTERS)
        if "top_k" in ledger.nulls:
            ledger.note("top_k is null, which a config file reads as 50; as a keyword it is off, so set top_k: 0")
    if beams == 1:  # Only a beam's score depends on the normalisation.
        ledger.drop(["renormalize_logits"])
    # It ignores what is left of these too.
    ledger.drop([*_FILTERS, "length_penalty", "early_stopping", "diversity_penalty"])


def _read_methods(ledger: Conversion) -> None:
    """It runs these only on one path, and otherwise ignores them."""
    keys = ledger.take_each({"dola_layers": None, "prompt_lookup_num_tokens": 0})
    if ledger.result["strategy"] in ("greedy", "sample"):
        ledger.result |= keys


def _read_bad_words(ledger: Conversion) -> None:
    """It ignores a bad word that is an EOS alone."""
    words = ledger.take("bad_words_ids", [])
    eos = ledger.unread.get("eos_token_id")
    if eos is None:
        if any(isinstance(word, list) and len(word) == 1 for word in words):
            ledger.note("it ignores a bad word that is the model's EOS alone; if bad_words holds one, remove it")
        ledger.result["bad_words"] = words
        return
    eos_ids = eos if isinstance(eos, list) else [eos]
    ignored = [[token] for token in eos_ids if [token] in words]
    if ignored:
        ledger.note(f"it ignores a bad word that is an EOS alone, so {ignored} is not written")
    ledger.result["bad_words"] = [word for word in words if word not in ignored]


def _read_biases(ledger: Conversion) -> None:
    biases = {}
    for pair in ledger.take("sequence_bias", []):
        match pair:
            case [[int(token)], int(bias) | float(bias)]:
                biases[str(token)] = max(bias, _BAN)
            case [[*_], int() | float()]:
                ledger.lose("sequence_bias", "a bias on several tokens in a row")
            case _:
                raise DecodeError(f"{ledger.origin}: sequence_bias should hold pairs such as [[13], -2.0]")
    ledger.result["logit_bias"] = biases


def _read_lengths(ledger: Conversion) -> None:
    """A limit on new tokens replaces the one that counts the prompt. With neither, it writes 20 new tokens."""
    result = ledger.result
    max_length = ledger.take("max_length", None, int)
    if max_length and "max_new_tokens" not in ledger.unread:
        result.update(max_length=max_length, max_new_tokens=max_length - 1)
    else:
        result["max_new_tokens"] = ledger.take("max_new_tokens", 20, int)

    min_length = ledger.take("min_length", 0)
    if "min_new_tokens" in ledger.unread:
        result["min_new_tokens"] = ledger.take("min_new_tokens", 0, int)
    else:
        result["min_length"] = min_length


def _check_minimum(ledger: Conversion) -> None:
    if ledger.result.get("min_new_tokens") and ledger.result["stop_strings"]:
        ledger.lose("min_new_tokens", "here it suspends stop_strings too, and there it does not; min_length never does")


def from_profile(ledger: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or the model's own generation config would fill them in."""
    _write_strategy(ledger)
    if ledger.result["do_sample"]:
        _write_filters(ledger, profile)
    ledger.carry(**_PENALTIES, num_return_sequences=1, forced_eos_token_id=None, stop_strings=None)
    if ledger.result["stop_strings"]:
        ledger.note("it keeps a stop string in the output, and needs generate(tokenizer=...) to find it")
    _write_methods(ledger, profile)
    _write_lengths(ledger)
    _check_minimum(ledger)
    _write_tokens(ledger)
    check_order(ledger, profile, _ORDER)


def _write_strategy(ledger: Conversion) -> None:
    result = ledger.result
    strategy = ledger.take("strategy")
    result["do_sample"] = strategy not in ("greedy", "beam", "contrastive")
    result["num_beams"] = 1
    if strategy == "beam":
        _write_beam(ledger)
    elif strategy == "contrastive":
        ledger.carry(top_k=4, penalty_alpha=0.6)
        _note_removal(ledger, "contrastive search", last_release="4.55")
    elif strategy not in ("greedy", "sample", "top_k", "top_p"):
        ledger.lose("strategy", f"it has no {strategy}")


def _write_methods(ledger: Conversion, profile: Profile) -> None:
    ledger.carry_if_set("token_healing")
    if "amateur_model" not in ledger.unread:  # Without it, the scale would mean another method there.
        ledger.carry_if_set("guidance_scale")
    if profile.strategy.follows_one_path:
        ledger.carry_if_set("dola_layers")
    if "dola_layers" not in ledger.result:  # There drafts would take DoLa's place.
        ledger.carry_if_set("prompt_lookup_num_tokens")


def _write_beam(ledger: Conversion) -> None:
    ledger.carry(do_sample=False, num_beams=4, length_penalty=1.0)
    ledger.result["early_stopping"] = ledger.take("early_stopping", False, bool, str)
    if "num_beam_groups" in ledger.unread:
        ledger.carry(num_beam_groups=1, diversity_penalty=0.0)
        _note_removal(ledger, "diverse beam search", last_release="4.56")
    if ledger.result["do_sample"]:
        ledger.note("in beam sampling, its filters always leave at least two tokens")


def _note_removal(ledger: Conversion, search: str, *, last_release: str) -> None:
    ledger.note(f"after version {last_release}, {search} needs custom_generate, which runs code from the Hub")


def _write_filters(ledger: Conversion, profile: Profile) -> None:
    result = ledger.result
    if ledger.unread.get("temperature") == 0 and profile.strategy.key != "beam":
        result["do_sample"] = False
        # Of its filters only typical_p can remove the likeliest token, and only if it comes first.
        deciding = {"typical_p"} & set(stages_before("temperature", profile))
        ledger.drop(_FILTERS.keys() - deciding)
        return
    ledger.carry(**_FILTERS | {"top_k": 0, "min_p": 0.0})
    if result["temperature"] == 0:
        result["temperature"] = 1.0
        ledger.lose("temperature", "it refuses 0")


def _write_lengths(ledger: Conversion) -> None:
    result = ledger.result
    ledger.carry(max_new_tokens=64)
    if max_length := ledger.take("max_length"):
        if max_length <= result["max_new_tokens"] + 1:  # Then max_length ends every output first.
            result.update(max_length=max_length, max_new_tokens=None)
        else:
            ledger.lose("max_length", "there max_new_tokens replaces it")
    if "min_new_tokens" in ledger.unread:
        ledger.carry(min_new_tokens=0)
    else:
        ledger.carry(min_length=0)


def _write_tokens(ledger: Conversion) -> None:
    result = ledger.result
    given = {as_id_or_text(name): float(bias) for name, bias in ledger.take("logit_bias", {}).items()}
    biases = {token: bias for token, bias in given.items() if isinstance(token, int)}
    if len(biases) < len(given):
        ledger.lose("logit_bias", "it takes ids, not text")

    # It ignores a bad word that is an EOS alone, so every single id is suppressed instead.
    banned = take_banned_ids(ledger)
    # It suppresses after it forces the last token, which would leave nothing. A bias comes before.
    if (forced := result["forced_eos_token_id"]) in banned:
        banned.remove(forced)
        biases[forced] = _BAN
    result["suppress_tokens"] = banned or None
    result["sequence_bias"] = [[[token], bias] for token, bias in biases.items()] or None

    words = ledger.take("bad_words", [])
    sequences = [word for word in words if isinstance(word, list)]
    result["bad_words_ids"] = sequences or None
    if len(sequences) < len(words):
        ledger.lose("bad_words", "it takes ids, not text")
