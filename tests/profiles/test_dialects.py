"""Import and export. transformers is run; the other engines' results are worked out from their rules."""

import numpy as np
import pytest
import torch

from decodecli.profiles.resolve import resolve
from tests.profiles.porting import THREE, exported, has, shares
from tests.support import tiny
from tests.support.command import decode
from tests.support.real import BART, real_bench, real_model
from tests.support.table import final_chances


@pytest.fixture
def opinionated(monkeypatch):
    """A model whose own generation config must not show through."""
    model = tiny.reference("llama")
    hidden = {"num_beams": 3, "do_sample": True, "top_k": 2, "top_p": 0.3, "temperature": 3.0, "min_p": 0.4}
    for key, value in (hidden | {"repetition_penalty": 2.0, "no_repeat_ngram_size": 1, "min_length": 30}).items():
        monkeypatch.setattr(model.generation_config, key, value)
    return model


@pytest.mark.parametrize(
    "profile",
    [
        "greedy",
        "greedy,repetition_penalty=1.4,logit_bias={9: 1.5},bad_words=[[4, 53], 20],suppress_tokens=[10]",
        "greedy,max_length=9,forced_eos_token_id=2",
        "greedy,max_length=9,forced_eos_token_id=2,bad_words=[2],logit_bias={2: 50}",
        "greedy,max_new_tokens=5,bad_words=[[2]],logit_bias={2: 50}",
        "top_p,temperature=0",
        "beam,max_new_tokens=12",
        "beam,num_beams=3,length_penalty=2,early_stopping=never,no_repeat_ngram_size=2,min_new_tokens=4",
    ],
)
def test_transformers_gives_our_tokens(opinionated, profile):
    [ours] = tiny.tiny_bench("llama").generate("w4 w5 w4", profile)
    theirs = opinionated.generate(torch.tensor([ours.prompt_ids]), **exported(profile, "transformers"))
    assert theirs[0, 3:].tolist() == ours.token_ids


@pytest.mark.parametrize(
    "profile", ["sample", "top_k", "top_p", "min_p", "top_p,typical_p=0.8,eta_cutoff=0.01,top_h=0.9,temperature=1.3"]
)
def test_transformers_gives_our_first_distribution(opinionated, profile):
    settings = exported(f"{profile},max_new_tokens=1", "transformers")
    found = opinionated.generate(
        torch.tensor([[4]]), **settings, return_dict_in_generate=True, output_scores=True, output_logits=True
    )
    ours = final_chances(found.logits[0][0].numpy(), **resolve(profile)[0].settings | {"seed": 0})
    np.testing.assert_allclose(ours, found.scores[0][0].softmax(-1), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 9, "temperature": 0.2, "top_k": 3, "sequence_bias": [[[9], 2.0]]},
        {"num_beams": 3, "min_length": 12, "max_new_tokens": 14, "early_stopping": True, "sequence_bias": [[[2], 9.0]]},
        {"eos_token_id": 2, "bad_words_ids": [[2], [9]], "sequence_bias": [[[2], 50.0], [[9], 60.0]]},
    ],
)
def test_an_import_from_transformers_gives_its_tokens(imported, settings):
    [ours] = tiny.tiny_bench("llama").generate("w4 w5 w4", imported(settings, "transformers"))
    assert tiny.reference("llama").generate(torch.tensor([[4, 5, 4]]), **settings)[0, 3:].tolist() == ours.token_ids


def test_transformers_hidden_defaults_are_written_out(imported):
    has(imported({"do_sample": True}, "transformers"), strategy="sample", top_k=50, max_new_tokens=20)
    has(
        imported({"penalty_alpha": 0.5, "top_k": 6}, "transformers"), strategy="contrastive", top_k=6, penalty_alpha=0.5
    )


