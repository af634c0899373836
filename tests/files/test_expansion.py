"""Compressed inputs that expand hugely are refused, and large ordinary ones are read."""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from decodecli import DecodeError
from decodecli.files.parquet import parquet_rows
from decodecli.files.text import open_text
from tests.support.command import decode, process

MEGABYTE = "a " * (1 << 19)
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


def gigabyte_of(piece, level=9):
    """A gzip file may have many members, so the data is compressed only once."""
    return gzip.compress(piece * ((1 << 20) // len(piece)), level) * 1024


@pytest.mark.parametrize("command", ["run --prompts", "report", "show"])
@pytest.mark.parametrize(
    ("piece", "level", "limit"),
    [
        (b"\n", 9, "1,000,000 lines"),
        (b"\r", 1, "1,000,000 lines"),
        (b'{"text": "a"}\n', 1, "1,000,000 lines"),
        (b" " * 99_999 + b"\n", 9, "8,388,608 bytes"),
        (b"[1,", 9, "8,388,608 bytes"),
    ],
    ids=range(5),
)
def test_a_gzip_file_that_expands_hugely_is_refused(write, command, piece, level, limit):
    decode(*command.split(), write("p.json.gz", gigabyte_of(piece, level))).refused("p.json.gz expands", limit)


def test_a_pipe_has_the_same_limit():
    process("show", "-", stdin=gigabyte_of(b" " * 999 + b"\n")).refused("standard input expands", "limit")


def test_a_large_gzip_file_whose_lines_share_a_long_start_is_read(write):
    rng = random.Random(0)
    examples = " ".join(str(rng.random()) for _ in range(300))
    text = "".join(json.dumps({"prompt": f"{examples} {number}?"}) + "\n" for number in range(3000))
    packed = gzip.compress(text.encode())
    assert len(text) > max(16_000_000, 100 * len(packed))
    with open_text(write("p.jsonl.gz", packed)) as file:
        assert file.read() == text


def test_a_gzip_file_of_many_short_lines_is_read(write):
    text = "\n".join(map(str, range(1_200_000)))
    with open_text(write("p.gz", gzip.compress(text.encode(), 1))) as file:
        assert file.read() == text


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([value]))


def in_one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def chunks(values, count, kind=None):
    return pa.chunked_array([pa.array(values, kind)] * count)


@pytest.mark.parametrize(
    ("column", "options", "limit"),
    [
        (lambda: ["a " * 10_000_000], {}, "row 1: the row is longer than the limit of 4,194,304"),
        (lambda: [b"a " * 3_000_000], {}, "4,194,304 characters"),
        (lambda: [[MEGABYTE] * 5], {}, "4,194,304 characters"),
        (lambda: repeated(MEGABYTE, 5000), {"store_schema": False}, "268,435,456 bytes"),
        (lambda: repeated(MEGABYTE, 5000), {}, "268,435,456 bytes"),
        (lambda: in_one_list(pa.StructArray.from_arrays([repeated(MEGABYTE, 5000)], ["content"])), {}, "456 bytes"),
        (lambda: chunks([MEGABYTE], 300, pa.large_string()), {}, "268,435,456 bytes"),
        (lambda: chunks([MEGABYTE.encode()], 300, pa.binary(len(MEGABYTE))), {}, "268,435,456 bytes"),
        (lambda: chunks([MEGABYTE] * 30, 10), DELTA, "268,435,456 bytes"),
        (lambda: chunks([MEGABYTE], 300, pa.json_()), {}, "268,435,456 bytes"),
        (lambda: chunks([[0] * 100_000], 100), {}, "268,435,456 bytes"),
        (lambda: chunks([None] * 100_000, 20, pa.string()), {}, "1,000,000 rows"),
    ],
    ids=range(12),
)
def test_a_parquet_file_that_expands_hugely_is_refused(tmp_path, column, options, limit):
    path = tmp_path / "p.parquet"
    options = options | {"compression": "zstd", "dictionary_pagesize_limit": 1 << 30, "write_statistics": False}
    pq.write_table(pa.table({"prompt": column()}), path, **options)
    assert path.stat().st_size < 20_000
    with pytest.raises(DecodeError, match=limit):
        next(parquet_rows(path))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"row_group_size": 2}])
def test_parquet_columns_of_every_shape_are_measured_and_read(tmp_path, options):
    columns = {
        "prompt": pa.array(["a", None, "c"], pa.large_string()),
        "a.b": pa.array(["x", "x", "y"]).dictionary_encode(),
        "view": pa.array(["x", "y", "z"], pa.string_view()),
        "json": pa.array(["{}", "1", "2"], pa.json_()),
        "nothing": pa.array([None] * 3, pa.string()),
        "messages": [[{"role": "user", "content": "Hi", "tags": ["t"]}], [], None],
        "pairs": pa.array([[("k", "v")], [], []], pa.map_(pa.string(), pa.string())),
        "image": [b"\xff" * 5_000_000, b"", None],
    }
    pq.write_table(pa.table(columns), tmp_path / "p.parquet", **options)
    assert [row.value for row in parquet_rows(tmp_path / "p.parquet")] == pa.table(columns).to_pylist()


def test_a_parquet_file_that_repeats_a_long_system_prompt_is_read(write):
    count = 5000
    table = pa.table({"system": repeated("Be brief. " * 1000, count), "prompt": list(map(str, range(count)))})
    pq.write_table(table, "p.parquet", compression="zstd", store_schema=False)
    assert [row.value["prompt"] for row in parquet_rows(Path("p.parquet"))] == table["prompt"].to_pylist()
