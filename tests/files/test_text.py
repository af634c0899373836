import gzip
import json
from pathlib import Path

import pytest

from decodecli import DecodeError
from decodecli.files import text as texts
from decodecli.files.text import open_text, read_small_file
from decodecli.records import saved

WESTERN = ["é", "£5", "naïve café", "“Hi” … €", "§§¶¶±±÷¤¤", "ÀÉÎÕÜàéîõü", "# coding: cp1252\né", "a" * 9000 + "é"]
OTHERS = ["Ã©", "🙂", "Да", "好的", "\x1b[1m%$#@é", "a"]


def read(name):
    with open_text(name) as file:
        return file.read()


@pytest.mark.parametrize("text", WESTERN, ids=range(len(WESTERN)))
def test_windows_1252_is_read_and_reported_however_short(write, caplog, text):
    assert read(write("p.txt", text.encode("cp1252"))) == text
    assert caplog.messages == ["p.txt is not UTF-8; reading it as Windows-1252"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_unicode_is_never_taken_for_anything_else(write, caplog, encoding, pack):
    for text in WESTERN + OTHERS:
        assert read(write("p.txt", pack(text.encode(encoding)))) == text
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_large_file_is_read_as_a_stream(write, monkeypatch, encoding):
    monkeypatch.setattr(texts, "MAX_GUESSED", 5)
    assert read(write("p.txt", "éééé好".encode(encoding))) == "éééé好"


@pytest.mark.parametrize("content", ["unmarked".encode("utf-16-le"), b"\x81\x8d", b"\x89PNG\r\n\x1a\n\0\0"])
def test_other_bytes_are_refused(write, content):
    with pytest.raises(DecodeError, match="is not text in a known encoding"):
        read(write("p.txt", content))


@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], lambda whole: whole[:12] + b"\xff" * 9 + whole[21:]])
def test_a_damaged_gzip_file_is_refused(write, damage):
    with pytest.raises(DecodeError, match="damaged or incomplete gzip"):
        read(write("p.txt.gz", damage(gzip.compress(b"a line\n" * 50))))


def test_the_limit_of_a_small_file_holds_after_unpacking(write):
    with pytest.raises(DecodeError, match="limit of 100 bytes"):
        read_small_file(Path(write("p.gz", gzip.compress(b"a" * 1000))), 100)


RECORD = {"schema": 1, "text": "Сад”"}
LINE = json.dumps(RECORD, ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize("content", [LINE * 2, json.dumps([RECORD] * 2, indent=1).encode()])
def test_gzipped_records(write, content):
    assert [record.fields for record in saved.read(write("r.gz", gzip.compress(content)))] == [RECORD] * 2


@pytest.mark.parametrize("padding", [b"", b"\0\0\0"])
def test_a_killed_job_names_resume_wherever_it_was_cut(write, caplog, padding):
    for size in range(1, len(LINE) - 1):
        records = saved.read(write("r.jsonl", LINE + LINE[:size] + padding))
        assert next(records).fields == RECORD
        with pytest.raises(DecodeError, match=r"r\.jsonl:2: .*--resume"):
            next(records)
    assert not caplog.messages


def test_damage_before_the_end_is_not_blamed_on_a_kill(write):
    with pytest.raises(DecodeError, match="fix that line"):
        list(saved.read(write("r.jsonl", LINE[:15] + b"\n" + LINE)))
