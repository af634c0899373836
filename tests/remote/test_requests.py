"""What is sent to each engine, and what becomes of its reply."""

import json

import pytest

import decodecli
from decodecli import DecodeError, Workbench
from tests.profiles.porting import exported, has
from tests.remote.conftest import Raw, answer, entry
from tests.server.conftest import serving
from tests.support import tiny
from tests.support.command import decode

ENGINES = ["llama.cpp", "vllm", "ollama", "openai"]
USER = {"role": "user", "content": "Hi"}


def one(mock, prompt="Hi", profile="greedy", **keys):
    [output] = Workbench(mock.url).generate([prompt], profile, **keys)
    return output


@pytest.mark.parametrize("engine", ENGINES)
def test_the_engine_is_detected_and_named_unless_it_is_given(serve, engine):
    mock = serve(engine)
    result = decode("run", "Hi", "-m", mock.url)
    assert (result.status, result.out) == (0, "A grey heron\n")
    assert result.err.count(f"(engine {engine})") == 1
    assert "(engine" not in decode("run", "Hi", "-m", mock.url, "--engine", engine).err
    assert "leaving" not in result.err


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm", "openai"])
def test_a_request_has_every_field_of_the_export(serve, engine):
    mock = serve(engine)
    profile = "top_p,presence_penalty=0.5,stop_strings=x" + (",count_prompt=true" if engine == "llama.cpp" else "")
    one(mock, "Hi", profile)
    fields = {name: value for name, value in exported(profile, engine).items() if name != "messages"}
    has(mock.requests[0], **fields, model="tiny", messages=[USER], stream=False)


def test_ollama_gets_its_own_route_with_every_default_off(serve):
    mock = serve("ollama")
    one(mock, "Hi", "sample", stop_strings=["x"])
    one(mock, "Hi", "greedy", chat=False)
    chat, raw = mock.requests
    assert [path for path, body, _ in mock.seen if body in (chat, raw)] == ["/api/chat", "/api/generate"]
    off = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1, "repeat_penalty": 1, "presence_penalty": 0}
    has(chat["options"], **off, temperature=1, stop=["x", "<|im_end|>"])
    has(raw["options"], **off, temperature=0, stop=[])
    has(raw, raw=True, prompt="Hi", truncate=False, shift=False)


def test_the_flags_of_llama_cpps_server_are_turned_off_or_refused(serve):
    mock = serve()
    one(mock)
    assert (mock.requests[0]["ignore_eos"], len(mock.requests[0]["stop"])) == (False, 1)
    mock.grammar = 'root ::= "x"'
    decode("run", "Hi", "-m", mock.url).refused("started with a grammar", "--lossy")
    assert one(mock, choices=["a"]).error is None


