"""Imports from OpenAI and Ollama, and the fields that any engine's settings may hold."""

import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import decodecli
from decodecli.decoding.grammar.tokens import library
from decodecli.plugin import Stage
from decodecli.profiles import catalog
from decodecli.profiles.dialects import translate
from decodecli.profiles.resolve import resolve
from tests.profiles.porting import THREE, export, exported, has, shares
from tests.support.command import decode
from tests.support.table import final_chances

DIALECTS = get_args(translate.Dialect)
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "array", "items": {"type": "integer"}}
MODELFILE = '''# A pirate.
FROM llama3.2
parameter temperature 0.5
PARAMETER temperature 0.7
\tPARAMETER\ttop_k   20
PARAMETER num_ctx 4096
PARAMETER use_mmap false
PARAMETER stop "<|eot_id|>"
PARAMETER stop 12
PARAMETER stop " User: "
TEMPLATE """{{ range .Messages }}
{{ .Content }}{{ end }}"""
SYSTEM """Say "Arr".
# No comment
PARAMETER top_k 1"""
LICENSE "Two
lines"'''


def refused(write, settings, engine, *words):
    text = settings if isinstance(settings, str) else json.dumps(settings)
    decode("profile", "import", write("theirs", text), "--from", engine).refused(*words)


@pytest.mark.parametrize("engine", DIALECTS)
def test_idle_fields_are_accepted_and_the_same_fields_in_use_are_not(write, imported, engine):
    idle = {"use_beam_search": False, "length_penalty": 1.0, "early_stopping": False, "best_of": 1, "tfs_z": 1}
    idle |= {"include_stop_str_in_output": False, "store": True, "stream": True, "user": "me", "top_a": 0}
    assert imported(idle | {"response_format": {"type": "text"}}, engine) == imported({}, engine)
    for field in ("use_beam_search", "include_stop_str_in_output"):
        refused(write, {field: True}, engine, field, "--lossy")


@pytest.mark.parametrize("engine", DIALECTS)
def test_response_format_becomes_a_schema(write, imported, engine):
    named = {"type": "json_schema", "json_schema": {"name": "list", "strict": True, "schema": SCHEMA}}
    has(imported({"response_format": named}, engine), json_schema=SCHEMA)
    has(imported({"response_format": {"type": "json_object"}}, engine), json_schema={"type": "object"})
    has(imported({"response_format": {"type": "json_object", "schema": SCHEMA}}, engine), json_schema=SCHEMA)
    refused(write, {"response_format": {"type": "json_schema"}}, engine, "response_format should be")


def test_two_different_schemas_are_refused(write):
    refused(write, {"response_format": {"type": "json_object"}, "json_schema": SCHEMA}, "llama.cpp", "both set")


@pytest.mark.parametrize(
    ("request_", "settings"),
    [
        ({"messages": [USER]}, {"strategy": "sample", "temperature": 1, "top_k": 0, "max_new_tokens": 10**6}),
        ({"prompt": "Once", "echo": True, "seed": -1}, {"chat": False, "max_new_tokens": 16, "seed": -1}),
        ({"temperature": 0, "top_p": 0.5, "n": 2}, {"strategy": "greedy", "num_return_sequences": 1}),
        ({"temperature": 0, "xtc_probability": 1, "order": ["xtc", "temperature"]}, {"strategy": "sample"}),
        ({"max_tokens": 9, "max_completion_tokens": 7, "stop": "x"}, {"max_new_tokens": 7, "stop_strings": ["x"]}),
        ({"n": 2, "best_of": 5}, {"num_return_sequences": 5, "keep": 2, "select": "mean_logprob"}),
        ({"min_p": 0.1, "top_k": -1, "min_tokens": 3}, {"min_p": 0.1, "top_k": 0, "min_new_tokens": 3}),
        ({"guided_choice": ["a"], "stop": [""]}, {"choices": ["a"], "stop_strings": []}),
        ({"messages": [{"role": "developer", "content": [{"type": "text", "text": "Arr"}]}, USER]}, {"system": "Arr"}),
        (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"reasoning_effort": "none", "enable_thinking": False}},
        ),
    ],
    ids=range(10),
)
def test_an_openai_request(imported, request_, settings):
    has(imported(request_, "openai"), **settings)


