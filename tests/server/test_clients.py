"""Requests in the forms that real clients send, and the notes that say what became of each field."""

import json

import pytest

from decodecli import Workbench
from decodecli.server import protocol
from tests.profiles.porting import exported
from tests.server.conftest import serving
from tests.support import tiny
from tests.support.table import markov, pieces_table, table

MESSAGES = [{"role": "user", "content": "w4"}]
PLAIN = {"model": "greedy", "prompt": "w4", "max_tokens": 3}
CHAT = {"model": "greedy", "messages": MESSAGES, "max_tokens": 3}


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def notes_of(choice):
    return choice["decode"]["notes"]


@pytest.fixture(scope="module")
def endless():
    """A model with no EOS."""
    with serving(table(markov(3, 0), window=200)) as served:
        yield served


@pytest.mark.parametrize(
    ("request_", "fields", "noted"),
    [
        (PLAIN, {"temperature": 0.7, "top_p": 1, "frequency_penalty": 0, "logit_bias": {}}, ["temperature"]),
        (PLAIN | {"model": "beam"}, {"temperature": 0.7, "top_p": 1, "n": 1}, ["temperature"]),
        (PLAIN | {"model": "contrastive"}, {"temperature": 1, "top_k": 0}, ["temperature"]),
        (PLAIN | {"model": "stratified", "seed": 1}, {"temperature": 0}, ["temperature"]),
        (CHAT | {"model": "tiny", "temperature": 0}, {"top_p": 0.9, "top_k": 40}, ["top_p", "top_k"]),
        (CHAT, {"store": True, "service_tier": "flex"}, ["store", "service_tier"]),
        (CHAT, {"prediction": {"type": "content", "content": "w5"}}, ["prediction"]),
        (CHAT, {"num_ctx": 2048, "keep_alive": "5m", "mirostat": 0, "tfs_z": 1}, ["num_ctx", "keep_alive"]),
        (CHAT, {"stop": ""}, ["stop"]),
        (CHAT, {"stop": ["", "none such"]}, ["stop"]),
        (CHAT, {"reasoning_effort": "none"}, ["reasoning_effort", "enable_thinking"]),
        (PLAIN, {"reasoning_effort": "high"}, ["reasoning_effort"]),
        (CHAT, {"max_tokens": 9, "max_completion_tokens": 3, "response_format": {"type": "text"}}, ["max_tokens"]),
        (CHAT, {"store": False, "verbosity": "medium", "tools": [], "metadata": {"run": 1}, "echo": False}, []),
        (CHAT, {"use_beam_search": False, "length_penalty": 1.0, "min_tokens": 0, "ignore_eos": False}, []),
        (CHAT, {"add_generation_prompt": True, "do_sample": False, "num_beams": 1, "best_of": 1}, []),
    ],
    ids=str,
)
def test_a_field_without_effect_is_served_and_noted(served, request_, fields, noted):
    [plain] = served.reply(request_)["choices"]
    [choice] = served.reply(request_ | fields)["choices"]
    assert text_of(choice) == text_of(plain)
    assert len(notes_of(choice)) == len(noted), notes_of(choice)
    assert all(field in note for field, note in zip(noted, notes_of(choice), strict=True))


def test_a_neutral_value_still_overrides_a_strategy_that_uses_it(bench):
    with serving(bench, "beam,name=short,length_penalty=0,stop_strings=x") as served:
        served.reply(PLAIN | {"model": "short", "length_penalty": 1, "stop": ""})
    assert (served.records[0].settings["length_penalty"], served.records[0].settings["stop_strings"]) == (1, ["x"])


def test_reasoning_effort_goes_to_the_chat_template(tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    template = "{{ start }} {{ 'w5' if enable_thinking else 'w6' }} {{ 'w7' if reasoning_effort == 'high' }}"
    tiny.save_tokenizer(folder, chat_template=template)
    with serving(Workbench(folder), "greedy,chat_template_kwargs={start: w9},name=mine") as served:
        for effort in ("none", "high"):
            served.reply(CHAT | {"model": "mine", "reasoning_effort": effort})
    assert [record.prompt_ids for record in served.records] == [[9, 6], [9, 5, 7]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "copies"),
    [
        ({"model": "tiny", "temperature": 0, "n": 2}, 2),
        ({"model": "greedy", "n": 3, "best_of": 4}, 3),
        ({"model": "top_p", "temperature": 0, "n": 2}, 2),
        ({"model": "best_of_n", "temperature": 0}, 1),
    ],
    ids=str,
)
def test_identical_outputs_are_generated_once(served, bench, fields, copies, stream):
    prompts = ["w4", "w5 w6"]
    expected = [output.text for output in bench.generate(prompts, chat=False, max_new_tokens=3) for _ in range(copies)]
    logged = len(served.records)
    answer = served.client.completions.create(prompt=prompts, max_tokens=3, stream=stream, **fields)
    choices = [choice for chunk in (answer if stream else [answer]) for choice in chunk.choices]
    assert ["".join(one.text for one in choices if one.index == at) for at in range(len(expected))] == expected
    assert ["generated once" in one.decode["notes"][0] for one in choices if one.finish_reason] == [True] * 2 * copies
    assert len(served.records) == logged + 2


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [({"model": "top_p", "best_of": 5, "n": 3}, 35), ({"model": "best_of_n"}, 56), ({"model": "greedy", "n": 2}, 14)],
    ids=str,
)
def test_usage_counts_the_discarded_candidates(endless, fields, tokens):
    usage = endless.reply({"prompt": "ab", "max_tokens": 7, "seed": 0} | fields)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (2, tokens, tokens + 2)


