"""transformers' generation_config.json, or the keywords of `generate`."""

from collections.abc import Iterator

from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import check_order, stages_before, take_banned_ids
from decodecli.profiles.profile import Profile
from decodecli.stages.logit_bias import as_id_or_text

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
# These keys change how `generate` runs, or what it returns besides the tokens.
_NO_EFFECT = [
    *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "low_memory", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size", "remove_invalid_values"),
]
# transformers can do these things, but not through a generation config.
_SET_ELSEWHERE = {
    "negative_prompt": "pass it to generate as negative_prompt_ids",
    "system": "pass it to apply_chat_template as a message",
    "tools": "pass them to apply_chat_template",
    "chat_template_kwargs": "pass them to apply_chat_template",
    "src_lang": "pass it to the tokenizer",
    "tgt_lang": "set forced_bos_token_id to the id of the language's token",
    "skip_special_tokens": "pass it to tokenizer.decode",
}
_BAN = -1e30  # This is the strongest bias that a profile accepts.
_REMOVED = "after version {}, {} needs custom_generate, which runs code from the Hub"


def differences(profile: Profile) -> Iterator[str]:
    settings = profile.changed
    if "token_healing" in settings:
        yield "transformers heals one token greedily, as part of the prompt, but in decode the strategy chooses it"
    if "dola_layers" in settings:
        yield _REMOVED.format("4.55", "DoLa")


def to_profile(conversion: Conversion) -> None:
    _read_strategy(conversion)
    conversion.copy(**_PENALTIES, num_return_sequences=1)
    conversion.copy(suppress_tokens=None, forced_eos_token_id=None, stop_strings=None)
    conversion.copy(guidance_scale=1.0, token_healing=False)
    # transformers ignores these two methods unless it decodes greedily or samples.
    methods = conversion.take_each({"dola_layers": None, "prompt_lookup_num_tokens": 0})
    if conversion.result["strategy"] in ("greedy", "sample"):
        conversion.result |= methods
    _read_bad_words(conversion)
    _read_biases(conversion)
    _read_lengths(conversion)
    _check_minimum(conversion)
    if ids := [f"{key} {conversion.pending[key]}" for key in _TOKEN_IDS if key in conversion.pending]:
        fix = "if the model's own differ, use stop_token_ids or prefix"
        conversion.note(f"token ids come from the model, so {', '.join(ids)} are not written; {fix}")
    conversion.drop([*_TOKEN_IDS, *_NO_EFFECT])


def _read_strategy(conversion: Conversion) -> None:
    result = conversion.result
    beams = conversion.take("num_beams", 1)
    groups = conversion.take("num_beam_groups", 1)
    samples = conversion.take("do_sample", False)
    alpha = conversion.take("penalty_alpha", 0.0)
    if beams > 1:
        result.update(strategy="beam", num_beams=beams, do_sample=samples, num_beam_groups=groups)
        conversion.copy(length_penalty=1.0, early_stopping=None)
        if groups > 1:
            conversion.copy(diversity_penalty=0.0)
    elif samples:
        result["strategy"] = "sample"
    elif alpha and (top_k := conversion.take("top_k", 50)) > 1:
        result.update(strategy="contrastive", top_k=top_k, penalty_alpha=alpha)
    else:
        result["strategy"] = "greedy"

    if samples:
        conversion.copy(**_FILTERS)
        result["order"] = list(_FILTERS)
        if "top_k" in conversion.nulls:
            conversion.note("top_k is null, which a config file reads as 50; as a keyword it is off, so set top_k: 0")
    if beams == 1:  # Only a beam's score depends on the normalisation.
        conversion.drop(["renormalize_logits"])
    # transformers also ignores any of these keys that are still pending.
    conversion.drop([*_FILTERS, "length_penalty", "early_stopping", "diversity_penalty"])


def _read_bad_words(conversion: Conversion) -> None:
    words = conversion.take("bad_words_ids", [])
    eos = conversion.pending.get("eos_token_id")
    rule = "transformers ignores a bad word that is an EOS alone"
    if eos is None:
        if any(isinstance(word, list) and len(word) == 1 for word in words):
            conversion.note(f"{rule}; if bad_words holds one, remove it")
    elif ignored := [[token] for token in (eos if isinstance(eos, list) else [eos]) if [token] in words]:
        conversion.note(f"{rule}, so {ignored} is not written")
        words = [word for word in words if word not in ignored]
    conversion.result["bad_words"] = words


def _read_biases(conversion: Conversion) -> None:
    biases = {}
    for pair in conversion.take("sequence_bias", []):
        match pair:
            case [[int(token)], int(bias) | float(bias)]:
                biases[str(token)] = max(bias, _BAN)
            case [[*_], int() | float()]:
                conversion.lose("sequence_bias", "decode has no bias on a sequence of tokens")
            case _:
                raise conversion.invalid("sequence_bias", "should hold pairs such as [[13], -2.0]")
    conversion.result["logit_bias"] = biases