def test_an_imported_request_cannot_name_a_model_or_lose_a_key_silently(write, run_import):
    refused(write, {"temperature": 0, "order": True}, "openai", "order")
    refused(write, {"draft_model": "gpt2"}, "openai", "draft_model", "--lossy")
    assert "dry_base has no effect" in run_import({"dry_base": 2}, "openai").err


@pytest.mark.parametrize(
    ("profile", "engine"),
    [
        ("top_p,temperature=0.7,presence_penalty=1,logit_bias={5: 2},stop_strings=x,system=Arr,seed=3", "openai"),
        ("greedy,json_schema={type: array}", "openai"),
        (r'top_k,repetition_penalty=1.2,stop_strings=["\n\n", " a\""],system="Say \"é\"\nFROM here",seed=3', "ollama"),
        ("greedy,chat=false,prefix=a{{b", "ollama"),
    ],
)
def test_there_and_back(imported, profile, engine):
    back = resolve(imported(export(profile, engine).out, engine))[0].changed
    assert back | {"strategy": None, "order": None} == resolve(profile)[0].changed | {"strategy": None, "order": None}


@pytest.mark.parametrize(
    "text", [MODELFILE, "\ufeff" + MODELFILE + "  \n\n", MODELFILE.replace("\n", "\r\n")], ids=range(3)
)
def test_a_modelfile(imported, text):
    settings = imported(text, "ollama")
    has(settings, temperature=0.7, top_k=20, top_p=0.9, max_new_tokens=10**6, chat="auto")
    has(settings, stop_strings=["<|eot_id|>", "12", " User: "], system='Say "Arr".\n# No comment\nPARAMETER top_k 1')


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ("FROM x\r\nPARAMETER temperature 2\r\nPARAMETER min_p 0.2\r\n", [0.6**0.5, 0.3**0.5, 0]),
        ({"top_p": 1}, [0.6**1.25, 0.3**1.25, 0.1**1.25]),
        ("temperature: 1\ntop_p: 0.7", [0.6, 0.3, 0]),
        ({"model": "x", "options": {"temperature": 1, "top_p": 1, "presence_penalty": np.log(3)}}, [0.2, 0.1, 0.1]),
    ],
)
def test_an_import_samples_as_ollama_does(imported, settings, weights):
    assert final_chances(THREE, "ab", **imported(settings, "ollama") | {"seed": 0}) == shares(*weights)


def test_a_request_to_ollama(imported):
    request = {"model": "x", "prompt": "Hi", "system": "Arr", "format": SCHEMA, "think": False, "keep_alive": "5m"}
    settings = imported(request | {"options": {"num_predict": 9, "temperature": 0}}, "ollama")
    has(settings, strategy="greedy", max_new_tokens=9, system="Arr", json_schema=SCHEMA, chat="auto")
    has(settings, chat_template_kwargs={"enable_thinking": False})
    has(imported({"prompt": "Hi", "raw": True, "format": "json"}, "ollama"), chat=False, json_schema={"type": "object"})
    has(imported("FROM x\nTEMPLATE {{ .Prompt }}\nRENDERER qwen3", "ollama"), chat="auto")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("FROM x\n\nPARAMTER top_k 3", ["theirs:3", "did you mean parameter"]),
        ('FROM x\nSYSTEM """a\nb"""\nSYSTEM """Arr', ["theirs:4", "no closing quotes"]),
        ("FROM x\nPARAMETER temperature 0,7", ["theirs:2", "decimal point"]),
        ("FROM x\nPARAMETER top_k 3 # few", ["a line of its own"]),
        ("FROM x\nPARAMETER top_k", ["top_k"]),
        ("FROM x\nPARAMETER top_k many", ["top_k should be a number"]),
        ("FROM x\nPARAMETER topk 3", ["topk", "--lossy"]),
        ("FROM x\nMESSAGE user Hi\nMESSAGE assistant Arr", ["MESSAGE", "--lossy"]),
        ("FROM x\nADAPTER ./lora", ["--adapter", "--lossy"]),
        ("FROM x\nTEMPLATE Q: {{ .Prompt }} A:", ["TEMPLATE", "--lossy"]),
        ({"model": "x", "temperature": 0.2}, ["only under options", "--lossy"]),
    ],
)
def test_what_cannot_be_imported_from_ollama_is_named(write, settings, words):
    refused(write, settings, "ollama", *words)


