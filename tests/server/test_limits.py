"""No request holds up the others, or takes memory without a limit."""

import contextlib
import json
import socket
import threading

import pytest

from decodecli import Partial, Workbench
from decodecli.server import admission, completion, listening, protocol
from tests.server.conftest import serving, until
from tests.support.table import Letters, markov, table

CHAIN = markov(3, 0)
SMALL = {"model": "greedy", "prompt": "a", "max_tokens": 4}
# The reply is 8 MB, which is more than the system's buffers take.
LARGE = {"model": "greedy", "prompt": "a" + "#" * 64_000, "echo": True, "max_tokens": 0, "n": 128}


class CountingLetters(Letters):
    characters = 0

    def encode(self, text):
        self.characters += len(text)
        return super().encode(text)

    encode_prompt = encode


def error_of(served, body):
    status, text, _ = served.post(body, "/v1/chat/completions" if "messages" in body else "/v1/completions")
    return status, json.loads(text)["error"]


@contextlib.contextmanager
def unread(served, body, *, missing=0):
    """Send a request without its last `missing` bytes, and read nothing."""
    content = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", served.port))
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content[: len(content) - missing])
        until(lambda: served.server._queue.slots)
        yield connection


def has_unsent_bytes(served):
    return any(one.transport.get_write_buffer_size() for one in list(served.server.server_state.connections))


@pytest.mark.parametrize(
    ("window", "fields", "code"),
    [
        (1000, {}, "context_length_exceeded"),
        (1000, {"echo": True, "max_tokens": 0}, "context_length_exceeded"),
        (1000, {"echo": True, "logprobs": 1, "stream": True}, "context_length_exceeded"),
        (None, {"echo": True}, "limit_exceeded"),
    ],
    ids=str,
)
def test_a_huge_prompt_is_refused_before_much_of_it_is_tokenized(window, fields, code):
    letters = CountingLetters(3, ())
    with serving(table(CHAIN, window=window, letters=letters)) as served:
        status, error = error_of(served, SMALL | {"prompt": ["a", "a" * 1_000_000]} | fields)
    assert (status, error["code"], error["param"], "--" in error["message"]) == (400, code, "prompt", False)
    assert (letters.characters < 60_000, served.bench.usage.passes) == (True, 0)


def test_a_huge_chat_is_refused_by_its_rendered_length(served):
    status, error = error_of(served, {"messages": [{"role": "user", "content": "w4 " * 300_000}]})
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", "messages")
    assert "more than" in error["message"]
    # The template never writes a message's name.
    served.reply({"messages": [{"role": "user", "content": "w4", "name": "w4 " * 300_000}], "max_tokens": 1})


@pytest.mark.parametrize("prompt", ["a" * 9, [0] * 9])
@pytest.mark.parametrize("fields", [{"logprobs": 1}, {}])
def test_an_echoed_prompt_must_fit_the_window_exactly(prompt, fields):
    body = SMALL | {"echo": True, "max_tokens": 0} | fields
    with serving(table(CHAIN, window=8)) as served:
        assert served.reply(body | {"prompt": prompt[:8]})["choices"][0]["text"] == "a" * 8
        _, error = error_of(served, body | {"prompt": prompt})
    assert error["message"] == "the prompt has 9 tokens, but the model's window holds 8; shorten it"


def test_long_text_of_few_tokens_is_served():
    with serving(table(CHAIN, window=8)) as served:
        assert served.reply(SMALL | {"prompt": "a" + "#" * 900_000})["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": ""}] * 7000},
        {"messages": [{"role": "user", "content": "w4", "name": [[]] * 20_000}]},
        {"prompt": "w4", **dict.fromkeys(map(str, range(256)), 0)},
    ],
    ids=range(3),
)
def test_the_numbers_of_messages_and_fields_are_limited(served, fields):
    assert error_of(served, fields)[1]["code"] == "limit_exceeded"


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"prompt": [0] * 1000, "echo": True, "logprobs": 20, "n": 128}, 128 * 1004 * 21),
        ({"prompt": [0] * 1000, "echo": True, "logprobs": 20, "n": 128, "model": "greedy"}, 128 * 1004 * 21),
        ({"prompt": ["a" * 3000] * 128, "echo": True, "logprobs": 1, "max_tokens": 0}, 128 * 3000 * 2),
        ({"best_of": 8, "logprobs": 20, "max_tokens": 10**6, "stream": True}, 8 * 4096 * 21),
    ],
    ids=range(4),
)
def test_the_size_of_a_reply_is_limited(fields, size):
    with serving(table(CHAIN)) as served:
        status, error = error_of(served, SMALL | {"model": "sample"} | fields)
    assert (status, error["code"], served.bench.usage.passes) == (400, "limit_exceeded", 0)
    assert f"hold {size:,} tokens and alternatives, above the limit of 524,288" in error["message"]


