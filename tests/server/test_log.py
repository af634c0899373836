"""The file of `serve --log`."""

import json
from contextlib import ExitStack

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
