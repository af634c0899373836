"""Fields that clients and other engines write into their settings, and that ask nothing of the output."""

from typing import Any

from decodecli.profiles import catalog
from decodecli.profiles.dialects.conversion import Conversion, is_same

# These fields concern storage, caching, speed or hardware, so no value of theirs changes the tokens.
_NO_EFFECT = {
    *("store", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention"),  # OpenAI
    *("priority", "request_id", "session_id", "stream_interval", "guided_decoding_backend"),  # vLLM
    *("cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling"),  # llama.cpp
    *("keep_alive", "num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa"),  # Ollama
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "draft_num_predict"),
    "static_cache",  # textgen
}

# These fields are features that decode lacks, or has under another name. The listed values leave the feature off.
OFF_VALUES: dict[str, list[Any]] = {
    # OpenAI
    **{name: [] for name in ("audio", "moderation", "web_search_options")},
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "verbosity": ["medium"],
    "best_of": [1],
    "echo": [False],
    # vLLM
    **{name: [] for name in ("allowed_token_ids", "prompt_logprobs", "chat_template", "cache_salt")},
    **{name: [] for name in ("continue_final_message", "add_generation_prompt", "add_special_tokens")},
    **{name: [False] for name in ("use_beam_search", "early_stopping", "include_stop_str_in_output", "ignore_eos")},
    **{name: [False] for name in ("return_tokens_as_token_ids", "return_token_ids", "return_prompt_text")},
    **{name: [True] for name in ("spaces_between_special_tokens", "include_reasoning", "detokenize")},
    **{name: [{}] for name in ("extra_args", "vllm_xargs", "mm_processor_kwargs")},
    **{name: [[]] for name in ("logits_processors", "documents")},
    "truncate_prompt_tokens": [],
    "length_penalty": [1],
    "min_tokens": [0],
    # transformers
    "num_beams": [1],
    "num_beam_groups": [1],
    "diversity_penalty": [0],
    "penalty_alpha": [0],
    "encoder_repetition_penalty": [1],
    "encoder_no_repeat_ngram_size": [0],
    "renormalize_logits": [False],
    **{name: [[]] for name in ("begin_suppress_tokens", "force_words_ids", "forced_decoder_ids")},
    # llama.cpp and Ollama
    **{name: [0] for name in ("mirostat", "dynatemp_range", "n_indent", "n_probs")},
    **{name: [[]] for name in ("lora", "grammar_triggers", "preserved_tokens", "images")},
    "min_keep": [0, 1],
    "t_max_predict_ms": [0, -1],
    "tfs_z": [1],
    "repeat_penalty": [1],
    "grammar_lazy": [False],
    # textgen
    **{name: [False] for name in ("ban_eos_token", "auto_max_new_tokens", "dynamic_temperature")},
    **{name: [""] for name in ("custom_token_bans", "custom_stopping_strings", "grammar_string")},
    "add_bos_token": [True],
    "max_tokens_second": [0],
    "mirostat_mode": [0],
}

# These fields say how a reply is delivered or logged, which is no concern of a profile.
DELIVERY = [
    *("model", "stream", "stream_options", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "n_probs"),
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "cache_salt"),
    *("detokenize", "output_kind", "return_token_ids", "return_tokens_as_token_ids"),
    *("return_tokens", "return_progress", "timings_per_token", "post_sampling_probs", "response_fields"),
]


def is_off(key: str, value: Any) -> bool:
    """Whether the value leaves a feature off. The feature is another engine's, or one of our stages."""
    defaults = [stage.model_fields[key].default for stage in catalog.all_stages() if key in stage.model_fields]
    return any(is_same(value, off) for off in (*OFF_VALUES.get(key, ()), *defaults))


def drop(conversion: Conversion) -> None:
    """Drop the pending fields that ask for nothing, with a note on those that ask for something harmless."""
    for field, value in list(conversion.pending.items()):
        if field in _NO_EFFECT and value is not False:
            conversion.note(f"{field} has no effect in decode")
        if field in _NO_EFFECT or is_off(field, value):
            conversion.drop([field])
