"""--limit, --columns, --split, --references, lettered options and the field `file`."""

import json

import pytest

from decodecli import DecodeError
from decodecli.prompts.sources import PromptSource, Shard
from tests.support.command import decode, process
from tests.support.table import table

LETTERED = "{question}\n{choices:A.}"


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def pairs(locations, **options):
    prompts = PromptSource(locations, **options)
    return [(str(prompt.error or prompt.text), prompt.reference) for prompt in prompts]


def test_the_limit_counts_prompts_across_files_and_comes_before_the_shard(write):
    names = [write("a.txt", "a\n\nb\n"), write("b.txt", "c\nd\ne\n")]
    assert [one.text for one in PromptSource(names, limit=3)] == ["a", "b", "c"]
    shards = [[one.text for one in PromptSource(names, limit=3, shard=Shard(n, 2))] for n in (1, 2)]
    assert shards == [["a", "c"], ["b"]]
    assert PromptSource(names, limit=99).digest == PromptSource(names).digest != PromptSource(names, limit=3).digest


def test_a_limit_ends_a_pipe_and_its_text_output(model):
    result = process(
        "run", "-m", model, "--prompts", "-", "--limit", 2, "--max-new-tokens", 1, stdin="w4\n\nw5\n\nw6\n"
    )
    assert (result.status, result.out.count("\n")) == (0, 3)


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["x/law.jsonl", "y/art.v2.jsonl"], ["law", "art.v2"]),
        (["x/law.jsonl", "y/law.jsonl"], ["x/law", "y/law"]),
        (["law.jsonl", "law.ndjson"], ["law.jsonl", "law.ndjson"]),
        (["law.jsonl.gz", "art.v2.jsonl.gz"], ["law", "art.v2"]),
        (["law.jsonl"], [None]),
    ],
)
def test_prompts_from_several_files_know_their_file(write, names, files):
    names = [write(name, jsonl({"prompt": "a"}, {"prompt": "b", "file": "own"})) for name in names]
    found = [
        one.for_template("{prompt}!").fields.get("file") for one in PromptSource(names, template=[None, "{prompt}!"])
    ]
    assert found == [name for file in files for name in (file, "own")]


def test_the_field_file_leaves_the_digest_as_it_was(write):
    several = PromptSource([write("a.txt", "a\n"), write("b.txt", "b\n")])
    assert several.digest == PromptSource(write("ab.txt", "a\nb\n")).digest


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", '"a, or\nb",x\nc,y\n'),
        ("p.csv", '\ufeff\n"a, or\r\nb",x,,\r\n\r\nc,y,,\r\n'),
        ("p.csv", '"a, or\nb";x\nc;y\n'),
        ("p.tsv", '"a, or\nb"\tx\nc\ty\n'),
        ("p.csv", '```csv\n"a, or\nb",x\nc,y\n```\n'),
        ("p.csv", 'Prompt,Reference\n"a, or\nb",x\nc,y\n'),
    ],
)
def test_a_table_with_no_header_keeps_its_first_row(write, name, text):
    assert pairs(write(name, text), columns=["prompt", "reference"]) == [("a, or\nb", "x"), ("c", "y")]


def test_columns_may_be_left_out_or_be_only_one(write):
    [prompt] = PromptSource(write("p.csv", "0,a,b\n"), columns=["", "prompt", "note"])
    assert (prompt.text, prompt.fields) == ("a", {"note": "b"})
    assert pairs(write("p.csv", "Well, hello\nb\n"), columns=["prompt"]) == [("Well, hello", None), ("b", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n,\n", "holds no prompts"), ('a,"b\n' + ("x" * 99_999 + "\n") * 50, "p.csv:1: bad quoting")],
    ids=["blank", "open quote"],
)
def test_unusable_tables_with_no_header(write, text, message):
    with pytest.raises(DecodeError, match=message):
        PromptSource(write("p.csv", text), columns=["prompt", "reference"])


def test_a_header_that_columns_do_not_repeat_gets_a_note(write, caplog):
    assert len(pairs(write("p.csv", "prompt,gold\na,b\n"), columns=["prompt", "reference"])) == 2
    assert "remove --columns" in caplog.text


@pytest.mark.parametrize(
    "text",
    ["What is it?,problem,x\nWho is it?,me,y\n", "one,two,three\nfour,problem,five\nsix,seven,eight\n"],
)
def test_a_row_that_is_taken_for_the_header_is_not_lost_silently(write, caplog, text):
    assert len(pairs(write("p.csv", text))) == 1
    assert "--columns" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("p.csv", ["--columns", "prompt,b,c"], "names 3 columns, but the first row has 2"),
        ("p.csv", ["--columns", "x,y"], "no column named prompt"),
        ("p.csv", ["--columns", "x,y", "--template", "{x} {z}"], "no column named z"),
        ("p.csv", ["--columns", "prompt,Prompt"], "names prompt twice"),
        ("p.txt", ["--columns", "prompt,b"], "--input-format csv"),
        ("p.txt", ["--split", "reference"], "NAME=SEPARATOR"),
        ("p.txt", ["--split", "reference="], "quote it"),
        ("p.txt", ["--split", "reference=;"], "--field reference=SOURCE"),
        ("p.txt", ["--split", "a=;", "--split", "A=,"], "twice"),
        ("p.txt", ["--references", "missing.txt"], "cannot read missing.txt"),
        ("p.txt", ["--references", "-", "--references", "-"], "standard input is named twice"),
        ("p.txt", ["--limit", "0"], "--limit"),
    ],
)
def test_mistakes_in_the_options(write, name, options, message):
    decode("sweep", "--dry-run", "--prompts", write(name, "a,b\n"), *options).refused(message)