def test_tokens_beyond_the_window_do_not_count_towards_a_reply():
    with serving(table(CHAIN, window=8)) as served:
        reply = served.reply(SMALL | {"model": "sample", "n": 8, "logprobs": 20, "max_tokens": 10**6})
    assert reply["usage"]["completion_tokens"] == 8 * 7


def test_the_notes_of_a_choice_are_limited(served):
    variables = {f"unused_{number}": 1 for number in range(100)}
    body = {"messages": [{"role": "user", "content": "w4"}], "max_tokens": 1, "chat_template_kwargs": variables}
    notes = served.reply(body)["choices"][0]["decode"]["notes"]
    assert (len(notes), notes[-1]) == (protocol.MAX_NOTES, "81 more notes are left out")


def test_validating_one_request_does_not_hold_up_another(monkeypatch):
    started, released = threading.Event(), threading.Event()
    read_settings = completion.read_settings

    def slowly(body, *others):
        if body.user:
            started.set()
            assert released.wait(30)
        return read_settings(body, *others)

    monkeypatch.setattr(completion, "read_settings", slowly)
    with serving(table(CHAIN)) as served, contextlib.closing(served.send(SMALL | {"user": "slow"})) as slow:
        assert started.wait(30)
        served.reply(SMALL)
        released.set()
        assert slow.getresponse().status == 200


def test_the_engine_steps_while_a_request_is_prepared(monkeypatch):
    monkeypatch.setattr(admission, "_TURN_SECONDS", 0)
    events = []
    for name in ("step", "tokenize"):
        own = getattr(Workbench, name)
        monkeypatch.setattr(Workbench, name, lambda *given, own=own: events.append(own.__name__) or own(*given))
    with serving(table(CHAIN)) as served:
        served.reply(SMALL | {"prompt": ["a"] * 3, "echo": True})
    assert (events.count("tokenize"), "tokenize tokenize" in " ".join(events)) == (3, False)


def test_a_stream_looks_only_at_outputs_that_have_grown(monkeypatch):
    looks = []
    sure_tokens = Partial.sure_tokens
    monkeypatch.setattr(Partial, "sure_tokens", lambda *given: looks.append(1) or sure_tokens(*given))
    # The first output is long, and the others end at once and wait behind it.
    with serving(table([[9, 0, 0], [0, 0, 9], [0, 0, 9]], eos=[2], batch_size=64)) as served:
        assert served.post(SMALL | {"prompt": ["a", *"b" * 30], "max_tokens": 100, "stream": True})[0] == 200
    assert 50 < len(looks) <= 130


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_keeps_its_slot_until_it_is_read_or_the_reader_stalls(monkeypatch, stream):
    monkeypatch.setattr(admission, "MAX_REQUESTS", 1)
    with serving(table(CHAIN)) as served, unread(served, LARGE | {"stream": stream}):
        until(lambda: has_unsent_bytes(served))
        assert served.post(SMALL)[0] == 429
        monkeypatch.setattr(listening, "MAX_STALL_SECONDS", 0.1)
        until(lambda: served.post(SMALL)[0] == 200)


def test_large_replies_take_turns_and_small_ones_pass(monkeypatch):
    for name, value in {"_SMALL_REPLY": 10, "MAX_TOTAL_REPLY_SIZE": 130}.items():
        monkeypatch.setattr(admission, name, value)
    with serving(table(CHAIN)) as served:
        with unread(served, LARGE):
            until(lambda: has_unsent_bytes(served))
            waiting = served.send(SMALL | {"max_tokens": 11})
            until(lambda: len(served.server._queue.slots) == 2)
            for _ in range(5):
                served.reply(SMALL)
            assert [len(record.tokens) for record in served.records] == [4] * 5
        with contextlib.closing(waiting):
            assert waiting.getresponse().status == 200


def test_a_body_that_never_arrives_gives_its_slot_back(monkeypatch):
    monkeypatch.setattr(admission, "MAX_STALL_SECONDS", 0.2)
    with serving(table(CHAIN)) as served, unread(served, SMALL, missing=5) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
        until(lambda: not served.server._queue.slots)


def test_a_half_sent_body_does_not_delay_shutdown(monkeypatch, caplog):
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 1000)
    with serving(table(CHAIN)) as served, unread(served, SMALL, missing=5) as connection:
        served.server.handle_exit(0, None)
        assert connection.recv(12) == b"HTTP/1.1 503"
        until(lambda: not served.server.server_state.connections)
    assert [line.partition("failed with ")[2] for line in caplog.messages] == [
        "status 503: the server is shutting down"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_does_not_outlast_the_grace_period(monkeypatch, capfd, stream):
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 0.1)
    with serving(table(CHAIN)) as served, unread(served, LARGE | {"stream": stream}):
        until(lambda: has_unsent_bytes(served))
        served.server.handle_exit(0, None)
        until(lambda: not served.server.server_state.connections and not served.server.server_state.tasks)
    assert capfd.readouterr().err == ""