@pytest.mark.real
def test_a_models_own_settings(write):
    write("bart.yaml", decode("profile", "import", "--from-model", BART).out)
    has(resolve("bart.yaml")[0].settings, num_beams=4, min_length=56, max_length=142, length_penalty=2)
    text = "The harbour reopened on Monday after a storm had closed it for a week. Ferries run again."
    [ours] = real_bench(BART, "generic").generate(text, "bart.yaml,min_length=8,max_length=12")
    model = real_model(BART, "generic").runner.model.module
    assert (
        model.generate(torch.tensor([ours.prompt_ids]), min_length=8, max_length=12)[0, 1:].tolist() == ours.token_ids
    )


@pytest.mark.parametrize(
    ("engine", "settings", "weights"),
    [
        ("llama.cpp", {"temperature": 2, "min_p": 0.2}, [0.6**0.5, 0.3**0.5, 0]),
        ("llama.cpp", {}, [0.6**1.25, 0.3**1.25, 0.1**1.25]),
        ("llama.cpp", {"temperature": 2, "min_p": 0.2, "samplers": ["temperature", "min_p"]}, np.sqrt([0.6, 0.3, 0.1])),
        ("llama.cpp", {"top_k": 1, "top_p": 0.7, "samplers": "p"}, [0.6, 0.3, 0]),
        ("llama.cpp", {"temperature": 1, "logit_bias": [[0, False], [2, np.log(6)]]}, [0, 0.3, 0.6]),
        ("llama.cpp", {"temperature": 1, "presence_penalty": np.log(3)}, [0.2, 0.1, 0.1]),
        ("llama.cpp", {"temperature": 1, "presence_penalty": np.log(3), "repeat_last_n": 1}, [0.6, 0.1, 0.1]),
        ("llama.cpp", {"temperature": 1, "logit_bias": [[2, np.log(2)], [2, np.log(3)]]}, [0.6, 0.3, 0.6]),
        ("llama.cpp", {"temperature": 1, "presence_penalty": 9, "repeat_last_n": 0}, [0.6, 0.3, 0.1]),
        ("llama.cpp", {"temperature": 1.5, "dynatemp_range": 0.5, "dynatemp_exponent": 0}, np.sqrt([0.6, 0.3, 0.1])),
        ("llama.cpp", {"temperature": -1, "xtc_probability": 1, "xtc_threshold": 0.2}, [0, 1, 0]),
        ("llama.cpp", {"temperature": 0, "top_k": 1, "presence_penalty": 9, "samplers": "ket"}, [1, 0, 0]),
        ("llama.cpp", {"temperature": 1, "mirostat": 2, "mirostat_tau": 1, "top_k": 1}, [0.6, 0.3, 0]),
        ("vllm", {"temperature": 2, "min_p": 0.2, "top_k": -1}, np.sqrt([0.6, 0.3, 0.1])),
        ("vllm", {"min_p": 0.2, "top_p": 0.65}, [1, 0, 0]),
        ("vllm", {"presence_penalty": 2, "logit_bias": {"2": np.log(3)}}, [0.6, 0.3, 0.3]),
        ("textgen", "temperature: 2\nmin_p: 0.2", np.sqrt([0.6, 0.3, 0.1])),
        ("textgen", "temperature: 2\nmin_p: 0.2\ntemperature_last: true", [0.6**0.5, 0.3**0.5, 0]),
        ("textgen", "top_p: 0.65\nmin_p: 0.2", [0.6, 0.3, 0]),
        ("textgen", "top_p: 0.65\nmin_p: 0.2\nsampler_priority: min_p, top_p", [1, 0, 0]),
        ("textgen", "top_p: 0.65\nmin_p: 0.2\nsampler_priority: |\n  min_p\n  top_p\n", [1, 0, 0]),
        ("textgen", "top_p: 0.65\nmin_p: 0.2\nsampler_priority: top_p", [1, 0, 0]),
        ("textgen", "temperature: 2\nmin_p: 0.2\nsampler_priority: temperature", [0.6**0.5, 0.3**0.5, 0]),
        ("textgen", "do_sample: false\ntop_k: 1\nxtc_probability: 1\nxtc_threshold: 0.2", [0, 1, 0]),
        ("textgen", "do_sample: false\ntop_a: 0.4\nxtc_probability: 1\nxtc_threshold: 0.05", [0, 1, 0]),
        ("textgen", "do_sample: false\ntop_k: 1\nmirostat_mode: 2\nmirostat_tau: 1", [0.6, 0.3, 0]),
        ("textgen", "epsilon_cutoff: 2000", [0.6, 0.3, 0]),
        ("textgen", f"frequency_penalty: {np.log(3)}", [0.2, 0.1, 0.1]),
    ],
)
def test_imports_behave_as_their_engine_does(imported, engine, settings, weights):
    assert final_chances(THREE, "ab", **imported(settings, engine) | {"seed": 0}) == shares(*weights)