@pytest.mark.parametrize("option", [["--limit", 1], ["--references", "r"], ["--columns", "a"], ["--split", "a=;"]])
def test_the_options_need_prompts(option):
    decode("run", "Hi", *option).refused(f"{option[0]} describes --prompts")
    decode("diff", "a", "b", *option).refused(f"{option[0]} describes --prompts")


def test_split_takes_a_files_own_field_or_a_renamed_one(write):
    write("p.csv", "prompt,Gold Answers,tags\na, x;y z ;,b|c\nd,w,\ne,,\n")
    options = {"fields": ["reference=Gold Answers"], "template": "{prompt}{tags}"}
    expected = [('a["b", "c"]', ["x", "y z"]), ("d[]", ["w"]), ("e[]", None)]
    assert pairs("p.csv", splits=["reference=;", "tags=|"], **options) == expected
    assert pairs("p.csv", splits=["gold answers=;", "Tags=|"], **options) == expected


def test_a_separator_that_never_occurs_gets_a_note(write, caplog):
    assert pairs(write("p.csv", "prompt,reference\na,x;y\n"), splits=["reference=|"]) == [("a", ["x;y"])]
    assert "finds no '|'" in caplog.text


@pytest.mark.parametrize(
    ("source", "references", "expected", "note"),
    [
        ("a\n\nb\n", "A\n\nB\n", ["A", "B"], ""),
        ("a\nb\n\n\n", "\ufeffA\r\nB", ["A", "B"], ""),
        ("a\nb", "A\u2028a\nB\n\n", ["A\u2028a", "B"], ""),
        ("a\n\nb\n", "A\nX\nB\n", ["A", "B"], "skipped with them; the first is at s.txt:2"),
        ("a\nb\nc\n", "A\n\nC\n", ["A", None, "C"], "no reference; the first is at s.txt:2"),
        ("a\nb\n", "A\n\n", ["A", None], "no reference"),
    ],
)
def test_blank_lines_do_not_shift_the_references(write, caplog, source, references, expected, note):
    found = pairs(write("s.txt", source), references=[write("r.txt", references)])
    assert ([reference for _, reference in found], note in caplog.text, bool(caplog.text)) == (
        expected,
        True,
        bool(note),
    )


@pytest.mark.parametrize(
    ("source", "references"),
    [
        ("a\nb\n", "A\n"),
        ("a\n", "A\nB\n"),
        ("a\n\nb\n", "A\nB\n"),
        ("a\n\nb\n", "A\nB\n\n"),
        ("a\n", "\n"),
        ("a\n", ""),
    ],
)
def test_misaligned_references_are_refused_before_a_model_loads(write, source, references):
    files = "--prompts", write("s.txt", source), "--references", write("r.txt", references)
    decode("run", "-m", "./no-such-model", *files, "--limit", 1).refused("--references r.txt ends", "but s.txt needs")


def test_references_from_several_files_for_rows_of_any_format(write):
    write("p.jsonl", '{"prompt": "a", "reference": "old"}\n\nbad\n{"prompt": "c"}\n')
    files = [write("1.txt", "A|a1\nB\nC\n"), write("2.txt", "a2\nb2\n\n")]
    first, _, last = PromptSource("p.jsonl", references=files, splits=["reference=|"])
    assert (first.reference, first.fields, last.reference) == (["A", "a1", "a2"], {"reference": ["old"]}, "C")


def test_piped_prompts_are_checked_against_their_references_first(write):
    result = process(
        "run", "-m", "./no-such-model", "--prompts", "-", "--references", write("r.txt", "A\n"), stdin="a\nb\n"
    )
    result.refused("ends at line 1", "standard input needs 2")


