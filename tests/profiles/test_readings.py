"""Settings that another engine reads differently from how they look."""

import json

import pytest

from decodecli.decoding.grammar.tokens import library
from tests.profiles.porting import export, exported, has

USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("profile", "repeat", "dry"),
    [
        ("top_p", 0, 0),
        ("greedy,repetition_penalty=1.1", 10**6, 0),
        ("greedy,presence_penalty=1,count_prompt=true,count_window=9", 9, 0),
        ("greedy,dry_multiplier=1", 0, 10**6),
        ("greedy,dry_multiplier=1,dry_window=7", 0, 7),
    ],
)
def test_llama_cpp_gets_real_windows(imported, profile, repeat, dry):
    request = exported(profile, "llama.cpp")
    has(request, repeat_last_n=repeat, dry_penalty_last_n=dry)
    has(imported(request, "llama.cpp"), repetition_window=0, dry_window=dry % 10**6)


def test_llama_cpp_dry_window_is_64_unless_given(imported, run_import):
    has(imported({"dry_multiplier": 1}, "llama.cpp"), dry_window=64)
    assert "older servers" in run_import({"dry_multiplier": 1}, "llama.cpp").err
    has(imported({"dry_multiplier": 1, "dry_penalty_last_n": -1}, "llama.cpp"), dry_multiplier=1, dry_window=0)


def test_no_breakers_reach_llama_cpp_as_a_list_that_it_takes(imported):
    request = exported("greedy,dry_multiplier=1,dry_sequence_breakers=[]", "llama.cpp")
    has(request, dry_sequence_breakers=[""])
    has(imported(request, "llama.cpp"), dry_sequence_breakers=[])


def test_breakers_that_may_span_tokens_are_named(run_import):
    theirs = {"dry_multiplier": 1, "dry_sequence_breakers": ["\n", ". The"]}
    assert "'. The' across tokens" in run_import(theirs, "llama.cpp").err
    assert "'. The' across tokens" in export('greedy,dry_multiplier=1,dry_sequence_breakers=[". The"]', "llama.cpp").err
    assert export("greedy,dry_multiplier=1", "llama.cpp").err == ""


def test_a_schema_file_is_exported_as_an_object(write):
    schema = {"type": "array", "items": {"type": "integer"}}
    profile = f"greedy,json_schema={write('schema.json', json.dumps(schema))}"
    has(exported(profile, "llama.cpp"), json_schema=schema)
    has(exported(profile, "vllm"), structured_outputs={"json": schema})
    assert exported(profile, "openai")["response_format"]["json_schema"]["schema"] == schema


def test_llama_cpp_filters_before_its_constraint():
    assert "filters before the constraint" in export('top_k,grammar=root ::= "a"', "llama.cpp").err
    assert export('sample,grammar=root ::= "a"', "llama.cpp").err == ""


def test_llama_cpp_request_keys(imported):
    has(imported({"temp": 0.2, "typical": 0.5}, "llama.cpp", "--lossy"), temperature=0.8, typical_p=1)
    request = {"n": 2, "max_completion_tokens": 7, "max_tokens": 9}
    has(imported(request, "llama.cpp"), num_return_sequences=2, max_new_tokens=7)
    has(imported(request | {"n_cmpl": 3, "n_predict": 5}, "llama.cpp"), num_return_sequences=3, max_new_tokens=5)


def test_a_string_of_samplers_is_one_letter_each(imported):
    settings = imported({"samplers": "temp", "repeat_penalty": 1.2}, "llama.cpp")
    has(settings, temperature=0.8, repetition_penalty=1.2, min_p=0.05, top_p=0.95, top_k=0)
    assert settings["order"][0] == "temperature"
    assert settings["order"][-2:] == ["min_p", "top_p"]


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
def test_a_requests_prompt_is_raw_text(imported, engine):
    has(imported({"prompt": "Once"}, engine), chat=False)
    has(imported({"messages": [USER]}, engine), chat="auto", system=None, prefix=None)


@pytest.mark.parametrize(
    ("rule", "fits", "breaks"),
    [
        (r'"caf\u00e9" "\U0001F600" "\u0416"', "café😀Ж", "cafe😀Ж"),
        (r'"\[" [\[\]] "\]"', "[]]", "[a]"),
        (r"[\u00e0-\u0100\u005d]+", "é]Ā", "z"),
        (r'"\\u00e9" "\u0022" "\\["', '\\u00e9"\\[', 'é"['),
        ('"a" # a lone " and [\nother ::= "\\["', "a", "["),
    ],
)
def test_llama_cpp_grammar_escapes(imported, rule, fits, breaks):
    llguidance = library()
    grammar = llguidance.grammar_from("gbnf", imported({"grammar": f"root ::= {rule}"}, "llama.cpp")["grammar"])
    tokenizer = llguidance.LLTokenizer("byte")

    def accepts(text):
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()

    assert accepts(fits)
    assert not accepts(breaks)


def test_vllm_temperatures(imported):
    has(exported("sample,temperature=2", "vllm"), temperature=2)
    has(exported("sample,temperature=2.5", "vllm", "--lossy"), temperature=1)
    has(imported({"temperature": 1e-6}, "vllm"), strategy="sample", temperature=0.01)


def test_vllm_limits_completions_and_not_chats(imported):
    has(imported({"prompt": "Once"}, "vllm"), max_new_tokens=16)
    has(imported({"messages": [USER]}, "vllm"), max_new_tokens=10**6)
    has(imported({"messages": [USER], "max_tokens": 5}, "vllm"), max_new_tokens=5)


def test_vllm_fills_unset_keys_from_the_model(run_import):
    assert "fill min_p, top_k, repetition_penalty from" in run_import({"temperature": 1, "top_p": 1}, "vllm").err
    assert run_import(exported("sample", "vllm"), "vllm").err == ""


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
def test_a_seed_of_minus_one_is_no_seed_there(imported, engine):
    has(imported({"seed": -1}, engine), seed=None)
    has(imported({"seed": 0}, engine), seed=0)
    has(exported("sample,seed=7", engine), seed=7)
    assert imported(exported("sample,seed=-1", engine), engine)["seed"] > 0


def test_textgen_bans_ngrams_last(imported):
    order = imported("no_repeat_ngram_size: 2\ntop_k: 2", "textgen")["order"]
    assert order[-1] == "no_repeat_ngram_size"


def test_textgen_runs_xtc_without_sampling():
    has(exported("sample,temperature=0,xtc_probability=1", "textgen"), do_sample=False, xtc_probability=0)
    first = "sample,temperature=0,xtc_probability=1,order=[xtc,temperature]"
    has(exported(first, "textgen"), do_sample=False, xtc_probability=1)
    has(exported("mirostat,temperature=0", "textgen"), do_sample=False, mirostat_mode=None)


def test_textgen_tail_free_after_a_cut_is_named(run_import):
    assert "after top_k" in run_import("top_k: 5\ntfs: 0.9", "textgen").err
    assert "after top_k" in export("top_k,tfs=0.9", "textgen").err
    assert run_import("temperature: 2\ntfs: 0.9", "textgen").err == ""


def test_transformers_may_ignore_a_lone_bad_word(run_import):
    assert "EOS alone" in run_import({"bad_words_ids": [[2]]}, "transformers").err
    assert run_import({"bad_words_ids": [[2, 3]]}, "transformers").err == ""


def test_the_last_transformers_with_each_search():
    assert "after version 4.55" in export("contrastive", "transformers").err
    assert "after version 4.56" in export("diverse_beam", "transformers").err
