"""A constraint holds all that it seems to, or says why not."""

import json
import random

import jsonschema
import numpy as np
import pytest

from decodecli import DecodeError
from decodecli.decoding.grammar.matching import gist
from decodecli.decoding.grammar.tokens import byte_matcher
from decodecli.profiles.resolve import resolve
from decodecli.stages.constraint import Constraint
from tests.support.command import decode
from tests.support.real import DISTILGPT2, T5, real_bench
from tests.support.table import log, markov, one, table

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
NAMED = {"name": "person", "strict": True, "schema": AGE}
FUNCTION = {"name": "save", "description": "Save it.", "parameters": AGE}


def schema_of(given):
    [profile] = resolve({"strategy": "greedy", "json_schema": given})
    return profile.settings["json_schema"]


@pytest.mark.parametrize("written", [dict, json.dumps])
@pytest.mark.parametrize(
    "envelope",
    [
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {
            "model": "m",
            "messages": [{"role": "user"}],
            "response_format": {"type": "json_schema", "json_schema": NAMED},
        },
        {"text": {"format": {"type": "json_schema", **NAMED}}},
        {"type": "json_object", "schema": AGE},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
        {"name": "save", "input_schema": AGE},
        {"name": "save", "inputSchema": AGE},
        {"toolSpec": {"name": "save", "inputSchema": {"json": AGE}}},
        {"generationConfig": {"responseMimeType": "application/json", "responseSchema": AGE}},
        {"model": "m", "format": AGE},
        {"guided_json": AGE},
    ],
    ids=lambda envelope: "+".join(envelope),
)
def test_envelopes_are_opened(envelope, written):
    assert schema_of(written(envelope)) == AGE


def test_a_file_of_one_tool_and_json_mode():
    assert schema_of(json.dumps([FUNCTION])) == AGE
    assert schema_of({"type": "json_object"}) == {"type": "object"}


@pytest.mark.parametrize(
    "schema",
    [AGE, json.dumps(AGE), {}, {"title": "Any"}, {"type": "object", "properties": {"schema": AGE, "name": {}}}],
)
def test_a_plain_schema_is_kept_as_given(schema):
    assert schema_of(schema) == schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"name": "string", "age": "integer"}, "constrains nothing"),
        ({"name": {"type": "string"}, "parameters": {"type": "array"}}, "constrains nothing"),
        ({"title": "Person", "fields": AGE}, "(fields)"),
        ({"name": "person", "schema": {"age": "integer"}}, "(age)"),
        ({"name": "save", "parameters": {}}, "constrains nothing"),
        ({"tools": [FUNCTION, FUNCTION]}, "2 tools"),
        ({**FUNCTION, "required": ["age"]}, "required beside parameters"),
        ({"schema": AGE, "parameters": AGE}, "both"),
        ('{"items": ' * 400 + "{}" + "}" * 400, "json_schema"),
        (
            {"allOf": [AGE, {"patternProperties": {"^age$": {"minimum": 1}}}], "type": "object"},
            "listed elsewhere",
        ),
        ({"$ref": "#/$defs/a", "$defs": {"a": AGE}, "patternProperties": {"^age$": {}}}, "listed elsewhere"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_hold_too_little_is_refused_before_the_model_loads(write, schema, words):
    write("s.json", schema if isinstance(schema, str) else json.dumps(schema))
    decode("run", "a", "--set", "json_schema=s.json", "-m", "./missing").refused(words)


@pytest.mark.parametrize(
    ("schema", "notes"),
    [
        ({**AGE, "title": "A", "x-own": 1}, []),
        ({**AGE, "requierd": ["age"]}, ["requierd is not a keyword, so it has no effect; did you mean required?"]),
        ({"type": "array", "items": {"typ": "string"}}, ["typ is not a keyword"]),
        ({"properties": AGE["properties"]}, ['add "type": "object"']),
        ({"title": "string", "description": "string"}, ["any JSON fits"]),
    ],
)
def test_parts_that_hold_nothing_get_a_note(schema, notes):
    found = list(Constraint(json_schema=schema).notes(None))
    assert len(found) == len(notes)
    assert all(words in note for words, note in zip(notes, found, strict=True))


def random_text(grammar, rng):
    """A walk through the grammar's bytes, which leans towards commas and ends."""
    matcher = byte_matcher(grammar)
    text = bytearray()
    while not matcher.is_accepting():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:128]).tolist()
        assert allowed and not matcher.is_error(), text
        text.append(rng.choices(allowed, [30 if byte in b',"}]' else 1 for byte in allowed])[0])
        matcher.consume_token(text[-1])
    return text.decode()