@pytest.mark.parametrize(
    ("fields", "tokens", "note"),
    [
        ({"model": "top_p"}, 64, "cut off at 64 tokens, which is the limit of the profile top_p; set max_tokens"),
        ({"model": "tiny"}, 16, "cut off at 16 tokens, which is the default; set max_tokens"),
        ({"max_tokens": 32_768}, 100, "cut off at 100 tokens, which is this server's limit"),
        ({"max_tokens": -1}, 100, "this server's limit"),
        ({"max_tokens": 10**30, "ignore_eos": True}, 100, "this server's limit"),
        ({"max_tokens": 32_768, "prompt": "a" * 150}, 50, "window of 200 tokens is full"),
        ({"max_tokens": 64}, 64, None),
        ({"max_length": 9}, 8, None),
        ({"stop_token_ids": [0, 1, 2]}, 1, None),
    ],
    ids=str,
)
def test_a_reply_says_when_a_limit_that_the_client_did_not_choose_ended_it(endless, monkeypatch, fields, tokens, note):
    monkeypatch.setattr(protocol, "MAX_NEW_TOKENS", 100)
    reply = endless.reply({"model": "greedy", "prompt": "a", "seed": 0} | fields)
    notes = notes_of(reply["choices"][0])
    assert reply["usage"]["completion_tokens"] == tokens
    assert note in notes[0] if note else notes == []


@pytest.mark.parametrize(
    "profile",
    [
        "greedy",
        "min_p,top_k=9,min_new_tokens=5,repetition_penalty=1.2,presence_penalty=0.5",
        "top_p,num_return_sequences=2,stop_strings=w1,stop_token_ids=[7],logit_bias={5: 2},bad_words=[w6]",
        "top_k,system=w8,prefix=w5,prompt=w4,skip_special_tokens=false,tools=[{type: function, function: {}}]",
        "top_k,chat=false,prompt=w4",
    ],
)
def test_an_export_to_vllm_gives_the_profiles_own_outputs(served, bench, profile):
    profile += ",seed=3,max_new_tokens=12"
    body = exported(profile, "vllm")
    choices = served.reply(body if "messages" in body else body | {"prompt": "w4"})["choices"]
    expected = bench.generate("w4", profile, chat="messages" in body)
    assert list(map(text_of, choices)) == [output.text for output in expected]


@pytest.mark.parametrize("constraint", ["choices=[ab, ba]", "regex=ab|ba", 'grammar=root ::= "ab" | "ba"'])
def test_vllms_constraints_are_enforced(constraint):
    chain = markov(3, 0)
    bench = table(chain, eos=[2], letters=pieces_table(["a", "b", "</s>"], chain, special=[2])._model.tokenizer)
    with serving(bench) as served:
        reply = served.reply(exported(f"sample,seed=0,num_return_sequences=20,{constraint}", "vllm") | {"prompt": "a"})
    assert set(map(text_of, reply["choices"])) == {"ab", "ba"}


def test_an_order_that_differs_from_vllms_is_noted(served):
    body = PLAIN | {"model": "sample", "top_p": 0.9, "min_p": 0.1}
    [note] = notes_of(served.reply(body)["choices"][0])
    order = json.loads(note[note.index("[") :])
    assert notes_of(served.reply(body | {"order": order})["choices"][0]) == []
    assert order == ["temperature", "min_p"]


def test_a_request_for_no_tokens_gets_its_notes_too(served):
    [choice] = served.reply(PLAIN | {"max_tokens": 0, "echo": True, "store": True})["choices"]
    assert (choice["text"], notes_of(choice)) == ("w4", ["store has no effect in decode"])
