"""Choosing the transformers class that writes text for a config, or giving the reason why there is none."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from decodecli.errors import ModelError

_CAUSAL = "AutoModelForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_SEQ2SEQ = "AutoModelForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_WRAPPERS = (
    ("AutoModelForImageTextToText", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ("AutoModelForMultimodalLM", auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
)

# transformers lists these families among those that write text, but none of them continues a prompt of text alone.
_OBSTACLES = {
    **dict.fromkeys(
        ("blip", "idefics", "paligemma", "pix2struct", "pp_formulanet", "udop", "vision-encoder-decoder"),
        "writes text only from an image",
    ),
    **dict.fromkeys(("kyutai_speech_to_text", "voxtral_realtime"), "writes text only from sound"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "writes sound, not text"),
    **dict.fromkeys(("pi0", "pi05"), "writes a robot's actions, not text"),
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "only drafts tokens from another model's hidden states"
    ),
    "shieldgemma2": "classifies images, and writes no text",
    "diffusion_gemma": "writes blocks of text by diffusion, not one token after another",
}
_CHOOSE_ANOTHER = "choose a causal or encoder-decoder model, such as openai-community/gpt2"


def model_class(name: str, config: Any, *, wrapper: bool = False) -> Any:
    """The class to load with. Some multimodal families have a class for text alone, which `wrapper` passes over."""
    _check_family(name, config)
    if config.is_encoder_decoder:
        choices = [_SEQ2SEQ, *_WRAPPERS]
    elif wrapper or config.model_type == "emu3":  # Emu3's class for text cannot read the whole model's weights.
        choices = [*_WRAPPERS, _CAUSAL]
    else:
        choices = [_CAUSAL, *_WRAPPERS]
    if "text_config" in config.sub_configs:  # Some causal models that hear sound are listed only as seq2seq models.
        choices.append(_SEQ2SEQ)
    own_code = getattr(config, "auto_map", None) or {}
    for auto_name, families in choices:
        if config.model_type in families:
            # An auto class takes the text config out of a wrapper's, or finds the model's own code.
            needs_auto = own_code or (auto_name, families) not in _WRAPPERS
            return getattr(transformers, auto_name if needs_auto else families[config.model_type])
        if auto_name in own_code and config.model_type not in auto.MODEL_MAPPING_NAMES:
            return getattr(transformers, auto_name)
    cause = f"transformers {transformers.__version__} has no class that writes text for {name} ({config.model_type})"
    raise ModelError(cause, _CHOOSE_ANOTHER)


def check_generates_text(name: str, config: Any) -> None:
    """Check the config of a model that is already built."""
    if config.base_config_key != "text_config":  # transformers does not list every wrapper's language model.
        model_class(name, config)


def _check_family(name: str, config: Any) -> None:
    family = config.model_type
    if obstacle := _OBSTACLES.get(family):
        raise ModelError(f"{name} {obstacle} ({family})", _CHOOSE_ANOTHER)
    if _is_encoder(config):
        raise ModelError(f"{name} is an encoder-only model ({family}), which cannot generate", _CHOOSE_ANOTHER)
    is_speech = config.is_encoder_decoder and family in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    if is_speech and family not in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(f"{name} is a model of speech ({family}), not of text alone", _CHOOSE_ANOTHER)


def _is_encoder(config: Any) -> bool:
    """Models such as BERT have a causal class too, but its attention is bidirectional by default."""
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder
