"""Guidance, drafts, thinking and the newer filters, to and from the engines that have them."""

import json

import pytest
import torch

from decodecli.profiles.resolve import resolve
from tests.support import tiny
from tests.support.command import decode


@pytest.mark.parametrize(
    ("profile", "engine"),
    [
        ("greedy,guidance_scale=1.5", "transformers"),
        ("greedy,token_healing=true", "transformers"),
        ("dola", "transformers"),
        ("speculative", "transformers"),
        ("sample,min_p=0.05,adaptive_target=0.4,adaptive_decay=0.8", "llama.cpp"),
        ("greedy,thinking_budget=100", "llama.cpp"),
        ("greedy,thinking_budget=100", "vllm"),
        ("sample,min_p=0.05,adaptive_target=0.4,no_repeat_ngram_size=3", "textgen"),
        ("sample,smoothing_factor=0.3,smoothing_curve=1.5", "textgen"),
        ("greedy,guidance_scale=2,negative_prompt=Dull", "textgen"),
    ],
)
def test_there_and_back(imported, profile, engine):
    [ours] = resolve(profile)
    [back] = resolve(imported(decode("profile", "export", profile, "--to", engine).out, engine))
    assert [stage.model_dump() for stage in back.active_stages] == [stage.model_dump() for stage in ours.active_stages]


@pytest.mark.parametrize(
    ("profile", "engine", "word"),
    [
        ("contrastive_decoding", "transformers", "amateur_model"),
        ("greedy,guidance_scale=2,negative_prompt=Dull", "transformers", "negative_prompt_ids"),
        ("greedy,banned_strings=delve", "vllm", "banned_strings"),
        ("sample,p_less=true", "llama.cpp", "p_less"),
    ],
)
def test_what_an_engine_lacks_is_named(profile, engine, word):
    message = decode("profile", "export", profile, "--to", engine).refused("--lossy")
    assert word in message.replace(profile, "")  # The message also repeats the profile, which may contain the word.


def test_drafts_change_no_output_so_they_are_left_out_with_a_note():
    result = decode("profile", "export", "speculative", "--to", "vllm")
    assert ("drafts change no output" in result.err, "lookup" in result.out) == (True, False)


def test_llama_cpp_runs_adaptive_p_only_if_it_is_named(imported):
    assert imported({"adaptive_target": 0.4}, "llama.cpp")["adaptive_target"] is None


def test_exported_guidance_gives_transformers_our_tokens():
    profile = "greedy,guidance_scale=1.7,repetition_penalty=1.3,max_new_tokens=8,min_new_tokens=8"
    settings = json.loads(decode("profile", "export", profile, "--to", "transformers").out)
    theirs = tiny.reference("llama").generate(torch.tensor([[4, 5, 6]]), **settings)[0, 3:].tolist()
    assert next(tiny.tiny_bench("llama").generate([4, 5, 6], profile)).token_ids == theirs
