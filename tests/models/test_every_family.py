"""Every family that the installed transformers can write text with: it runs exactly, or is refused with its reason.

`make test` runs the common families, and `make families` runs them all, by setting ALL_FAMILIES=1.
"""

import os

import pytest
import torch
import transformers

from decodecli import DecodeError, Workbench
from decodecli.models.multimodal import text_side
from tests.support import shrunk, tiny

COMMON = {
    *("gemma3", "gemma3n", "gemma4", "gpt_oss", "granitemoehybrid", "lfm2", "llama4", "llava", "mistral3", "mixtral"),
    *("deepseek_v3", "nemotron_h", "olmo3", "qwen2_5_vl", "qwen3_5", "qwen3_moe", "qwen3_vl", "blip-2"),
    *("pix2struct", "whisper", "xlnet"),
}
# Each of these is refused for what its config says, with a message that holds these words.
REFUSED = {
    **dict.fromkeys(
        ("blip", "idefics", "paligemma", "pix2struct", "pp_formulanet", "udop", "vision-encoder-decoder"),
        "only from an image",
    ),
    **dict.fromkeys(("kyutai_speech_to_text", "voxtral_realtime"), "only from sound"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "writes sound"),
    **dict.fromkeys(("pi0", "pi05"), "a robot's actions"),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "another model's hidden states"),
    "shieldgemma2": "classifies images",
    "diffusion_gemma": "by diffusion",
    "whisper": "a model of speech",
}
# These are refused once they have loaded, since their logits for a token depend on the tokens after it.
BIDIRECTIONAL = {"cpmant", "xlnet"}
# In transformers, Zamba2's own cached generation differs from its uncached pass by nearly this much.
INEXACT_IN_TRANSFORMERS = {"zamba2": 1e-3}

# Two prompts share their start and cross a sliding window's length as they grow. The last is longer than the window.
_TOKENS = [5 + 7 * index % 59 for index in range(shrunk.WINDOW + 5)]
PROMPTS = [[7, 14], _TOKENS[1:10], [*_TOKENS[1:7], 4, 5, 6], _TOKENS]
NEW_TOKENS = 5
BEAMS = 3


def families(names):
    selected = shrunk.FAMILIES if os.environ.get("ALL_FAMILIES") else COMMON
    return pytest.mark.parametrize("family", [name for name in shrunk.FAMILIES if name in names and name in selected])


def next_logprobs(model, prompt, outputs):
    """The log-probabilities [outputs, vocabulary] of the token after each output, from one uncached forward pass."""
    inputs = {"input_ids": torch.tensor([[*prompt, *output] for output in outputs])}
    if model.config.is_encoder_decoder:
        decoder_ids = torch.tensor([[tiny.BOS, *output] for output in outputs])
        inputs = {"input_ids": torch.tensor([prompt] * len(outputs)), "decoder_input_ids": decoder_ids}
    with torch.inference_mode():
        return model(**inputs, use_cache=False).logits[:, -1].log_softmax(-1)


def plain_search(model, prompt, width):
    """The tokens and log-probabilities of the best output of a beam search, which is greedy if `width` is 1."""
    beams = [([], [])]
    for _ in range(NEW_TOKENS):
        rows = next_logprobs(model, prompt, [tokens for tokens, _ in beams])[:, : len(tiny.WORDS)].tolist()
        longer = [
            ([*tokens, token], [*logprobs, logprob])
            for (tokens, logprobs), row in zip(beams, rows, strict=True)
            for token, logprob in enumerate(row)
        ]
        beams = sorted(longer, key=lambda beam: -sum(beam[1]))[:width]
    return beams[0]


def assert_matches(output, expected, tolerance=1e-4):
    tokens, logprobs = expected
    assert (output.error, output.token_ids) == (None, tokens)
    assert [token.logprob for token in output.tokens] == pytest.approx(logprobs, abs=tolerance)


@families(set(shrunk.FAMILIES) - {*REFUSED, *BIDIRECTIONAL})
def test_greedy_a_beam_search_and_a_batch_match_an_uncached_pass(tmp_path, record_property, family):
    config = shrunk.tiny_config(family)
    model = shrunk.build(config)
    loaded = tiny.load(shrunk.save(model, config, tmp_path))
    model = text_side(model)
    greedy = [plain_search(model, prompt, 1) for prompt in PROMPTS]
    tolerance = INEXACT_IN_TRANSFORMERS.get(family, 1e-4)

    # Each search has a workbench of its own, so that none is answered from the prefix cache.
    [alone] = Workbench(loaded).generate(PROMPTS[-1:], max_new_tokens=NEW_TOKENS)
    assert_matches(alone, greedy[-1], tolerance)
    [beam] = Workbench(loaded).generate(PROMPTS[1:2], f"beam,num_beams={BEAMS}", max_new_tokens=NEW_TOKENS)
    assert_matches(beam, plain_search(model, PROMPTS[1], BEAMS), tolerance)
    for output, expected in zip(Workbench(loaded).generate(PROMPTS, max_new_tokens=NEW_TOKENS), greedy, strict=True):
        assert_matches(output, expected, tolerance)
    _, _, caching = loaded.runtime["backend"].partition(", ")
    record_property("outcome", "fast runner" if loaded.runtime["runner"] == "fast" else f"generic runner, {caching}")


@families(REFUSED)
def test_a_family_that_cannot_continue_text_is_refused_before_its_weights_are_read(tmp_path, record_property, family):
    # The default config of Gemma 4's assistant fails its own checks.
    nested = {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}
    transformers.AutoConfig.for_model(family, **nested if family == "gemma4_assistant" else {}).save_pretrained(
        tmp_path
    )
    with pytest.raises(DecodeError, match=REFUSED[family]):
        tiny.load(tmp_path)
    record_property("outcome", "refused")


@families(BIDIRECTIONAL)
def test_a_family_that_looks_ahead_is_refused(tmp_path, record_property, family):
    config = shrunk.tiny_config(family)
    model = shrunk.build(config)
    first, second = (model(input_ids=torch.tensor([[4, 5, last]]), use_cache=False).logits[0, 1] for last in (6, 7))
    assert (first - second).abs().max() > 1e-3
    with pytest.raises(DecodeError, match="its attention is bidirectional"):
        tiny.load(shrunk.save(model, config, tmp_path))
    record_property("outcome", "refused")
