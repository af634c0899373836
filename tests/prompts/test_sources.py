import gzip
import json
import os
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from decodecli import DecodeError
from decodecli.cli.options.inputs import InputOptions
from decodecli.files import spool
from decodecli.prompts import formats
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import iter_specs, read_specs
from decodecli.prompts.sources import PromptSource, Shard
from tests.support.command import decode
from tests.support.table import table

ROWS = [
    {"id": "a", "messages": [{"role": "user", "content": "Hi", "name": "n"}], "level": 1.5, "day": date(2020, 1, 2)},
    {"id": "b", "messages": [{"role": "user", "content": "Bye"}], "level": None, "day": None},
]
EXPECTED = [
    ("a", ROWS[0]["messages"], {"level": 1.5, "day": "2020-01-02"}),
    ("b", ROWS[1]["messages"], {"level": None, "day": None}),
]


def texts(prompts):
    return [(prompt.id, str(prompt.error or prompt.text)) for prompt in prompts]


def whole(prompts):
    return [(prompt.id, prompt.messages, prompt.fields) for prompt in prompts]


@pytest.fixture
def pipe():
    reading, writing = os.pipe()

    def pipe(content):
        os.write(writing, content)
        os.close(writing)
        return f"/dev/fd/{reading}"

    yield pipe
    os.close(reading)


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.gz", "é\n"), ("p.JSONL.GZ", '{"prompt": "é"}'), ("p.csv.gz", "prompt\né"), ("p.json", '["é"]')],
)
def test_gzip(write, name, text):
    assert texts(PromptSource(write(name, gzip.compress(text.encode())))) == [("1", "é")]


@pytest.mark.parametrize(
    "content", [gzip.compress("é\n".encode(), mtime=0), "é\n".encode("utf-16"), "é".encode("utf-8-sig")]
)
def test_a_pipe_may_be_packed_or_marked(pipe, content):
    assert texts(PromptSource(pipe(content))) == [("1", "é")]


@pytest.mark.parametrize(("line", "likely"), [('{"prompt": "a"}', "jsonl"), ("[", "json"), ("id,prompt", "csv")])
def test_records_read_as_text_get_a_note(pipe, caplog, line, likely):
    assert texts(PromptSource(pipe(f"{line}\n".encode()))) == [("1", line)]
    assert caplog.messages[0].endswith(f"--input-format {likely}")


def test_text_that_was_asked_for_gets_no_note(pipe, caplog):
    assert len(list(PromptSource(pipe(b'{"prompt": "a"}'), "text"))) == 1
    assert not caplog.messages


def test_records_inside_an_object(write):
    assert texts(PromptSource(write("p.json", '{"version": 1, "data": [{"prompt": "a"}]}'))) == [("1", "a")]


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "p.parquet")
    assert whole(PromptSource(str(tmp_path / "p.parquet"))) == EXPECTED


def test_a_file_that_is_not_parquet(write):
    with pytest.raises(DecodeError, match=r"cannot read p\.parquet as Parquet"):
        PromptSource(write("p.parquet", "version 1\n"))


@pytest.mark.parametrize(
    "build",
    [
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).set_index("id").convert_dtypes(),
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    ],
)
def test_the_rows_of_a_frame_are_the_prompts(build):
    assert whole(read_specs(iter_specs(build(ROWS)), Layout.for_each([None]))) == EXPECTED


def test_a_dataframe_given_to_generate():
    frame = pd.DataFrame(
        {"prompt": ["a", "b", None], "reference": [np.int64(4), np.nan, 1], "n": np.arange(3)}, dtype=object
    )
    records = [output.to_dict() for output in table([0.5, 0.5]).generate(frame, max_new_tokens=1)]
    found = [(record["prompt"], record["reference"], json.dumps(record["fields"])) for record in records]
    assert found == [("a", "4", '{"n": 0}'), ("b", None, '{"n": 1}'), (None, "1", '{"n": 2}')]
    assert "its prompt is empty" in records[2]["error"]
    assert texts(read_specs(iter_specs(frame.iloc[1]), Layout.for_each([None]))) == [("1", "b")]
    assert texts(read_specs(iter_specs(frame["prompt"][:2]), Layout.for_each([None]))) == [("1", "a"), ("2", "b")]


def test_a_folder_of_documents(write):
    write("docs/b.txt", "one\r\n\r\ntwo\r\n")
    write("docs/a/c.md", "three")
    write("docs/.hidden", "four")
    write("docs/d.png", b"\x89PNG\0")
    first, second, third = texts(PromptSource("docs", template="<{prompt}>"))
    assert [first, second] == [("a/c.md", "<three>"), ("b.txt", "<one\n\ntwo>")]
    assert (third[0], "is not text" in third[1]) == ("d.png", True)


def test_a_folder_of_parts(write):
    write("parts/2.jsonl", '"b"')
    write("parts/1.jsonl", '"a"')
    assert texts(PromptSource("parts", "jsonl")) == [("1", "a"), ("2", "b")]


def test_several_inputs_are_all_used_under_distinct_ids(write, pipe):
    names = [write("a.txt", "a\nb\n"), write("b.txt", "c\n"), write("c.csv", "id,prompt\n1,d\nx,e\n")]
    expected = [("1", "a"), ("2", "b"), ("3", "c"), ("c.csv:1", "d"), ("x", "e")]
    assert texts(PromptSource(names)) == expected
    assert texts(PromptSource(names, shard=Shard(2, 2))) == expected[1::2]
    assert texts(PromptSource([*names, pipe(b"f\n")])) == [*expected, ("6", "f")]
    assert InputOptions(prompts=[*names, "-"]).paths == list(map(Path, names))


def test_prompts_may_repeat_on_the_command_line(write):
    result = decode("sweep", "--dry-run", "--prompts", write("a.txt", "a\nb\n"), "--prompts", write("b.txt", "c\n"))
    assert (result.status, "on 3 prompts" in result.out) == (0, True)
    decode("sweep", "--dry-run", "--prompts", "a.txt", "--prompts", "./a.txt").refused("twice")
    decode("sweep", "--dry-run", "--prompts", "a.txt", "--prompts", "c.txt").refused("cannot read c.txt")


def test_the_digest_of_one_file_is_the_first_releases(write):
    lines = (
        '{"id": 7, "prompt": "é", "reference": 5.0, "answer": 1, "tools": []}\n\n[1, 2]\n{"prompt": "a", "prefix": 5}\n'
    )
    assert PromptSource(write("p.jsonl", lines)).digest == "1a4b1c9a42521c75"


def test_a_file_rewritten_during_its_run_gives_a_whole_run(write, monkeypatch):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1000)
    lines = [f"line {number}" for number in range(3000)]
    source = PromptSource(write("p.txt", "\n".join(lines)))
    first = next(source)
    write("p.txt", "other\n")
    assert len(list(source.preview())) == 3000
    assert [prompt.text for prompt in (first, *source)] == lines


def test_a_file_rewritten_while_it_is_read_is_refused(write, monkeypatch):
    real = formats.text_rows

    def interrupted(*arguments):
        yield from real(*arguments)
        write("p.txt", "other\n")

    monkeypatch.setattr(formats, "text_rows", interrupted)
    with pytest.raises(DecodeError, match="changed while it was being read"):
        PromptSource(write("p.txt", "a\n"))