def test_the_references_cannot_be_overwritten(write):
    files = "--prompts", write("s.txt", "a\n"), "--references", write("r.txt", "A\n")
    decode("run", *files, "-o", "r.txt", "--overwrite").refused("also an input")


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (["x", "y"], 1),
        (["x", "y"], "1.0"),
        (["x", "y"], "(b)"),
        (["x", "y"], " y"),
        (["x", "y"], 2),
        ('["x", "y"]', "B"),
        ("['x', 'y']", "B"),
        ({"text": ["x", "y"], "label": ["1", "2"]}, "2"),
        ({"text": ["x", "y"], "label": ["B", "A"]}, "A"),
        ([{"text": "x", "label": "F"}, {"text": "y", "label": "G"}], "G"),
        ({"a": "x", "b": "y"}, "b"),
    ],
)
def test_options_are_lettered_and_the_reference_is_a_letter(write, choices, answer):
    write("p.jsonl", jsonl({"question": "Q", "choices": choices, "reference": answer}))
    assert pairs("p.jsonl", template=LETTERED) == [("Q\nA. x\nB. y", "B")]


@pytest.mark.parametrize(("form", "text"), [("A)", "A) x\nB) y"), ("(A)", "(A) x\n(B) y"), ("A:", "A: x\nB: y")])
def test_columns_are_lettered_in_the_form_of_the_first_letter(write, form, text):
    write("p.csv", "opa,opb,opc,reference\nx,y,,0\n")
    assert pairs("p.csv", template=f"{{opa, opb,opc:{form}}} {{a,b}}") == [(f"{text} {{a,b}}", "A")]


@pytest.mark.parametrize(
    ("answers", "letters", "reading"),
    [
        ([1, 0], "BA", "index from 0"),
        ([1, 3], "AC", "index from 1"),
        ([1, 7], "CB", "text"),
        ([1, 2], "BC", "index from 0"),
    ],
)
def test_the_whole_file_decides_how_references_are_read(write, caplog, answers, letters, reading):
    write("p.jsonl", jsonl(*({"question": "Q", "choices": [5, 7, 1], "reference": one} for one in answers)))
    assert [reference for _, reference in pairs("p.jsonl", template=LETTERED)] == list(letters)
    assert pairs("p.jsonl", template=LETTERED, limit=1)[0][1] == letters[0]
    assert f"an option's {reading}," in caplog.text


def test_several_right_options(write):
    rows = [{"question": "Q", "choices": ["x", "y", "z"], "reference": one} for one in ([0, 2], "A, C", "BC")]
    found = pairs(write("p.jsonl", jsonl(*rows)), template=LETTERED)
    assert [reference for _, reference in found] == [["A", "C"], "A, C", "BC"]


def test_a_letter_is_not_taken_for_an_options_text(write):
    rows = [{"question": "Q", "choices": choices, "reference": "A"} for choices in (["O", "A"], ["x", "y"])]
    assert [reference for _, reference in pairs(write("p.jsonl", jsonl(*rows)), template=LETTERED)] == ["A", "A"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": "E"}, "p.jsonl:2: the reference 'E' is no option's letter"),
        ({"choices": "x|y"}, "--split choices=SEPARATOR"),
        ({"choices": {"texts": ["x"]}}, "choices.texts"),
        ({"choices": list(range(27))}, "27 options"),
    ],
)
def test_a_bad_question_fails_alone(write, changes, message):
    good = {"question": "Q", "choices": ["x", "y"], "reference": "A"}
    first, second = pairs(write("p.jsonl", jsonl(good, good | changes)), template=LETTERED)
    assert (first[1], message in second[0]) == ("A", True)


def test_each_template_has_its_own_choices_and_reference_for_classify(write):
    write("p.csv", "question,A,B,reference\nQ,x,y,1\n")
    templates = ["{question} {A,B:A.}", "{question}"]
    [prompt] = PromptSource("p.csv", template=templates, fields=["choices=A,B"], key_fields=["choices"])
    found = [(one.fields["choices"], one.reference) for one in map(prompt.for_template, templates)]
    assert found == [(["A", "B"], "B"), (["x", "y"], "1")]


def test_a_misspelt_field_of_options_is_an_error(write):
    with pytest.raises(DecodeError, match="the fields here are question, choices"):
        PromptSource(write("p.jsonl", jsonl({"question": "Q", "choices": ["x"]})), template="{question}{chioces:A.}")


def test_the_workbench_lays_out_options_too():
    record = {"question": "a", "choices": ["b", "c"], "reference": 1}
    [output] = table([0, 1, 2]).generate(record, template=LETTERED, max_new_tokens=1)
    assert (output.prompt, output.reference) == ("a\nA. b\nB. c", "B")
