"""A typed error decides the response's status, code and param, and its hints are worded for a client."""

import json
import time

import pytest

import decodecli
from decodecli.errors import Option, PoolFull
from decodecli.server import listening
from decodecli.server.protocol import APIError
from tests.server.conftest import serving, until
from tests.support.table import markov, table

CHAIN = markov(3, 0)
REQUEST = {"model": "greedy", "prompt": "a", "max_tokens": 4}


def failure(served, body):
    status, text, _ = served.post(body)
    return status, json.loads(text)["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_has_openais_code_and_no_hint_about_truncating(stream):
    with serving(table(CHAIN, window=4)) as served:
        status, error = failure(served, REQUEST | {"prompt": "a" * 5, "stream": stream})
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert error["param"] == "prompt"
    assert error["message"] == "the prompt has 5 tokens, but the model's window holds 4; shorten it"


@pytest.mark.parametrize(
    ("fields", "param", "start"),
    [
        ({"model": "top_p", "top_p": 2}, "top_p", "top_p: should be"),
        ({"typical_p": 0.7}, "typical_p", "strategy greedy would ignore typical_p"),
        ({"temperature": "hot"}, "temperature", "temperature: should be"),
        ({"max_tokens": -2}, "max_tokens", "max_tokens: max_new_tokens: should be"),
        ({"stop": [3]}, "stop", "stop: stop_strings: should be"),
        ({"model": "beam", "n": 5}, "n", "n: "),
        ({"model": "best_of_n", "n": 9}, "n", "n: 9 outputs cannot be returned"),
        ({"model": "top_p", "n": 3, "best_of": 2}, "best_of", "best_of should be at least n"),
        ({"min_tokens": 5}, "min_tokens", "min_tokens: min_new_tokens is 5"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "structured_outputs: regex is not valid"),
        ({"response_format": {"type": "json_object"}}, "response_format", "response_format: json_schema needs an EOS"),
        ({"prefix": "aaaaa"}, "max_tokens", "max_tokens: the prefix has 5 tokens"),
        ({"prompt": [9]}, "prompt", "the prompt: token id 9"),
        ({"suppress_tokens": [9]}, "suppress_tokens", "suppress_tokens"),  # Only the model can refuse this one.
    ],
)
def test_a_bad_setting_names_its_key_and_no_place_on_the_server(fields, param, start):
    with serving(table(CHAIN)) as served:
        status, error = failure(served, REQUEST | fields)
    assert (status, error["param"], error["message"][: len(start)]) == (400, param, start)


@pytest.mark.parametrize(
    ("raised", "status", "ending"),
    [
        (MemoryError(), 503, "out of memory; lower max_new_tokens"),
        (PoolFull(), 503, "pool is full; lower max_new_tokens"),
        (RuntimeError("a bad kernel"), 500, "the model failed: a bad kernel"),
        (KeyError("a secret"), 500, "its standard error says why"),
    ],
)
def test_a_failed_forward_pass_is_the_servers_fault_and_the_server_lives_on(raised, status, ending):
    def logits(tokens):
        if tokens == (1,):
            raise raised
        return CHAIN[tokens[-1]]

    with serving(table(logits)) as served:
        found, error = failure(served, REQUEST | {"prompt": "b"})
        assert (found, error["type"], error["message"][-len(ending) :]) == (status, "server_error", ending)
        assert served.post(REQUEST)[0] == 200


def test_a_request_that_could_never_fit_is_the_clients_fault(chat_model):
    with serving(decodecli.Workbench(chat_model, runner="fast", pool_size=20_000)) as served:
        status, error = failure(served, REQUEST | {"prompt": "w4 " * 100})
    assert (status, "pool_size" in error["message"]) == (400, False)
    assert error["message"].endswith("MB; shorten the prompt")


def test_a_hint_keeps_only_the_options_that_a_request_can_set():
    options = [Option("use {}", *one) for one in (("chat", False), ("pool_size",), ("seed", 1), ("top_k",))]
    assert str(APIError.from_error(decodecli.DecodeError("no", *options))) == 'no; use "seed": 1, or use top_k'


def test_a_request_that_outlasts_the_grace_period_gets_503(monkeypatch):
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 1)
    with serving(table(CHAIN), "greedy,name=long,max_new_tokens=1000000") as served:
        connection = served.send({"model": "long", "prompt": "a"})
        until(lambda: served.bench.usage.passes > 10)
        signalled = time.monotonic()
        served.server.handle_exit(0, None)
        assert (connection.getresponse().status, time.monotonic() - signalled >= 1) == (503, True)
        connection.close()
    assert served.records == []