@pytest.mark.parametrize(
    ("engine", "profile", "key"),
    [
        ("llama.cpp", "beam", "strategy"),
        ("llama.cpp", "greedy,regex=a+", "regex"),
        ("llama.cpp", "greedy,chat=false,thinking_budget=5", "thinking_budget"),
        ("llama.cpp", "greedy,thinking_budget=5,stop_strings=x", "think_first"),
        ("vllm", "greedy,prefix=a,choices=[ab]", "prefix"),
        ("ollama", "top_p,temperature=0.7", "order"),
        ("ollama", "greedy,prefix=Well", "prefix"),
        ("ollama", "greedy,tools=[{name: f}]", "tools"),
        ("ollama", "greedy,chat_template_kwargs={enable_thinking: true}", "chat_template_kwargs"),
        ("openai", "top_k", "top_k"),
        ("openai", "greedy,prefix=Well", "prefix"),
        ("openai", "greedy,chat=false,json_schema={type: object}", "json_schema"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error_before_any_request(serve, write, engine, profile, key):
    mock = serve(engine)
    command = "compare", "Hi", "-p", "greedy,name=first", "-p", profile, "-m", mock.url, "-o", "out.jsonl"
    decode(*command).refused(key, "--lossy")
    assert mock.requests == []
    result = decode(*command, "--lossy")
    first, second = decodecli.load("out.jsonl")
    assert (result.status, "left_out" in first.runtime, key in second.runtime["left_out"]) == (0, False, True)
    assert f": {key} (" in result.err
    assert "left_out" in decode("show", "out.jsonl").out
    assert "Well" not in json.dumps(mock.requests)


def test_a_prompts_own_setting_that_cannot_be_honoured_fails_that_prompt(serve):
    prompts = [[USER, {"role": "assistant", "content": "Well"}], [5, 6], "Hi"]
    continued, ids, plain = Workbench(serve("ollama").url).generate(prompts)
    assert ("prefix" in continued.error, "token ids" in ids.error, plain.error) == (True, True, None)


def test_chats_raw_text_ids_and_prefixes(serve):
    mock = serve("vllm")
    output = one(mock, system="Arr", prefix="Well: ", tools=[{"name": "f"}], chat_template_kwargs={"x": 1})
    roles = [message["role"] for message in mock.requests[0]["messages"]]
    assert (roles, output.text, output.logprob) == (["system", "user", "assistant"], "Well: A grey heron", None)
    has(mock.requests[0], continue_final_message=True, tool_choice="none", chat_template_kwargs={"x": 1})
    assert one(mock, chat=False, prefix="!").settings["chat"] is False
    assert one(mock, [5, 6]).prompt_ids == [5, 6]
    assert [body["prompt"] for body in mock.requests[1:]] == ["Hi!", [5, 6]]
    assert "empty" in one(mock, "", chat=False).error


@pytest.mark.parametrize("content", ["Well, yes", " yes"])
def test_the_prefix_is_in_the_text_once_whether_or_not_llama_cpp_repeats_it(serve, content):
    mock = serve()
    mock.intercept = answer({"content": content}, [entry(" yes", id=4)])
    assert [(token.text, token.forced) for token in one(mock, prefix="Well,").tokens] == [("Well,", 1), (" yes", 0)]


def test_each_prompt_and_sample_has_a_seed_of_its_own_that_profiles_and_runs_share(serve):
    mock = serve("vllm")

    def seeds(**keys):
        outputs = list(Workbench(mock.url).generate(["a", "b"], ["top_p", "top_k"], num_return_sequences=2, **keys))
        assert [(one.id, one.profile, one.index, one.sample) for one in outputs] == [
            (prompt, profile, index, index) for prompt in "12" for profile in ("top_p", "top_k") for index in (0, 1)
        ]
        return [output.extra["request"]["seed"] for output in outputs]

    first = seeds(seed=1)
    assert sorted(first) == sorted(body["seed"] for body in mock.requests)
    assert (len(set(first)), first[:2], seeds(seed=1)) == (4, first[2:4], first)
    assert not set(first) & {*seeds(seed=2), *seeds()}
    assert {body["n"] for body in mock.requests} == {1}


def test_select_ranks_a_servers_samples(serve):
    mock = serve("openai")
    texts = iter(["7", "8", "8"] * 2)
    mock.write = lambda body: next(texts)
    output = one(mock, "Hi", "sample", num_return_sequences=3, select="vote")
    assert (output.text, output.score, output.extra["spent_tokens"], output.timing.rows) == ("8", 2 / 3, 6, None)
    mock.gives_logprobs = False
    assert "log-probabilities" in one(mock, "Hi", "sample", num_return_sequences=3, select="logprob").error


@pytest.mark.parametrize(
    ("engine", "token_ids", "prompt_ids", "logprob"),
    [("llama.cpp", [1, 5, 6, 0], [8], -2), ("vllm", [1, 5, 6, 10], [7, 8], -2), ("ollama", None, None, -1.5)],
)
def test_a_record_has_what_the_server_gives_and_null_for_the_rest(serve, engine, token_ids, prompt_ids, logprob):
    output = one(serve(engine))
    record = output.to_dict()
    has(record, text="A grey heron", token_ids=token_ids, prompt_ids=prompt_ids, logprob=logprob, finish_reason="eos")
    has(record["tokens"][1], text=" grey", logprob=-0.5, rank=1, entropy=None, kept=None, final_logprob=None)
    has(record["runtime"], runner="remote", backend=engine, dtype=None, device=None)
    has(record["timing"], rows=None, first_token_seconds=None)
    assert output.length == 4


def test_a_server_that_refuses_logprobs_is_asked_without(serve, write):
    mock = serve("openai")
    mock.gives_logprobs = False
    mock.intercept = lambda body, _: "logprobs" in body and Raw(400, {"error": {"message": "logprobs: unsupported"}})
    assert decode("run", "Hi", "-m", mock.url, "-o", "out.jsonl").status == 0
    [output] = decodecli.load("out.jsonl")
    has(output.to_dict(), text="A grey heron", tokens=None, token_ids=None, logprob=None)


@pytest.mark.parametrize(
    ("content", "listed", "texts"),
    [
        (" Par", [" Paris"], [" Par"]),  # A stop string has cut a token.
        (" of th", [" of"], [" of", " th"]),  # llama.cpp leaves out the token that holds the stop.
        ("{}", ["```json", "{", "}", "```", ""], ["", "{", "}", "", ""]),  # llama.cpp removes a code fence.
        ("Hi there", [" Hi"], ["Hi", " there"]),
        ("Hello", ["something", " else"], ["Hello"]),
    ],
)
def test_the_tokens_texts_always_join_to_the_text(serve, content, listed, texts):
    mock = serve()
    mock.intercept = answer({"content": content}, list(map(entry, listed)))
    output = one(mock)
    assert [token.text for token in output.tokens] == texts
    assert (output.logprob is None) == (content in (" of th", "Hi there", "Hello"))


def test_a_character_belongs_to_the_token_that_completes_it_and_a_placeholder_is_no_logprob(serve):
    mock = serve("openai")
    mock.intercept = answer({"content": "é"}, [entry("\\xc3", bytes=[0xC3]), entry("\\xa9", -9999.0, bytes=[0xA9])])
    assert [(token.text, token.logprob) for token in one(mock).tokens] == [("", -0.5), ("é", None)]


def test_the_bytes_that_ollama_replaces_are_restored(serve):
    mock = serve("ollama")
    listed = list(map(entry, ["a", " \ufffd\ufffd", "\ufffd", "\ufffd", "b"]))
    mock.intercept = lambda *_: {"message": {"content": "a 🙂b"}, "done_reason": "stop", "logprobs": listed}
    output = one(mock)
    assert ([token.text for token in output.tokens], output.logprob) == (["a", " ", "", "🙂", "b"], -2.5)


def test_ids_are_null_if_the_server_has_left_tokens_out(serve):
    mock = serve()  # llama.cpp lists only the last of the tokens that spell one character.
    mock.intercept = answer({"content": "🙂"}, [entry("🙂", id=220)], "length", usage={"completion_tokens": 3})
    output = one(mock, max_new_tokens=3)
    assert (output.token_ids, output.tokens[0].id, output.length) == (None, 220, 3)


def test_finish_reasons(serve):
    mock = serve()
    assert one(mock, stop_strings=["x"]).finish_reason == "eos"
    assert one(mock, max_new_tokens=2).finish_reason == "length"
    assert one(mock, max_new_tokens=2, choices=["a"]).extra["cut_short"] is True
    mock.intercept = answer({"content": "a"}, [entry("a")])
    assert one(mock, stop_strings=["x"]).finish_reason == "stop"
    mock.intercept = answer({"content": "a"}, None, "length", usage={"completion_tokens": 1})
    assert one(mock).finish_reason == "context"
    mock.intercept = answer({"content": "a"}, None, "content_filter")
    assert "content_filter" in one(mock).error


THOUGHT = ["<think>", "Say", " 7", "</think>", "\n\n", "8"]


@pytest.mark.parametrize(
    ("message", "listed", "count"),
    [
        ({"reasoning_content": "Say 7", "content": "8"}, THOUGHT, 2),
        ({"reasoning": "Say 7", "content": "8"}, ["8"], None),
        ({"reasoning_content": "Say 7", "content": "8"}, ["<|analysis|>", "Say", " 7", "<|final|>", "8"], 2),
        ({"reasoning_content": "Say 7", "content": "8"}, [], None),
        ({"content": "".join(THOUGHT)}, THOUGHT, 2),
        ({"content": "Say 7</think>8"}, [], None),
    ],
)
def test_a_thought_is_split_off_and_the_answer_is_graded(serve, write, message, listed, count):
    mock = serve("openai")
    mock.intercept = answer(message, list(map(entry, listed)))
    output = one(mock, {"prompt": "Hi", "reference": "8"})
    has(output.extra, thinking="Say 7", thinking_tokens=count, thinking_finished=True)
    assert (output.answer.strip(), "Say 7" in output.text, output.text[-1]) == ("8", True, "8")
    path = write("out.jsonl", json.dumps(output.to_dict()))
    [row, _] = decodecli.report(path, grade="exact").profiles
    assert row.metrics["accuracy"].value == 100
    assert ("thought for 2 tokens" in decode("show", path).out) == (count == 2)


def test_ollamas_thought_and_one_that_never_ends(serve):
    mock = serve("ollama")
    mock.intercept = lambda body, _: {"message": {"content": "", "thinking": "Hmm 8"}, "done_reason": "length"}
    has(one(mock).extra, thinking="Hmm 8", after_thinking="", thinking_finished=False)


def test_a_tool_call_is_kept(serve):
    mock = serve()
    calls = [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]
    mock.intercept = answer({"content": None, "tool_calls": calls}, None, "tool_calls")
    output = one(mock, tools=[{"name": "f"}])
    assert (output.extra["tool_calls"], json.loads(output.text), output.finish_reason) == (calls, calls, "eos")


def test_the_model_is_needed_only_if_there_are_several_and_must_exist(serve):
    mock = serve("ollama")
    mock.models = ["a:latest", "b:1b"]
    decode("run", "Hi", "-m", mock.url).refused("a:latest | b:1b", "#a:latest")
    decode("run", "Hi", "-m", f"{mock.url}#c").refused("no model 'c'")
    assert Workbench(f"{mock.url}#a").runtime["served_model"] == "a:latest"
    assert Workbench(f"{mock.url.removesuffix('/v1')}/#b:1b").runtime["quantization"] == "Q8_0"


def test_an_option_for_the_other_kind_of_model_is_refused(serve, model):
    url = serve().url
    decode("run", "Hi", "-m", url, "--dtype", "float16").refused("local model", "--dtype")
    decode("run", "w4", "-m", model, "--concurrency", 2).refused("server", "--concurrency")
    decode("run", "Hi", "-m", url, "--request-timeout", 0).refused("above 0")
    for arguments in ({"device": "cpu"}, {"engine": "tgi"}, {"concurrency": 0}):
        with pytest.raises(DecodeError, match=next(iter(arguments))):
            Workbench(url, **arguments)


def test_a_chat_that_the_template_refuses_does_not_turn_later_prompts_into_raw_text(serve):
    mock = serve("vllm")
    refusal = Raw(400, {"message": "the chat template needs roles that alternate"})
    mock.intercept = lambda body, _: len(body.get("messages", ())) > 1 and refusal
    refused, plain = Workbench(mock.url, concurrency=1).generate([[USER, USER], "Hi"])
    assert ("alternate" in refused.error, plain.settings["chat"]) == (True, True)


def test_our_own_server_gives_the_local_text_and_logprobs():
    bench = tiny.tiny_bench("gpt2")
    [local] = bench.generate("w4 w5", max_new_tokens=6)
    with serving(tiny.tiny_bench("gpt2")) as served:  # The model has no chat template, which a refusal reveals.
        [remote] = Workbench(f"http://127.0.0.1:{served.port}/v1#tiny").generate("w4 w5", max_new_tokens=6)
    assert (remote.text, remote.finish_reason, remote.settings["chat"]) == (local.text, local.finish_reason, False)
    assert remote.logprob == pytest.approx(local.logprob)
