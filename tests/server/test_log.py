"""The file of `serve --log`."""

import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import decodecli
from decodecli.cli.commands.serve import _RecordLog
from decodecli.cli.destination import Destination
from decodecli.plugin import Method
from decodecli.profiles import catalog
from tests.server.conftest import serving
from tests.support.table import markov, one, table

CHAIN = markov(3, 0)
REQUEST = {"model": "greedy", "prompt": "a", "max_tokens": 2}
OUTPUT = one(table(CHAIN), max_new_tokens=2)
LINE = json.dumps(OUTPUT.to_dict())


@pytest.mark.parametrize(
    ("before", "kept", "is_noted"),
    [
        (LINE, 1, False),
        (f"{LINE}\n{LINE}", 2, False),
        (f"\ufeff{LINE}\r\n{LINE}\r", 2, False),
        (f"{LINE}\n\n  ", 1, False),
        (json.dumps(OUTPUT.to_dict(), sort_keys=True), 1, False),
        (f"{LINE}\n{LINE[:-1]}", 1, True),
        (f"{LINE}\n\0\0", 1, True),
        ("", 0, False),
    ],
    ids=range(8),
)
def test_the_log_keeps_every_whole_record(tmp_path, capsys, before, kept, is_noted):
    path = tmp_path / "log.jsonl"
    path.write_bytes(before.encode())
    with ExitStack() as stack:
        _RecordLog(stack, path).add(OUTPUT)
    assert [record.text for record in decodecli.load(path)] == [OUTPUT.text] * (kept + 1)
    assert ("cut short" in capsys.readouterr().err) == is_noted


@pytest.mark.parametrize("before", ["notes", "notes\n", f"{LINE}\n[1]"])
def test_a_file_of_something_else_is_left_alone(tmp_path, before):
    path = tmp_path / "log.jsonl"
    path.write_text(before)
    with ExitStack() as stack, pytest.raises(decodecli.DecodeError, match="is not a record"):
        _RecordLog(stack, path)
    assert path.read_text() == before


def test_whatever_is_appended_starts_on_a_new_line(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("{}")
    with Destination(path, resume=True) as destination:
        destination.keep(2)
        destination.write("{}\n")
    assert path.read_text() == "{}\n{}\n"


@pytest.fixture
def recorded(monkeypatch):
    """The plug-in `recorder` records the one value in this list, with each token and with the output."""
    values = []

    class Recorder(Method):
        key = "recorder"
        order = 50
        recorder: bool = False

        def apply(self, options, branch):
            return options.with_values(options.values, share=values[0])

        def summary(self, output):
            return {"total": values[0]}

    monkeypatch.setattr(catalog, "_registered", {})
    decodecli.register(Recorder)
    yield values
    monkeypatch.undo()
    catalog.forget()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("value", "status"), [(np.float32(0.5), 200), (object(), 400)], ids=["numpy", "object"])
def test_a_plug_ins_value_cannot_end_the_engine_thread(tmp_path, recorded, value, status, stream):
    recorded.append(value)
    path = tmp_path / "log.jsonl"
    with ExitStack() as stack, serving(table(CHAIN), log=_RecordLog(stack, path).add) as served:
        found, text, _ = served.post(REQUEST | {"recorder": True, "stream": stream})
        assert ("error" in text, found in (200, status)) == (status != 200, True)
        served.reply(REQUEST)
    assert [record.extra.get("total") for record in decodecli.load(path)] == [0.5, None][status != 200 :]


@pytest.mark.parametrize("error", [TypeError("a bug"), SystemExit()], ids=repr)
def test_a_log_that_raises_fails_only_its_request(error):
    def log(output):
        if output.fields:
            raise error

    with serving(table(CHAIN), log=log) as served:
        assert served.post(REQUEST | {"user": "me"})[0] == 500
        served.reply(REQUEST)


def test_a_record_has_its_requests_time_and_latency():
    with serving(table(CHAIN)) as served:
        before = datetime.now(UTC) - timedelta(milliseconds=1)
        served.reply(REQUEST | {"prompt": "ab", "echo": True, "logprobs": 0})
        after = datetime.now(UTC)
    scored, generated = (record.to_dict() for record in served.records)
    assert scored["time"] == generated["time"]
    assert before <= datetime.fromisoformat(generated["time"]) <= after
    assert 0 < scored["timing"]["request_seconds"] < generated["timing"]["request_seconds"]
    assert served.records[1].timing.seconds < generated["timing"]["request_seconds"]


def test_a_plug_ins_own_time_field_is_kept(recorded, monkeypatch):
    recorded.append(0.5)
    monkeypatch.setattr(catalog.owners()["recorder"], "summary", lambda *_: {"time": 7})
    with serving(table(CHAIN)) as served:
        served.reply(REQUEST | {"recorder": True})
    assert served.records[0].extra["time"] == 7


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_failed_generation_is_logged_with_its_error(tmp_path, caplog, good_steps, stream):
    path = tmp_path / "log.jsonl"
    bench = table(lambda ids: np.zeros(3) + (np.nan if len(ids) > good_steps else 0))
    with ExitStack() as stack, serving(bench, log=_RecordLog(stack, path).add) as served:
        assert "NaN" in served.post(REQUEST | {"stream": stream})[1]
    [record] = decodecli.load(path)
    assert (len(record.tokens), "NaN" in record.error, "time" in record.extra) == (good_steps, True, True)
    assert ["failed with status 500" in line and "NaN" in line for line in caplog.messages] == [True]


def test_a_refused_request_is_reported_with_its_reason(caplog):
    with serving(table(CHAIN), api_key="secret", origins=["http://page.example"]) as served:
        served.post(REQUEST, Authorization="Bearer guess")
        served.post(REQUEST | {"top_pp": 1}, Authorization="Bearer secret")
        served.post(None, "/v1/embeddings", "GET")
        for origin in ("http://page.example", "http://other.example"):
            served.post(None, "/v1/completions", "OPTIONS", Origin=origin, Access_Control_Request_Method="POST")
        served.post(REQUEST, Authorization="Bearer secret")
    assert [line.split(" ", 1)[1].split(";")[0] for line in caplog.messages] == [
        "POST /v1/completions was refused with status 401: send the server's key as `Authorization: Bearer KEY`",
        "POST /v1/completions was refused with status 400: unknown field 'top_pp'",
        "GET /v1/embeddings was refused with status 404: GET '/v1/embeddings' is not served",
        "OPTIONS from 'http://other.example' was refused with status 400: this origin is not allowed",
    ]


def test_the_model_and_the_given_profiles_are_listed_first():
    with serving(table(CHAIN), "top_p", "greedy,name=mine") as served:
        names = [model.id for model in served.client.models.list()]
    assert (names[:3], names.count("top_p"), "beam" in names) == (["tiny", "top_p", "mine"], 1, True)