def test_other_engines_hidden_defaults_are_written_out(imported):
    llama = imported({"repeat_penalty": 1.1, "n_predict": 9, "ignore_eos": True}, "llama.cpp")
    has(llama, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, repetition_window=64, min_new_tokens=9)
    has(imported({"stop": "x", "n": 2}, "vllm"), max_new_tokens=16, stop_strings=["x"], num_return_sequences=2)
    preset = 'repetition_penalty: 1.2\ndry_multiplier: 0.8\ndry_sequence_breakers: \'"\\n", ","\'\ndo_sample: false'
    has(imported(preset, "textgen"), strategy="greedy", repetition_window=1024, dry_sequence_breakers=["\n", ","])
    assert [imported({"temperature": 0}, engine)["strategy"] for engine in ("vllm", "llama.cpp")] == ["greedy"] * 2


def test_exports_to_llama_cpp():
    found = exported("top_p,temperature=2,repetition_penalty=1.2,suppress_tokens=[7],logit_bias={5: 1}", "llama.cpp")
    has(found, top_k=0, min_p=0, top_p=0.9, temperature=2, repeat_penalty=1.2, repeat_last_n=10**6, n_predict=64)
    has(found, samplers=["penalties", "temperature", "top_p"], logit_bias=[[5, 1], [7, False]])
    has(exported("greedy", "llama.cpp"), temperature=0, samplers=["temperature"])
    has(exported("sample,dynatemp_low=0.5,dynatemp_high=1.5", "llama.cpp"), temperature=1, dynatemp_range=0.5, top_p=1)
    has(exported("mirostat", "llama.cpp"), mirostat=2, mirostat_tau=3, temperature=1)


def test_exports_to_vllm():
    found = exported("min_p,top_k=5,presence_penalty=0.5,stop_strings=x,min_new_tokens=3,choices=[a]", "vllm")
    has(found, temperature=1.2, min_p=0.1, top_k=5, top_p=1, presence_penalty=0.5, max_tokens=64, min_tokens=3)
    has(found, stop=["x"], structured_outputs={"choice": ["a"]})
    has(exported("greedy", "vllm"), temperature=0)


def test_exports_to_textgen():
    found = exported("min_p,eta_cutoff=0.0003,repetition_penalty=1.1,order=[min_p,temperature]", "textgen")
    has(found, do_sample=True, eta_cutoff=3, repetition_penalty_range=0, temperature_last=False)
    assert found["sampler_priority"].split()[:4] == ["repetition_penalty", "min_p", "temperature", "eta_cutoff"]
    has(exported("contrastive", "textgen"), do_sample=False, penalty_alpha=0.6, top_k=4)


