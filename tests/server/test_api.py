"""The real `openai` client against the server. Its answers must equal the workbench's, and fit its own types."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from openai.types.completion_create_params import CompletionCreateParamsBase

import decodecli
from decodecli.profiles.files import MAIN_SIX
from tests.server.conftest import serving
from tests.support import tiny
from tests.support.table import markov, pieces_table, table

MESSAGES = [{"role": "user", "content": "w4 w5"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("profile", [*MAIN_SIX, "best_of_n", "dola", "speculative"])
def test_both_routes_equal_generate(served, bench, profile, stream):
    asked = {"model": profile, "seed": 3, "max_tokens": 12, "stream": stream}
    keys = {"seed": 3, "max_new_tokens": 12}
    [plain] = bench.generate("w4 w5", profile, chat=False, **keys)
    [chat] = bench.generate(MESSAGES, profile, **keys)
    completion = served.client.completions.create(prompt="w4 w5", **asked)
    answer = served.client.chat.completions.create(messages=MESSAGES, **asked)
    if stream:
        chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in answer]
        texts = "".join(chunk.choices[0].text for chunk in completion), "".join(one.delta.content for one in chunks)
        assert (chunks[0].delta.role, [bool(one.finish_reason) for one in chunks].index(True)) == (
            "assistant",
            len(chunks) - 1,
        )
    else:
        [choice] = ChatCompletion.model_validate(answer.to_dict()).choices
        texts = Completion.model_validate(completion.to_dict()).choices[0].text, choice.message.content
        generated = chat.extra["spent_tokens"] if profile == "best_of_n" else len(chat.tokens)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(chat.prompt_ids), generated)
    assert texts == (plain.text, chat.text)
    assert served.records[-1].token_ids in (plain.token_ids, chat.token_ids)


def test_the_models_are_the_profiles(served):
    names = [Model.model_validate(model.to_dict()).id for model in served.client.models.list()]
    assert (names[:2], set(MAIN_SIX) < set(names), "contrastive_decoding" in names) == (["tiny", "mine"], True, False)
    assert served.client.models.retrieve("beam").id == "beam"
    with pytest.raises(openai.NotFoundError, match="needs models of its own"):
        served.client.completions.create(model="contrastive_decoding", prompt="w4")


@pytest.mark.parametrize(
    ("fields", "path", "prompt"),
    [
        (CompletionCreateParamsBase, "/v1/completions", {"prompt": "w4"}),
        (completion_create_params.CompletionCreateParamsBase, "/v1/chat/completions", {"messages": MESSAGES}),
    ],
)
def test_every_field_of_the_client_is_handled_or_refused(served, fields, path, prompt):
    def is_unknown(field):
        return "unknown_parameter" in served.post({"model": "greedy", "max_tokens": 1, **prompt, field: "w4"}, path)[1]

    assert list(filter(is_unknown, [*fields.__annotations__, "invented"])) == ["invented"]


def test_the_models_own_name_has_openais_defaults(served, bench):
    def text(**fields):
        return served.client.completions.create(model="tiny", prompt="w4", seed=1, **fields).choices[0].text

    def expected(profile):
        return next(bench.generate("w4", {"strategy": profile}, chat=False, seed=1, max_new_tokens=16)).text

    assert (text(), text(temperature=0, top_p=1)) == (expected("sample"), expected("greedy"))


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_samples_with_a_stop(served, bench, stream):
    prompts = ["w4", [5, 6]]
    expected = list(bench.generate(prompts, "top_p", chat=False, seed=1, num_return_sequences=3, stop_strings=["1 w"]))
    fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = served.client.completions.create(model="top_p", prompt=prompts, seed=1, n=3, stop="1 w", **fields)
    chunks = list(answer) if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(one.text for one in choices if one.index == at) for at in range(6)] == [
        one.text for one in expected
    ]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (
        3,
        sum(len(one.tokens) for one in expected),
    )


@pytest.mark.parametrize("prompt", ["w4 w5 w6 w7", [4, 5, 6, 7]])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(served, prompt, max_tokens):
    fields = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    [choice] = served.client.completions.create(model="tiny", **fields).choices
    found = choice.logprobs
    assert (found.tokens[:4], found.text_offset[:4]) == (["w4", " w5", " w6", " w7"], [0, 2, 5, 8])
    assert (len(found.tokens), "".join(found.tokens)) == (4 + max_tokens, choice.text)
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[1:4] == pytest.approx(
        tiny.teacher_forced(tiny.reference("llama"), [4], [5, 6, 7]), abs=1e-3
    )
    assert all(
        top[token] == own and len(top) in (2, 3)
        for token, own, top in zip(found.tokens[1:], found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
    )


def test_a_chats_logprobs_are_the_same_streamed_or_not(served, bench):
    fields = {"model": "greedy", "messages": MESSAGES, "max_tokens": 5, "logprobs": True, "top_logprobs": 4}
    whole = (
        ChatCompletion.model_validate(served.client.chat.completions.create(**fields).to_dict())
        .choices[0]
        .logprobs.content
    )
    chunks = served.client.chat.completions.create(stream=True, **fields)
    assert [one.to_dict() for chunk in chunks for one in chunk.choices[0].logprobs.content] == [
        one.to_dict() for one in whole
    ]
    [output] = bench.generate(MESSAGES, max_new_tokens=5)
    assert [(one.token, one.logprob, len(one.top_logprobs)) for one in whole] == [
        (one.text, one.logprob, 4) for one in output.tokens if one.text
    ]


def test_the_next_turn_of_a_chat_hits_the_prefix_cache(served):
    first = served.client.chat.completions.create(
        model="greedy", messages=[{"role": "user", "content": "w40 w41"}], max_tokens=6
    )
    more = [
        {"role": "user", "content": "w40 w41"},
        first.choices[0].message.to_dict(),
        {"role": "user", "content": "w7"},
    ]
    second = served.client.chat.completions.create(model="greedy", messages=more, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_response_format_goes_through_the_constraint():
    texts = ["a", "{", "}", '"', ": ", "x", "true", "false", " ", ":", "</s>"]
    bench = table(markov(11, 0), eos=[10], letters=pieces_table(texts, markov(11, 0), special=[10])._model.tokenizer)
    schema = {
        "type": "object",
        "properties": {"x": {"type": "boolean"}},
        "required": ["x"],
        "additionalProperties": False,
    }
    with serving(bench) as served:
        fields = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
        }
        answer = served.client.completions.create(model="top_p", prompt="a", seed=0, extra_body=fields)
    assert json.loads(answer.choices[0].text) in ({"x": True}, {"x": False})


def test_a_stream_sends_nothing_that_a_ban_takes_back():
    bench = table([0.0] * 5)
    keys = {"banned_strings": ["aba", "cc", "bc"], "seed": 2}
    [expected] = table([0.0] * 5).generate("a", "sample", **keys)
    assert any("taken_back" in token.terms for token in expected.tokens)
    with serving(bench) as served:
        chunks = list(served.client.completions.create(model="sample", prompt="a", stream=True, extra_body=keys))
    assert ("".join(chunk.choices[0].text for chunk in chunks), len(chunks) > 5) == (expected.text, True)


def test_clients_at_once_share_passes_and_get_what_each_would_alone(chat_model, bench):
    keys = {"min_new_tokens": 100, "seed": 1}
    with serving(decodecli.Workbench(chat_model)) as served, ThreadPoolExecutor(8) as pool:

        def ask(word):
            return served.client.completions.create(model="top_p", prompt=f"w{word}", max_tokens=100, extra_body=keys)

        texts = [answer.choices[0].text for answer in pool.map(ask, range(10, 18))]
        assert served.bench.usage.passes < 700
    alone = (
        next(bench.generate(f"w{word}", "top_p", chat=False, max_new_tokens=100, **keys)) for word in range(10, 18)
    )
    assert texts == [output.text for output in alone]