def test_an_export_warns_that_ollamas_v1_routes_reset_the_sampling():
    assert "reset temperature and top_p to 1" in export("top_p", "ollama").err
    assert "send temperature 0 and top_p 1" in export("greedy", "ollama").err
    assert "reset" not in export("top_k", "ollama").err


def test_choices_are_exported_to_llama_cpp_as_a_grammar(write, imported):
    choices = ["yes", ' "no" | \\n', "a\nb\t\x01c", "[é😀]#"]
    request = exported(
        write("mine.yaml", f"strategy: greedy\nchoices: {json.dumps(choices, ensure_ascii=False)}"), "llama.cpp"
    )
    assert request["grammar"] == r'root ::= "yes" | " \"no\" | \\n" | "a\nb\t\x01c" | "[é😀]#"'
    llguidance = library()
    grammar = llguidance.grammar_from("gbnf", imported(request, "llama.cpp")["grammar"])

    def accepts(text):
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert list(filter(accepts, [*choices, "no", "ye"])) == choices


def test_no_limit_is_exported_in_each_engines_own_way(imported):
    profile = "greedy,max_new_tokens=1000000"
    assert exported(profile, "vllm")["max_tokens"] is None
    assert "max_tokens" not in exported(profile, "openai")
    has(exported(profile, "llama.cpp"), n_predict=-1)
    assert "num_predict -1" in export(profile, "ollama").out
    for engine in ("vllm", "llama.cpp"):
        endless = exported(f"{profile},min_new_tokens=1000000", engine)
        assert (endless["ignore_eos"], endless.get("min_tokens", 0)) == (True, 0)
        has(imported(endless, engine), max_new_tokens=10**6, min_new_tokens=10**6)


@pytest.mark.parametrize("engine", DIALECTS)
def test_a_key_that_no_dialect_knows_is_named(monkeypatch, engine):
    class Later(Stage):
        key = "later"
        order = 50
        later: dict[str, float] | None = None
        later_first: bool | None = None

    monkeypatch.setattr(catalog, "_registered", {})
    try:
        decodecli.register(Later)
        [profile] = resolve({"strategy": "greedy", "later": {"temperature": 1}, "later_first": False})
        assert [loss.key for loss in translate.from_profile(profile, engine).lost] == ["later", "later_first"]
    finally:
        monkeypatch.undo()
        catalog.forget()


def test_check_names_the_profile_that_it_was_given(write):
    write("parent.yaml", "strategy: top_p\ntop_p: 0.9")
    child = write("child.yaml", "extends: parent.yaml\nstrategy: greedy")
    assert decode("profile", "check", child).refused().startswith("error: child.yaml: parent.yaml:2: strategy greedy")
    own = write("own.yaml", "extends: parent.yaml\ntop_k: -3")
    assert decode("profile", "check", own).refused().startswith("error: own.yaml:2: top_k")


def test_an_ollama_request_is_exported_and_imports_as_the_same_profile(write, imported):
    profile = "top_k,model=ollama:tiny,system=Arr,seed=3,stop_strings=x,chat_template_kwargs={enable_thinking: false}"
    profile += f",json_schema={json.dumps(SCHEMA)}"
    request = exported(profile, "ollama", "--request")
    has(request, model="tiny", stream=False, think=False, format=SCHEMA)
    has(request["options"], temperature=1, top_p=1, min_p=0, repeat_penalty=1, num_predict=64, seed=3, stop=["x"])
    [ours] = resolve(profile)
    theirs = imported(request, "ollama")
    assert [key for key, value in ours.changed.items() if theirs[key] != value] == ["strategy"]
    export(profile, "ollama", "-o", "request.json")
    assert json.loads(Path("request.json").read_text()) == request


def test_an_ollama_request_keeps_a_chats_stops_and_sends_raw_text_raw():
    assert "stop" not in exported("greedy", "ollama", "--request")["options"]
    has(exported("greedy,chat=false,prompt=a,prefix=b", "ollama", "--request"), prompt="ab", raw=True, messages=None)
    decode("profile", "export", "greedy,chat_template_kwargs={x: 1}", "--to", "ollama", "--request").refused("take x")
    decode("profile", "export", "greedy", "--to", "textgen", "--request").refused("--request")
