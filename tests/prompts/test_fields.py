import json

import pytest

from decodecli import DecodeError
from decodecli.prompts.prompt import to_prompt, with_last_message
from decodecli.prompts.sources import PromptSource
from tests.support.command import decode
from tests.support.table import table

USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def read(write):
    def read(*records, **options):
        return list(PromptSource(write("p.jsonl", "\n".join(map(json.dumps, records))), **options))

    return read


def test_fields_and_a_template_reach_the_records(write, model):
    write("p.json", json.dumps([{"ID": "c-1", "Body": "w4", "Question": "w5", "Answer": 51.0, "Type": "Sum"}]))
    options = "--template", "{Body} {Question}", "--field", "id=ID", "--field", "reference=Answer"
    result = decode("run", "-m", model, "--prompts", "p.json", *options, "--max-new-tokens", 1, "--format", "jsonl")
    [record] = result.records
    assert (result.status, record["id"], record["prompt"], record["reference"]) == (0, "c-1", "w4 w5", "51.0")
    assert record["fields"] == {"Body": "w4", "Question": "w5", "Type": "Sum"}


@pytest.mark.parametrize(
    ("path", "text"),
    [("turns[0]", "a"), ("turns[-1]", "b"), ("Body.items[0].text", "c"), ("x.y", "d"), ("cell[1]", "f")],
)
def test_paths_are_the_same_in_field_and_template(read, path, text):
    record = {"turns": ["a", "b"], "body": {"items": [{"text": "c"}]}, "x.y": "d", "cell": '["e", "f"]'}
    assert read(record, fields=[f"prompt={path}"])[0].text == text
    assert read(record, template=f"<{{{path}}}>")[0].text == f"<{text}>"


def test_a_path_from_no_field_stays_in_a_template(read, caplog):
    assert read({"prompt": "a"}, template="{prompt} {self.name}")[0].text == "a {self.name}"
    assert "{self.name}" in caplog.text
    with pytest.raises(DecodeError, match="the fields here are prompt"):
        read({"prompt": "a"}, template="{self.name}")


def test_a_displaced_field_is_kept(read):
    record = {"id": 7, "prompt": "a", "messages": [USER], "reference": "b", "gold": "c"}
    [prompt] = read(record, fields=["reference=gold", "id=", "messages=messages"])
    assert (prompt.id, prompt.as_given, prompt.reference) == ("1", [USER], "c")
    assert prompt.fields == {"id": 7, "prompt": "a", "reference": "b"}


def test_the_caller_names_the_profile_keys_that_a_prompt_may_set(read):
    record = {"prompt": "a", "Style Guide": "b", "other": "c"}
    assert read(record)[0].fields == {"Style Guide": "b", "other": "c"}
    assert read(record, key_fields=["style_guide"])[0].fields == {"style_guide": "b", "other": "c"}
    assert read(record, key_fields=["tone"], fields=["tone=other"])[0].fields == {"Style Guide": "b", "tone": "c"}
    with pytest.raises(DecodeError, match="other should be text"):
        read(record | {"other": 5}, key_fields=["other"])


def test_commands_and_the_workbench_know_the_per_prompt_keys(write):
    record = {"prompt": "a", "Negative Prompt": "b"}
    assert next(table([0, 1]).generate(record, max_new_tokens=1)).fields == {"negative_prompt": "b"}
    prompts = write("p.jsonl", '{"prompt": "a", "negative_prompt": 5}')
    decode("sweep", "--dry-run", "--prompts", prompts).refused("negative_prompt should be text")


def test_a_table_with_its_own_names(write):
    write("p.csv", "Export\n\nKey;Source Text;Gold;Note;Note\n k ;a;;x;y\nl;b;c;;\n")
    first, second = PromptSource("p.csv", fields=["id=key", "prompt=Source Text", "reference=Gold"])
    assert (first.id, first.text, first.reference, second.reference) == ("k", "a", None, "c")
    assert first.fields == {"Note": "x", "Note (2)": "y"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["prompt"]}, "expected NAME=SOURCE"),
        ({"fields": ["refrence=q"]}, "did you mean reference"),
        ({"fields": ["q=prompt"]}, "did you mean prompt=q"),
        ({"fields": ["id=q", "id=r"]}, "gives id twice"),
        ({"fields": ["prompt=r"]}, "finds nothing; the fields here are q"),
        ({"fields": ["prompt=q", "reference=r"]}, "reference=r finds nothing in any record"),
        ({"fields": ["prompt=q"], "template": "{q}"}, "both give the prompt"),
    ],
)
def test_mistakes_in_field(read, options, message):
    with pytest.raises(DecodeError, match=message):
        read({"q": "a"}, **options)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"custom_id": "r", "method": "POST", "body": {"messages": [USER]}}, ("r", [USER], None)),
        ({"custom_id": "r", "body": {"prompt": "a"}}, ("r", "a", None)),
        (
            {"id": "s", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            ("s", [USER, ANSWER], None),
        ),
        ({"question_id": 81, "turns": ["a", "b"], "reference": ["c", "d"]}, ("81", "a", "c")),
        ({"turns": [USER]}, ("1", [USER], None)),
        ({"prompt": [USER]}, ("1", [USER], None)),
        ({"Question": "a", "Answer": 4}, ("1", "a", "4")),
        ({"question": "a", "answers": {"text": ["b", "c"], "answer_start": [0, 5]}}, ("1", "a", ["b", "c"])),
        ({"question": "a", "answer": "b", "reference": "c"}, ("1", "a", "c")),
    ],
)
def test_known_shapes(read, caplog, record, expected):
    [prompt] = read(record)
    assert (prompt.id, prompt.as_given, prompt.reference) == expected
    assert "reading the records as" in caplog.text