@pytest.mark.parametrize("additional", [False, {"type": "null"}], ids=["closed", "open"])
@pytest.mark.parametrize("required", [[], ["a"], ["a", "b", "c"]], ids=str)
@pytest.mark.parametrize("patterns", [["^a$"], ["^(a|b)$"], ["^a"], ["^[abc]$"], ["^a$", "^c"]], ids=str)
def test_patterns_that_overlap_properties(patterns, required, additional):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "integer", "maximum": 7}, "b": {"type": "integer", "maximum": 9}},
        "patternProperties": {pattern: {"enum": [5, 8]} for pattern in patterns},
        "required": required,
        "additionalProperties": additional,
    }
    if "c" in required and additional is False and not any("c" in pattern for pattern in patterns):
        with pytest.raises(DecodeError, match="nsatisfiable"):
            schema_of(schema)
        return
    grammar = Constraint(json_schema=schema).compiled
    for seed in range(8):
        jsonschema.validate(json.loads(random_text(grammar, random.Random(seed))), schema)


@pytest.mark.parametrize(
    ("keys", "character"),
    [({"json_schema": AGE}, "{"), ({"choices": ["ab", "aж"]}, "ж"), ({"regex": r"a\nb"}, r"\\n")],
)
def test_what_the_tokenizer_cannot_spell_is_refused(keys, character):
    with pytest.raises(DecodeError, match=f"this tokenizer cannot spell `{character}`"):
        one(table(markov(4, 0), eos=[3]), **keys)


@pytest.mark.parametrize(("regex", "text"), [("[ab]cжa", "ac"), ("[ab][ж-я]", "a")])
def test_a_character_that_is_missing_later_fails_that_output(regex, text):
    output = one(table(log([0.4, 0.3, 0.2, 0.1]), eos=[3]), regex=regex)
    assert (output.text, output.finish_reason) == (text, "error")
    assert "this tokenizer cannot spell `ж`" in output.error


def test_the_parsers_state_is_never_shown():
    matcher = byte_matcher(Constraint(regex="a").compiled)
    matcher.consume_token(ord("b"))
    assert "<state>" in matcher.get_error()
    assert gist(matcher.get_error()).endswith("fails parse")


@pytest.mark.real
def test_t5_has_no_brace_but_has_russian_words():
    with pytest.raises(DecodeError, match=r"this tokenizer cannot spell `\{`"):
        real_bench(T5).generate("hello", json_schema=AGE)
    outputs = list(
        real_bench(T5).generate(
            "hello", "sample,temperature=100", choices=["да", "нет"], seed=0, num_return_sequences=12
        )
    )
    assert {(output.text, output.error) for output in outputs} == {("да", None), ("нет", None)}


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "keys", "noted"),
    [
        ("The sky on a clear day is", {"choices": ["blue", "red"]}, True),
        ("Colour:", {"regex": "blue|red"}, True),
        ("The sky on a clear day is", {"choices": [" blue", " red"]}, False),
        ("The sky on a clear day is", {"regex": " ?(blue|red)"}, False),
        ("The sky on a clear day is\n", {"choices": ["blue", "red"]}, False),
    ],
)
def test_a_constraint_that_forbids_the_usual_space_gets_a_note(prompt, keys, noted):
    [output] = real_bench(DISTILGPT2).generate(prompt, **keys)
    assert output.text.strip() in ("blue", "red")
    assert any("follow the prompt directly" in note for note in output.notes) == noted


@pytest.fixture
def cut(model, write):
    """A command whose outputs for prompts x and z are cut short."""
    lines = [{"id": "x", "prefix": "w5"}, {"id": "y", "prefix": "w4"}, {"id": "z", "prefix": "w5"}]
    write("p.jsonl", "".join(json.dumps({"prompt": "w4", **line}) + "\n" for line in lines))
    return "--prompts", "p.jsonl", "-m", model, "--set", "regex=w4|(w5){9}", "--max-new-tokens", 3


def test_outputs_cut_short_are_counted_and_named(cut):
    summary = "2 outputs cut short of the constraint: prompts x, z"
    lenient = decode("run", *cut)
    assert (lenient.status, lenient.err.splitlines()[-1]) == (0, f"note: {summary}; --strict makes that an error")
    assert decode("run", *cut, "--strict", "-q") == (1, lenient.out, f"error: {summary}\n")
    assert decode("run", *cut, "--strict", "--max-new-tokens", 12).status == 0


@pytest.mark.parametrize("command", ["compare", "sweep"])
def test_strict_names_the_profiles_and_counts_resumed_records(cut, command):
    for _ in range(2):
        result = decode(command, *cut, "-p", "greedy", "-p", "top_k", "-o", "r.jsonl", "--resume", "--strict")
        assert result.status == 1
        assert "error: 4 outputs cut short of the constraint: prompts x, z under greedy, top_k\n" in result.err