@pytest.mark.parametrize(
    ("profile", "engine", "lost"),
    [
        ("stratified", "transformers", "stratified"),
        ("min_p,order=[min_p,temperature]", "transformers", "order"),
        ("greedy,bad_words=cat", "transformers", "bad_words"),
        ("beam,length_norm=gnmt", "transformers", "length_norm"),
        ("greedy,min_new_tokens=9,stop_strings=.", "transformers", "min_new_tokens"),
        ("best_of_n", "vllm", "select"),
        ("top_p,min_p=0.1", "vllm", "order"),
        ("top_p,typical_p=0.9", "vllm", "typical_p"),
        ("sample,temperature=2.5", "vllm", "temperature"),
        ("greedy,prefix=a,choices=[ab]", "vllm", "prefix"),
        ("greedy,system=Hello", "transformers", "system"),
        ("greedy,prefix=Hello", "textgen", "prefix"),
        ("top_k", "openai", "top_k"),
        ("top_p,repetition_penalty=1.1", "openai", "repetition_penalty"),
        ("top_p,presence_penalty=3", "openai", "presence_penalty"),
        ("top_p,logit_bias={5: 101}", "openai", "logit_bias"),
        ("top_p,bad_words=cat", "openai", "bad_words"),
        ("top_p,stop_strings=[a,b,c,d,e]", "openai", "stop_strings"),
        ("top_p,num_return_sequences=129", "openai", "num_return_sequences"),
        ("top_p,chat=false", "openai", "chat"),
        ("top_p,temperature=0.7", "ollama", "order: [top_p, temperature]"),
        ("top_p,prefix=Well", "ollama", "prefix"),
        ("top_p,presence_penalty=1", "ollama", "count_prompt"),
        ("mirostat", "ollama", "mirostat"),
        ("top_k,temperature=0,xtc_probability=1,order=[top_k,xtc,temperature]", "textgen", "top_k"),
        ("beam", "llama.cpp", "beam"),
        ("top_p,frequency_penalty=1", "llama.cpp", "count_prompt"),
        ("mirostat,repetition_penalty=1.1", "llama.cpp", "repetition_penalty"),
        ("top_p,stop_strings=x", "textgen", "stop_strings"),
        ("greedy,repetition_penalty=2,dry_multiplier=1,dry_window=9", "textgen", "window"),
    ],
)
def test_what_cannot_be_exported_is_named(profile, engine, lost):
    decode("profile", "export", profile, "--to", engine).refused(lost, "--lossy")
    result = decode("profile", "export", profile, "--to", engine, "--lossy")
    assert (result.status, bool(result.out), lost in result.err) == (0, True, True)


@pytest.mark.parametrize(
    ("text", "engine", "words"),
    [
        ('{"max_time": 2}', "transformers", ["max_time", "--lossy"]),
        ('{"mirostat": 1}', "llama.cpp", ["mirostat", "--lossy"]),
        ('{"temp": 0.2}', "llama.cpp", ["temp", "write temperature", "--lossy"]),
        ('{"typical": 0.2}', "llama.cpp", ["typical", "write typical_p", "--lossy"]),
        ('{"samplers": "top_k;top_p"}', "llama.cpp", ["one letter a sampler", "--lossy"]),
        ("mirostat_mode: 2\nno_repeat_ngram_size: 2", "textgen", ["no_repeat_ngram_size", "--lossy"]),
        ('{"repeat_penalty": 1.1}', "vllm", ["repeat_penalty", "--lossy"]),
        ("encoder_repetition_penalty: 1.3", "textgen", ["encoder_repetition_penalty", "--lossy"]),
        ('{"top_k": "many"}', "llama.cpp", ["top_k", "a number"]),
        ('{"top_p": 7}', "vllm", ["theirs", "top_p"]),
        ('{"logit_bias": [3]}', "llama.cpp", ["pairs"]),
        ('{"top_k": ', "vllm", ["theirs"]),
        ("[1]", "vllm", ["by name"]),
        ("sampler_priority: topk", "textgen", ["topk"]),
    ],
)
def test_bad_files(write, text, engine, words):
    decode("profile", "import", write("theirs", text), "--from", engine).refused(*words)