def test_a_shape_in_a_table_is_noted_once(write, caplog):
    found = PromptSource(write("p.csv", "question,answer\na,b\nc,\n"), template="Q: {prompt}")
    assert [(prompt.text, prompt.reference) for prompt in found] == [("Q: a", "b"), ("Q: c", None)]
    assert ["--field prompt=question --field reference=answer" in note for note in caplog.messages] == [True]


def test_the_note_names_what_the_model_does_not_see(read, caplog):
    assert read({"Body": "a", "Question": "b", "Answer": 1})[0].text == "b"
    assert "the model does not see Body (" in caplog.text


def test_a_shape_does_not_change_what_was_readable_without_it(read, caplog):
    assert read({"question": "a", "answer": "b"}, template="{question}")[0].reference is None
    assert "add --field reference=answer" in caplog.text


@pytest.mark.parametrize(("given", "kept"), [(3, "3"), (True, "true"), (["a", 2.5], ["a", "2.5"]), ([], None)])
def test_references(given, kept):
    prompt = to_prompt({"prompt": "a", "reference": given}, 1)
    assert (prompt.reference, prompt.error) == (kept, None)


def test_score_takes_only_one_reference(write, model):
    write("p.jsonl", '{"prompt": "w4", "reference": [" w5"]}\n{"prompt": "w4", "reference": [" w5", " w6"]}')
    result = decode("score", "-m", model, "--prompts", "p.jsonl", "--format", "jsonl")
    one, two = result.records
    assert (result.status, one["error"], len(one["tokens"])) == (1, None, 1)
    assert "it has 2 references" in two["error"]


@pytest.mark.parametrize("name", ["reference", "reference_ids", "tools", "chat_template_kwargs"])
def test_a_field_that_decoding_can_do_without_never_fails_it(caplog, name):
    prompt = to_prompt({"prompt": "a", name: [["odd"]]}, 1)
    assert (prompt.error, getattr(prompt, name), prompt.fields) == (None, None, {name: [["odd"]]})
    assert f"{name} should be" in caplog.text


@pytest.mark.parametrize("write_as", [lambda value: value, json.dumps])
def test_messages_tools_and_switches_are_kept_whole(write_as):
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"}
    messages = [parts, CALL, {"role": "tool", "content": "4", "tool_call_id": "c"}, ANSWER | {"reasoning": "so"}]
    record = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    prompt = to_prompt({name: write_as(value) for name, value in record.items()}, 1)
    assert {name: getattr(prompt, name) for name in record} == record
    assert (prompt.error, prompt.fields) == (None, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [([{"type": "image_url", "image_url": {}}], "type image_url"), (None, "needs a content"), ([5], "the parts of")],
)
def test_messages_that_are_not_text_are_refused(content, message):
    assert message in str(to_prompt([{"role": "user", "content": content}], 1).error)


def test_an_unusual_role_is_kept_with_a_note(caplog):
    assert to_prompt([{"role": "User", "content": "Hi"}], 1).messages[0]["role"] == "User"
    assert "the role 'User'" in caplog.text


def test_a_prompt_beside_messages_must_repeat_one():
    assert to_prompt({"prompt": "Hi", "messages": [USER]}, 1).as_given == [USER]
    assert "has both" in str(to_prompt({"prompt": "Bye", "messages": [USER]}, 1).error)


@pytest.mark.parametrize(
    ("choice", "scoring", "own", "expected"),
    [
        ("reference", False, None, ([USER], "Hello", {})),
        ("reference", False, "x", ([USER], "Hello", {"reference": "x"})),
        ("continue", True, None, ([USER, ANSWER], None, {})),
        (None, False, None, ([USER, ANSWER], None, {})),
        (None, True, None, ([USER], "Hello", {})),
        (None, True, "x", ([USER, ANSWER], "x", {})),
    ],
)
def test_the_last_message(choice, scoring, own, expected):
    prompt = with_last_message(to_prompt({"messages": [USER, ANSWER], "reference": own}, 1), choice, scoring=scoring)
    assert (prompt.messages, prompt.reference, prompt.fields) == expected


def test_last_messages_that_make_no_reference(read):
    call, asked, alone = read([USER, CALL], [USER], [ANSWER], last_message="reference")
    assert (call.messages, call.reference, call.fields) == ([USER], None, {"last_message": CALL})
    assert (asked.messages, asked.error) == ([USER], None)
    assert "leaves no prompt" in str(alone.error)
