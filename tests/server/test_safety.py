"""The requests that the server refuses, and the failures that it survives."""

import json
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openai.types import ErrorObject

import decodecli
from decodecli.files import text
from decodecli.profiles import catalog
from decodecli.server import admission
from tests.server.conftest import Served, serving, until
from tests.support.command import decode, start
from tests.support.table import markov, table

PLAIN = {"model": "greedy", "prompt": "w4", "max_tokens": 2}
CHAT = {"model": "greedy", "messages": [{"role": "user", "content": "w4"}], "max_tokens": 2}


def refusal(result):
    status, body, _ = result
    return status, ErrorObject.model_validate(json.loads(body)["error"]).message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"suffix": "x"}, "suffix is not supported"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"xtc_probability": 1}, "would ignore xtc_probability"),
        ({"do_sample": True}, "would ignore do_sample"),
        ({"use_beam_search": True}, "use_beam_search is not supported; leave it out, or set it to false"),
        ({"use_beam_search": 0}, "use_beam_search is not supported"),
        ({"include_stop_str_in_output": True}, "not supported"),
        ({"prompt_logprobs": 1}, "not supported"),
        ({"verbosity": "low"}, "not supported"),
        ({"continue_final_message": True}, "not supported"),
        ({"ignore_eos": True, "stop": "w5"}, "ignore_eos is not supported"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag is not supported"),
        ({"structured_outputs": {"json": "schema.json"}}, "cannot name a file"),
        ({"response_format": {"type": "json_schema"}}, "response_format should be"),
        ({"model": "top_p", "top_p": 2}, "top_p"),
        ({"n": 0}, "n: "),
        ({"n": 999}, "n: "),
        ({"user": "x" * 70_000}, "longer than"),
        ({"max_new_tokens": 3}, "both set max_new_tokens"),
        ({"model": "beam", "num_beams": 65}, "limit of 64"),
        ({"model": "top_p", "prompt": ["w4"] * 65, "n": 2}, "limit of 128"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": []}, "prompt should be"),
        ({"prompt": [999]}, "token id 999"),
        ({"prompt": "w4 " * 300, "stream": True}, "window"),
        ({"chat": True}, "chat cannot be set"),
        ({"extends": "beam"}, "extends cannot be set"),
        ({"draft_model": "gpt2"}, "draft_model cannot be set"),
        ({"guidance_scale": 2, "amateur_model": "."}, "amateur_model cannot be set"),
        ({"json_schema": "schema.json"}, "cannot name a file"),
        ({"grammar": "rules.lark"}, "cannot name a file"),
        ({"trust_remote_code": True}, "unknown field"),
        ({"answer": "command:true", "select": "vote"}, "answer"),
        ({"tools": [{"type": "function"}]}, "tools are not called"),
        ({"banned_strings": ["x" * 70_000]}, "longer than"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(served, fields, words):
    status, message = refusal(served.post(PLAIN | fields))
    assert (status, words in message) == (400, True), message


@pytest.mark.parametrize("model", ["greedy", "beam", "contrastive", "stratified"])
def test_what_clients_send_unasked_is_taken(served, model):
    unasked = {"temperature": 0, "top_p": 1, "top_k": -1, "n": 1, "frequency_penalty": 0, "stop": None, "user": "app"}
    assert served.post(CHAT | unasked | {"model": model}, "/v1/chat/completions")[0] == 200
    assert served.records[-1].fields == {"user": "app"}


def test_no_request_reads_a_file(served, write):
    write("mine.yaml", "strategy: greedy")
    schema = Path(write("schema.json", "{}")).resolve()
    read = []
    with text.reporting_reads(read.append):
        assert served.post(PLAIN | {"model": "mine.yaml"})[0] == 404
        assert served.post(PLAIN | {"json_schema": {"$ref": schema.as_uri()}})[0] == 400
    assert read == []


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (PLAIN, {"Host": "evil.example"}, 403),
        (PLAIN, {"Host": "localhost.evil.example:80"}, 403),
        (PLAIN, {"Origin": "http://page.example"}, 403),
        (PLAIN, {"Content_Type": "text/plain"}, 415),
        (b"x" * (2 << 20), {}, 413),
        (b"{", {}, 400),
        (b"[" * 100_000, {}, 400),
        (b"\xff", {}, 400),
        (b'{"model": "greedy", "prompt": "w4", "stop": "\\ud800"}', {}, 400),
        (b'{"model": "greedy", "prompt": "w4", "seed": NaN}', {}, 400),
    ],
    ids=range(10),
)
def test_bad_requests(served, body, headers, status):
    result = served.post(body, **headers)
    assert (refusal(result)[0], result[2]["Access-Control-Allow-Origin"]) == (status, None)


def test_a_key_another_host_and_an_origin(bench):
    with serving(bench, api_key="secret", other_hosts=["box"], origins=["http://page.example"]) as served:
        assert served.post(PLAIN)[0] == served.post(None, "/v1/models", "GET", Authorization="Bearer é")[0] == 401
        status, _, headers = served.post(
            PLAIN, Authorization="Bearer secret", Host="box:1", Origin="http://page.example"
        )
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "http://page.example")


