import json

import pytest

from decodecli import DecodeError
from decodecli.prompts.sources import PromptSource
from tests.support.command import decode

TWO = [("a", 'Say "café", please', "x"), ("b", " two\nlines; ", None)]
CSV = 'id,prompt,reference\na,"Say ""café"", please",x\nb," two\nlines; ",\n'
RECORDS = [{"id": id, "prompt": prompt, "reference": reference} for id, prompt, reference in TWO]


def read(name, **more):
    return [(prompt.id, str(prompt.error or prompt.text), prompt.reference) for prompt in PromptSource(name, **more)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", CSV),
        ("p.csv", "My prompts\n\n" + CSV.replace("id,prompt,reference", " ID , Prompt,REFERENCE ") + ",,\n\n"),
        ("p.csv", 'id;prompt;reference\na;"Say ""café"", please";x\n\nb;" two\nlines; ";\n'),
        ("p.csv", 'id, prompt, reference\na, "Say ""café"", please", x\nb, " two\nlines; ", \n'),
        ("p.tsv", 'id\tprompt\treference\na\tSay "café", please\tx\nb\t" two\nlines; "\t\n'),
        ("p.csv", f"```csv\n{CSV}```\n"),
        ("p.json", json.dumps(RECORDS, ensure_ascii=False, indent=1)),
        ("p.jsonl", "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)),
    ],
)
def test_files_as_people_save_them(write, caplog, name, text, newline, encoding):
    assert read(write(name, text.replace("\n", newline).encode(encoding))) == TWO
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_text_keeps_spaces_and_skips_blank_lines(write):
    assert read(write("p.txt", " a \n\n  \nb\u2028c\r\n")) == [("1", " a ", None), ("2", "b\u2028c", None)]


def test_a_header_with_spaces_does_not_strip_cells(write, caplog):
    assert read(write("p.csv", "id, prompt, reference\na,The, end")) == [("a", "The", " end")]
    assert "spaces are kept" in caplog.text


@pytest.mark.parametrize("text", ["Prompt, revised\nid,prompt\na,Hello\n", "Prompt;;\n;;\nid;prompt;note\na;Hello;x\n"])
def test_a_title_may_hold_the_word_prompt(write, text):
    assert read(write("p.csv", text)) == [("a", "Hello", None)]


def test_quotes_in_plain_tsv_are_text(write):
    found = read(write("p.tsv", 'id\tprompt\na\t"two\nlines"\nb\t"Hello," she said\nc\tWorld\n'))
    assert [text for _, text, _ in found] == ["two\nlines", '"Hello," she said', "World"]


def test_a_template_is_plain_substitution(write):
    write("p.csv", "Source Text,lang\n{lang} {0.x},German\n")
    found = read("p.csv", template='{"to": "{lang}"} {source_text} {0.__class__}')
    assert found == [("1", '{"to": "German"} {lang} {0.x} {0.__class__}', None)]


def test_a_bad_line_fails_alone_and_says_where(write):
    found = read(write("p.jsonl", '{"prompt": "a"}\n{"prompt"\n{"text": "b"}\n{"prompt": 5}\n"c"\n'))
    assert [text[:9] for _, text, _ in found] == ["a", "p.jsonl:2", "p.jsonl:3", "p.jsonl:4", "c"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "article,summary\na,b\n", r"p.csv:1: no header has a column named prompt.*--template"),
        ("p.csv", "id,prompt\n1,\n", "p.csv:2: its prompt is empty"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns are named prompt"),
        ("p.csv", 'id,prompt\n1,"open\n2,b\n', "p.csv:2: bad quoting"),
        ("p.csv", "id,prompt\n1,a\n1,b\n", "p.csv:3: the id '1' is repeated"),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', "--input-format jsonl"),
        ("p.jsonl", '[\n"a"\n]', "--input-format json$"),
        ("p.jsonl", '[{"prompt": "a"}]', "--input-format json$"),
        ("p.jsonl", '{"prompt": "a",}', "trailing comma$"),
        ("p.json", '```json\n["a"]\n```', "remove the ``` lines"),
        ("p.json", '// mine\n["a"]', "no comments"),
        ("p.csv", "", "holds no prompts"),
        ("p.txt", "a\0b", "NUL bytes"),
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.txt", b"PK\x03\x04\x00\x81", "not text"),
    ],
)
def test_unusable_files_are_refused_with_a_fix(write, name, text, message):
    with pytest.raises(DecodeError, match=message) as caught:
        read(write(name, text))
    assert caught.value.kind == "input"


def test_only_the_missing_column_is_named(write):
    path = write("p.csv", "Passage,Query\na,b\n")
    decode("sweep", "--dry-run", "--prompts", path, "--template", "{Passage} {Qeury}").refused("named Qeury (")
