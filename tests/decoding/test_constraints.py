import json
import re
import sys

import jsonschema
import pytest

from decodecli import DecodeError
from decodecli.profiles.files import MAIN_SIX
from tests.support.command import decode
from tests.support.real import BART, GPT2, SMOL, T5, real_bench
from tests.support.table import EVERY_STRATEGY, SHIPPED_FOR_ANY_MODEL, log, markov, one, table

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "kind": {"enum": ["pet", "wild"]},
    },
    "required": ["name", "legs", "kind"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("profile", [*EVERY_STRATEGY.values(), *SHIPPED_FOR_ANY_MODEL[6:]], ids=str)
@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"regex": "(ab|c){2,3}d"}, "(ab|c){2,3}d"),
        ({"choices": ["cab", "cad", "d"]}, "cab|cad|d"),
        ({"grammar": 'start: "a" pair "d"\npair: "bc" | "cb"'}, "a(bc|cb)d"),
        ({"grammar": 'root ::= "a" [bc] "d"'}, "a[bc]d"),
    ],
)
def test_every_strategy_keeps_to_the_constraint(profile, keys, pattern):
    for output in table(markov(6, 0), eos=[4, 5]).generate("a", profile, **keys):
        assert (output.finish_reason, bool(re.fullmatch(pattern, output.text))) == ("eos", True)
        assert not [note for note in output.notes if "cut short" in note]


def test_the_constraint_comes_before_truncation():
    assert one(table(log([0.9, 0.06, 0.03, 0.01]), eos=[3]), strategy="top_k", top_k=1, regex="c").text == "c"


def test_an_output_cut_short_is_marked():
    output = one(table(markov(4, 0), eos=[3]), regex="abcabc", max_new_tokens=4)
    assert (output.text, output.finish_reason) == ("abca", "length")
    assert output.to_dict()["cut_short"]
    assert output.notes == ["the output was cut short, and does not satisfy regex; raise max_new_tokens"]


def test_a_prefix_is_held_to_the_constraint():
    bench = table(markov(4, 0), eos=[3])
    assert one(bench, regex="abc|bca", prefix="b").text == "bca"
    assert "no token is left after regex" in one(bench, regex="abc", prefix="b").error


def test_score_finds_where_a_text_leaves_the_constraint():
    [output] = table(markov(4, 0), eos=[3]).score({"prompt": "a", "reference": "abb"}, "sample,regex=abc")
    assert [token.terms["removed_by"] for token in output.tokens] == [None, None, "regex"]


@pytest.mark.real
def test_finished_json_fits_its_schema_under_the_six():
    found = list(real_bench(SMOL).generate("Describe an animal in JSON.", MAIN_SIX, json_schema=SCHEMA, seed=0))
    assert [output.finish_reason for output in found] == ["eos"] * 6
    for output in found:
        jsonschema.validate(json.loads(output.text), SCHEMA)


@pytest.mark.real
@pytest.mark.parametrize(("name", "runner"), [(GPT2, "auto"), (T5, "auto"), (BART, "generic")])
def test_other_tokenizers(name, runner):
    choices = ["Guten Tag", "Grüße dich"]
    for output in real_bench(name, runner).generate("Say good day", ["greedy", "beam"], choices=choices):
        assert output.text in choices


@pytest.mark.real
def test_a_first_word_is_matched_without_the_space_that_sentencepiece_drops():
    prompt, labels = (
        "mnli premise: A man is sleeping. hypothesis: A man is awake.",
        ["entailment", "neutral", "contradiction"],
    )
    free, held = real_bench(T5).generate(prompt, ["greedy", {"strategy": "greedy", "choices": labels}])
    assert (held.text, held.token_ids) == ("contradiction", free.token_ids)


def test_selection_prefers_an_output_that_is_complete():
    bench, keys = table(log([0.8, 0.15, 0.05]), eos=[2]), {"regex": "a+b", "max_new_tokens": 4, "seed": 0}
    output = one(bench, strategy="sample", select="mean_logprob", num_return_sequences=20, **keys)
    assert (output.text[-1], "cut_short" in output.to_dict()) == ("b", False)


@pytest.mark.real
def test_explain_shows_a_schema_file_as_a_stage(write):
    write("own/animal.json", json.dumps(SCHEMA))
    write("own/p.yaml", "extends: top_p\njson_schema: animal.json\nmax_new_tokens: 3")
    decode("run", "An animal:", "-m", GPT2, "-p", "own/p.yaml", "-o", "r.jsonl")
    write("own/animal.json", "changed since")
    stages = json.loads(decode("explain", "r.jsonl", "--step", 1, "--format", "json").out)["stages"]
    assert [stage["name"] for stage in stages] == ["raw", "json_schema", "top_p"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("json_schema: {type: objekt}", ["json_schema", "objekt"]),
        ("json_schema: '{\"type\": '", ["json_schema is not valid"]),
        ("json_schema: {type: integer, minimum: 2, maximum: 1}", ["json_schema", "minimum"]),
        ("json_schema: {$ref: '#/$defs/none'}", ["json_schema"]),
        ("json_schema: missing.json", ["json_schema", "missing.json"]),
        ("regex: '(a'", ["regex", "unclosed"]),
        ("grammar: 'start: missing'", ["grammar", "missing"]),
        ("choices: []", ["choices"]),
        ("regex: a\nchoices: [a]", ["keep one"]),
    ],
)
def test_a_bad_constraint_is_refused_before_the_model_loads(write, line, words):
    write("p.yaml", f"strategy: greedy\n{line}")
    decode("run", "a", "-p", "p.yaml", "-m", "./missing").refused("p.yaml:2", *words)


@pytest.mark.parametrize(
    ("module", "profile", "extra"), [("llguidance", "greedy,regex=a", "grammar"), ("sacrebleu", "mbr", "metrics")]
)
def test_a_missing_extra_names_its_command(monkeypatch, model, module, profile, extra):
    monkeypatch.setitem(sys.modules, module, None)
    decode("run", "w4", "-m", model, "-p", profile).refused(f"pip install 'decodecli[{extra}]'")


def test_a_pattern_that_forces_a_vast_text_is_refused():
    with pytest.raises(DecodeError, match="regex makes every output over 100,000 characters long"):
        table([0.0, 0.0, 0.0], eos=(2,)).check("greedy", regex="(a{999}){101}")