def test_another_address_needs_a_key(model, monkeypatch):
    monkeypatch.delenv("DECODE_API_KEY", raising=False)
    decode("serve", "-m", model, "--host", "0.0.0.0").refused("DECODE_API_KEY")


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "model": "beam"}], ids=str)
def test_a_client_that_leaves_cancels_its_work_and_a_full_queue_says_so(monkeypatch, fields):
    monkeypatch.setattr(admission, "MAX_REQUESTS", 1)
    with serving(
        table(markov(3, 0)), "greedy,name=long,max_new_tokens=1000000", "beam,name=beam,max_new_tokens=1000000"
    ) as served:
        connection = served.send({"model": "long", "prompt": "a"} | fields)
        until(lambda: served.bench.usage.passes > 10)
        assert served.post(PLAIN | {"prompt": "a"})[0] == 429
        connection.close()
        until(lambda: served.post(PLAIN | {"prompt": "a"})[0] == 200)
        assert ([len(record.tokens) for record in served.records], served.bench._engine._running) == ([2], [])


ODD_VALUES = [None, True, 0, -1, 1, 3, 0.5, 1e300, 10**30, "", "w5", "(", [], [4], [[4]], ["w5"], [None], {}, {"4": 1}]


@pytest.mark.slow
def test_two_thousand_mixed_requests_leave_nothing_behind(chat_model):
    bench = decodecli.Workbench(chat_model, cache_size=200_000)
    names = [*catalog.known_keys(), "n", "stop", "logprobs", "echo", "prompt", "messages", "response_format", "best_of"]
    names += ["max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "structured_outputs", "guided_json"]
    names += ["reasoning_effort", "tool_choice", "store", "use_beam_search"]

    def ask(seed):
        chance = random.Random(seed)
        is_chat = chance.random() < 0.5
        body = (CHAT if is_chat else PLAIN | {"prompt": f"w{chance.randrange(4, 60)} w5"}) | {"max_tokens": 4}
        body |= {"model": chance.choice(["tiny", "top_p", "beam", "contrastive"]), "stream": chance.random() < 0.5}
        body |= {chance.choice(names): chance.choice(ODD_VALUES) for _ in range(chance.randrange(3))}
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        if chance.random() < 0.15:
            return served.send(body | {"max_tokens": 100}, path).close()
        status, answer, _ = served.post(json.dumps(body).encode()[: chance.choice([30, *[None] * 20])], path)
        assert (status in (200, 400, 404), "server_error" in answer) == (True, False), (body, answer)
        return status

    with serving(bench) as served, ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(ask, range(2000)))
    assert min(statuses.count(200), statuses.count(400), statuses.count(None)) > 200
    assert (bench._engine._running, bench._engine._waiting, bench.usage.cache_bytes <= 200_000) == ([], {}, True)
    bench._engine.cache.evict(0, ())
    assert bench._model.runner.pool.in_use == 0


def test_sigterm_ends_it_with_a_log_that_the_other_commands_read(chat_model, write):
    for _ in range(2):
        with start("serve", "-m", chat_model, "--port", 0, "--log", "log.jsonl") as child:
            served = Served(None, int(re.search(r":(\d+)/v1", child.stderr.readline())[1]))
            for temperature in (0.5, 0.9):
                answer = served.client.completions.create(model="top_p", prompt="w4", temperature=temperature, n=2)
            served.client.completions.create(model=str(chat_model), prompt="w4 w5", echo=True, logprobs=1, max_tokens=1)
            child.send_signal(signal.SIGTERM)
            assert (child.wait(30), child.stderr.read()) == (0, "")
    assert len(list(decodecli.load("log.jsonl"))) == 12
    explained = decode("explain", "log.jsonl", "--id", answer.id, "--index", 1, "--step", 1, "--format", "json")
    assert json.loads(explained.out)["reproduced"]
    assert "top_p,temperature=0.9" in decode("report", "log.jsonl", "--format", "csv").out
