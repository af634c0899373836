"""Servers that refuse, stall, break and go away."""

import json
import signal
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

import decodecli
from decodecli import DecodeError, Workbench
from decodecli.remote import client
from tests.remote.conftest import Raw, prompt_in
from tests.server.conftest import until
from tests.support.command import decode, start


def failing(mock, *replies):
    queue = list(replies)
    mock.intercept = lambda body, _: queue.pop(0) if queue else False


@pytest.mark.parametrize("failure", [Raw(429), Raw(500), Raw(503), None, Raw(200, "{", {"Content-Length": 99})])
def test_a_passing_failure_is_retried(serve, failure):
    mock = serve()
    failing(mock, failure, failure)
    [output] = Workbench(mock.url).generate("Hi")
    assert (output.text, len(mock.requests)) == ("A grey heron", 3)


def test_retry_after_is_waited_for(serve):
    mock = serve()
    times = []
    mock.intercept = lambda *_: (
        times.append(time.monotonic()) or (len(times) == 1 and Raw(429, "", {"Retry-After": 0.3}))
    )
    [output] = Workbench(mock.url).generate("Hi")
    assert (output.error, times[1] - times[0] >= 0.3) == (None, True)


@pytest.mark.parametrize("wait", [3600, formatdate(time.time() + 86400, usegmt=True)], ids=["seconds", "date"])
def test_a_wait_that_is_too_long_ends_the_job(serve, wait):
    mock = serve()
    mock.intercept = lambda *_: Raw(429, "", {"Retry-After": wait})
    decode("run", "Hi", "-m", mock.url).refused("429", "asks for a wait", status=1)


def dribble(handler):
    """Each byte comes soon, so only a deadline on the whole reply can end this."""
    handler.send_response(200)
    handler.end_headers()
    while True:
        handler.wfile.write(b" ")
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Raw(400, {"error": {"message": "exceeds the available context size"}}), "400: exceeds the available context"),
        (Raw(500, "boom"), "500: boom"),
        (None, "connection failed"),
        (Raw(200, "<html>"), "not JSON"),
        (Raw(200, "[" * 5000), "not JSON"),
        (Raw(200, {"choices": []}), "no valid choices"),
        (Raw(200, {"choices": [{"finish_reason": "stop"}]}), "no text"),
        (Raw(200, {"error": "overloaded"}), "overloaded"),
        (Raw(200, " " * 2**21), "larger than 1 MiB"),
        (dribble, "--request-timeout"),
    ],
    ids=range(10),
)
def test_one_failed_request_is_one_failed_record(serve, write, monkeypatch, reply, words):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 2**20)
    mock = serve()
    mock.intercept = lambda body, handler: prompt_in(body) == "b" and (dribble(handler) if reply is dribble else reply)
    job = (
        "--prompts",
        write("p.txt", "a\nb\nc\n"),
        "--format",
        "jsonl",
        "--request-timeout",
        1 + 60 * (reply != dribble),
    )
    result = decode("run", "-m", mock.url, *job)
    assert (result.status, [record["finish_reason"] for record in result.records]) == (1, ["eos", "error", "eos"])
    assert words in result.records[1]["error"]


def test_a_server_that_is_not_there_is_a_clear_error(serve):
    mock = serve()
    mock.stop()
    decode("run", "Hi", "-m", mock.url).refused(mock.url, "refused", "running")


@pytest.mark.parametrize("failure", [None, Raw(500, {"error": "llama runner process has terminated"}), Raw(401)])
@pytest.mark.parametrize("command", ["sweep", "tune"])
def test_a_job_whose_server_goes_ends_cleanly_and_resumes(serve, write, command, failure):
    mock = serve()
    mock.write = lambda body: str(body["seed"] % 3 if body["temperature"] > 1 else 1)
    prompts = write("p.jsonl", "".join(json.dumps({"prompt": f"q{n}", "reference": "1"}) + "\n" for n in range(24)))
    job = command, "--prompts", prompts, "-p", "sample", "--grid", "temperature=1.5,0.5", "--seed", 1
    job += "--grade", "exact", "-m", mock.url, "-q"
    whole = decode(*job, "-o", "whole.jsonl")
    total = len(mock.requests)

    mock.intercept = lambda *_: len(mock.requests) > total + 10 and failure
    decode(*job, "-o", "out.jsonl").refused("stopped answering", "--resume", status=1)
    saved = list(decodecli.load("out.jsonl"))
    assert saved
    assert not any(output.error for output in saved)

    mock.intercept = lambda *_: False
    mock.seen.clear()
    resumed = decode(*job, "-o", "out.jsonl", "--resume")
    # A request that the first run cancelled may arrive only now, so repeats are not counted.
    asked = {(prompt_in(body), body["temperature"]) for body in mock.requests if prompt_in(body) != "Hi"}
    assert (whole.status, resumed.status, len(asked)) == (0, 0, total - len(saved))
    first, second = (sorted((o.id, o.profile, o.text) for o in decodecli.load(f"{n}.jsonl")) for n in ("whole", "out"))
    assert first == second


def test_a_json_array_is_closed_when_the_server_goes(serve, write):
    mock = serve()
    mock.intercept = lambda *_: len(mock.requests) > 1 and None
    job = "--prompts", write("p.txt", "a\nb\n"), "-o", "out.json", "--concurrency", 1
    assert decode("run", "-m", mock.url, *job).status == 1
    assert [record["id"] for record in json.loads(Path("out.json").read_text())] == ["1"]


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_resuming_notices_another_model_under_the_same_name(serve, write, engine):
    mock = serve(engine)
    job = "run", "Hi", "-m", mock.url, "-o", "out.jsonl", "--resume"
    assert decode(*job).status == 0
    mock.size += 1
    decode(*job).refused("cannot resume", "have changed")


def test_concurrency_is_reached_and_never_passed(serve):
    mock = serve()
    together = threading.Barrier(3, timeout=30)
    running = []
    most = []

    def intercept(body, _):
        running.append(body)
        together.wait()
        most.append(len(running))
        together.wait()
        running.pop()
        return False

    mock.intercept = intercept
    outputs = Workbench(mock.url, concurrency=3).generate("Hi", "sample", num_return_sequences=9, select="vote")
    assert ([output.error for output in outputs], max(most), len(mock.requests)) == ([None], 3, 9)


def test_prompts_are_read_lazily_and_those_before_a_broken_one_are_finished(serve):
    def prompts():
        yield "a"
        raise DecodeError("broken")

    outputs = Workbench(serve().url).generate(prompts())
    assert next(outputs).prompt == "a"
    with pytest.raises(DecodeError, match="broken"):
        next(outputs)


def test_ctrl_c_does_not_wait_for_the_server_and_keeps_what_has_finished(serve, write):
    mock = serve()
    mock.intercept = lambda body, handler: prompt_in(body) in "ad" and dribble(handler)
    job = "--prompts", write("p.txt", "a\nb\nc\nd\n"), "-o", "out.jsonl", "--concurrency", 2
    with start("run", "-m", mock.url, *job) as child:
        until(lambda: len(mock.requests) == 4)
        child.send_signal(signal.SIGINT)
        assert (child.wait(30), "Traceback" in child.stderr.read()) == (130, False)
    assert [output.prompt for output in decodecli.load("out.jsonl")] == ["b", "c"]
