"""Chat requests and Modelfiles, which hold some of the prompt as well as the settings."""

import json

import pytest

from tests.profiles.porting import export, exported, has
from tests.support.command import decode

PIRATE = "top_p,prompt=Hi,system=Be a pirate.,prefix=Arr"
MESSAGES = [
    {"role": "system", "content": "Be a pirate."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Arr"},
]


def test_an_openai_request():
    profile = "top_p,model=m,prompt=Hi,temperature=0.7,presence_penalty=0.5,stop_strings=x,seed=3"
    assert exported(f"{profile},logit_bias={{5: 2}},suppress_tokens=[7],bad_words=[[8]]", "openai") == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0.7,
        "top_p": 0.9,
        "frequency_penalty": 0,
        "presence_penalty": 0.5,
        "n": 1,
        "max_tokens": 64,
        "stop": ["x"],
        "seed": 3,
        "logit_bias": {"5": 2, "7": -100, "8": -100},
    }
    has(exported("greedy", "openai"), temperature=0, top_p=1, stop=None)


def test_a_request_without_a_prompt_says_so():
    result = export("greedy,prompt=null", "openai")
    has(json.loads(result.out), messages=[{"role": "user", "content": ""}])
    assert "put your prompt there" in result.err


def test_openai_is_warned_to_begin_a_new_turn():
    result = export(PIRATE, "openai")
    has(json.loads(result.out), messages=MESSAGES, continue_final_message=None)
    assert "begin a new turn" in result.err


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
def test_system_and_prefix_go_there_and_back(imported, engine):
    request = exported(PIRATE, engine)
    has(request, messages=MESSAGES, continue_final_message=True, add_generation_prompt=False)
    has(imported(request, engine), system="Be a pirate.", prefix="Arr")
    has(exported("top_p,prompt=Once,chat=false,prefix= upon", engine), prompt="Once upon", messages=None)
    has(exported("top_p", engine), prompt=None, messages=None)


def test_only_llama_cpp_continues_a_message_unasked(imported):
    has(imported({"messages": MESSAGES}, "llama.cpp"), prefix="Arr")
    has(imported({"messages": MESSAGES}, "vllm"), prefix=None)


def test_a_modelfile_switches_ollamas_defaults_off():
    assert export("sample,model=llama3.2:1b", "ollama").out.splitlines() == [
        "FROM llama3.2:1b",
        "PARAMETER temperature 1.0",
        "PARAMETER top_k 0",
        "PARAMETER top_p 1.0",
        "PARAMETER min_p 0.0",
        "PARAMETER repeat_last_n 0",
        "PARAMETER repeat_penalty 1.0",
        "PARAMETER frequency_penalty 0.0",
        "PARAMETER presence_penalty 0.0",
        "PARAMETER num_predict 64",
    ]


@pytest.mark.parametrize(
    ("profile", "text"),
    [
        ("greedy", "FROM ./model.gguf\nPARAMETER temperature 0.0\n"),
        ("greedy,model=my models/a.gguf", 'FROM """my models/a.gguf"""\n'),
        ("greedy,repetition_penalty=1.2", "PARAMETER repeat_last_n 1000000\nPARAMETER repeat_penalty 1.2\n"),
        ("top_p,temperature=0", "PARAMETER temperature 0.0\n"),
        ("top_p,temperature=0.7,order=[top_p,temperature],seed=5", "PARAMETER seed 5\n"),
        (r'greedy,stop_strings=["\n\n", " a"]', 'PARAMETER stop """\n\n"""\nPARAMETER stop """ a"""\n'),
        (r'greedy,system="Say \"é\"\nFROM here"', 'SYSTEM """Say "é"\nFROM here"""\n'),
        ("greedy,chat=false", 'TEMPLATE """{{ .Prompt }}"""\n'),
        ("greedy,chat=false,prefix=a{{b", 'TEMPLATE """{{ .Prompt }}a{{ "{{" }}b"""\n'),
    ],
)
def test_a_modelfile_holds(profile, text):
    assert text in export(profile, "ollama").out


@pytest.mark.parametrize("key", ["system", "stop_strings", "model"])
@pytest.mark.parametrize("text", ['a"""\nFROM other', 'a""" \rFROM other', "other\u200d", "other\x1b[2J"])
def test_text_that_a_modelfile_cannot_hold_is_refused(write, key, text):
    profile = write("odd.yaml", f"strategy: greedy\n{key}: {json.dumps(text)}")
    decode("profile", "export", profile, "--to", "ollama").refused(key, "Modelfile", "--lossy")
    assert "other" not in export(profile, "ollama", "--lossy").out


TOOLS = [{"type": "function", "function": {"name": "weather"}}]
VALUES = {
    "tools": TOOLS,
    "chat_template_kwargs": {"enable_thinking": False},
    "skip_special_tokens": False,
    "src_lang": "fra_Latn",
    "tgt_lang": "deu_Latn",
}
CARRIED = {
    "vllm": {"tools", "chat_template_kwargs", "skip_special_tokens"},
    "llama.cpp": {"tools", "chat_template_kwargs"},
    "openai": {"tools"},
}


@pytest.mark.parametrize("engine", ["transformers", "llama.cpp", "vllm", "textgen", "openai", "ollama"])
@pytest.mark.parametrize("key", VALUES)
def test_a_key_of_the_prompt_or_text_is_carried_or_named(write, imported, engine, key):
    profile = write("mine.yaml", json.dumps({"strategy": "greedy", key: VALUES[key]}))
    if key not in CARRIED.get(engine, ()):
        decode("profile", "export", profile, "--to", engine).refused(key, "--lossy")
        return
    request = exported(profile, engine)
    assert request[key] == VALUES[key]
    assert imported(request, engine)[key] == VALUES[key]


def test_a_bare_function_is_wrapped_for_a_server():
    has(exported("greedy,tools=[{name: weather}]", "vllm"), tools=TOOLS)


def test_a_choice_of_tool_that_constrains_is_named(write, imported):
    has(imported({"tools": TOOLS, "tool_choice": "auto"}, "vllm"), tools=TOOLS)
    request = write("request.json", json.dumps({"tools": TOOLS, "tool_choice": "required"}))
    decode("profile", "import", request, "--from", "vllm").refused("tool_choice")


def test_tools_beside_raw_text_are_refused():
    decode("profile", "export", "greedy,chat=false,tools=[{name: a}]", "--to", "vllm").refused("tools needs the chat")