def _read_lengths(conversion: Conversion) -> None:
    """In transformers, a limit on new tokens overrides one that counts the prompt. The default is 20 new tokens."""
    result = conversion.result
    max_length = conversion.take("max_length", None, int)
    if max_length and "max_new_tokens" not in conversion.pending:
        result.update(max_length=max_length, max_new_tokens=max_length - 1)
    else:
        result["max_new_tokens"] = conversion.take("max_new_tokens", 20, int)

    min_length = conversion.take("min_length", 0)
    if "min_new_tokens" in conversion.pending:
        result["min_new_tokens"] = conversion.take("min_new_tokens", 0, int)
    else:
        result["min_length"] = min_length


def _check_minimum(conversion: Conversion) -> None:
    if conversion.result.get("min_new_tokens") and conversion.result["stop_strings"]:
        conversion.lose("min_new_tokens", "only decode suspends stop_strings before it; min_length never does")


def from_profile(conversion: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or the model's own generation config would fill them in."""
    _write_strategy(conversion)
    if conversion.result["do_sample"]:
        _write_filters(conversion, profile)
    conversion.copy(**_PENALTIES, num_return_sequences=1, forced_eos_token_id=None, stop_strings=None)
    if conversion.result["stop_strings"]:
        conversion.note("transformers keeps a stop string in the output, and needs generate(tokenizer=...) to find it")
    _write_methods(conversion, profile)
    _write_lengths(conversion)
    _check_minimum(conversion)
    _write_tokens(conversion)
    check_order(conversion, profile, _ORDER)
    conversion.lose_if_set(**_SET_ELSEWHERE)


def _write_strategy(conversion: Conversion) -> None:
    result = conversion.result
    strategy = conversion.take("strategy")
    result["do_sample"] = strategy not in ("greedy", "beam", "contrastive")
    result["num_beams"] = 1
    if strategy == "beam":
        _write_beam(conversion)
    elif strategy == "contrastive":
        conversion.copy(top_k=4, penalty_alpha=0.6)
        conversion.note(_REMOVED.format("4.55", "contrastive search"))
    elif strategy not in ("greedy", "sample", "top_k", "top_p"):
        conversion.lose("strategy", f"transformers has no {strategy}")


def _write_methods(conversion: Conversion, profile: Profile) -> None:
    conversion.copy_if_set("token_healing")
    if "amateur_model" not in conversion.pending:  # transformers would take the scale for classifier-free guidance.
        conversion.copy_if_set("guidance_scale")
    if profile.strategy.follows_one_path:
        conversion.copy_if_set("dola_layers")
    if "dola_layers" not in conversion.result:  # In transformers, prompt lookup would replace DoLa.
        conversion.copy_if_set("prompt_lookup_num_tokens")


def _write_beam(conversion: Conversion) -> None:
    conversion.copy(do_sample=False, num_beams=4, length_penalty=1.0)
    conversion.result["early_stopping"] = conversion.take("early_stopping", False, bool, str)
    if "num_beam_groups" in conversion.pending:
        conversion.copy(num_beam_groups=1, diversity_penalty=0.0)
        conversion.note(_REMOVED.format("4.56", "diverse beam search"))
    if conversion.result["do_sample"]:
        conversion.note("in beam sampling, transformers' filters always leave at least two tokens")


def _write_filters(conversion: Conversion, profile: Profile) -> None:
    result = conversion.result
    if conversion.pending.get("temperature") == 0 and profile.strategy.key != "beam":
        result["do_sample"] = False
        # Of these filters, only typical_p can remove the top token, and only if it runs before the temperature.
        deciding = {"typical_p"} & set(stages_before("temperature", profile))
        conversion.drop(_FILTERS.keys() - deciding)
        return
    conversion.copy(**_FILTERS | {"top_k": 0, "min_p": 0.0})
    if result["temperature"] == 0:
        result["temperature"] = 1.0
        conversion.lose("temperature", "transformers refuses 0")


def _write_lengths(conversion: Conversion) -> None:
    result = conversion.result
    conversion.copy(max_new_tokens=64)
    if max_length := conversion.take("max_length"):
        if max_length <= result["max_new_tokens"] + 1:  # Then max_length ends every output first.
            result.update(max_length=max_length, max_new_tokens=None)
        else:
            conversion.lose("max_length", "in transformers, max_new_tokens overrides it")
    if "min_new_tokens" in conversion.pending:
        conversion.copy(min_new_tokens=0)
    else:
        conversion.copy(min_length=0)


def _write_tokens(conversion: Conversion) -> None:
    result = conversion.result
    given = {as_id_or_text(name): float(bias) for name, bias in conversion.take("logit_bias", {}).items()}
    biases = {token: bias for token, bias in given.items() if isinstance(token, int)}
    if len(biases) < len(given):
        conversion.lose("logit_bias", "transformers takes ids, not text")

    # transformers ignores a bad word that is an EOS alone, so every single id is suppressed instead.
    banned = take_banned_ids(conversion)
    # Suppression runs after the last token is forced, and would leave no token. A bias runs before, so it is safe.
    if (forced := result["forced_eos_token_id"]) in banned:
        banned.remove(forced)
        biases[forced] = _BAN
    result["suppress_tokens"] = banned or None
    result["sequence_bias"] = [[[token], bias] for token, bias in biases.items()] or None

    words = conversion.take("bad_words", [])
    sequences = [word for word in words if isinstance(word, list)]
    result["bad_words_ids"] = sequences or None
    if len(sequences) < len(words):
        conversion.lose("bad_words", "transformers takes ids, not text")
