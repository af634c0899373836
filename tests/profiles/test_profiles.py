import json

import jsonschema
import pytest
import yaml

from decodecli import DecodeError
from decodecli.profiles import catalog
from decodecli.profiles.files import SHIPPED, shipped_names
from decodecli.profiles.grid import read_grid
from decodecli.profiles.resolve import from_mapping, resolve
from decodecli.profiles.schema import json_schema
from tests.support.command import decode


def settings(spec, **flags):
    return resolve(spec, from_mapping(flags, "flag"))[0].settings


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("temperature: 1e-4", 1e-4),
        ("temperature: 2", 2.0),
        ("temperature: 0", 0.0),
        ("stop_strings: [no, yes, 1.0, null]", ["no", "yes", "1.0", "null"]),
        ("stop_strings: END", ["END"]),
        ('stop_strings: ["\\n", "###"]', ["\n", "###"]),
        ("top_k: 010", 10),
        ("prefix: 2024-01-01", "2024-01-01"),
        ("prefix: off", "off"),
        ("chat: off", False),
        ("stop_token_ids: [1, [2, 3]]", [1, [2, 3]]),
    ],
)
def test_values_are_typed_by_their_key(write, line, value):
    found = settings(write("p.yaml", f"strategy: sample\n{line}\n"))[line.split(":")[0]]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("top_k: true", ["p.yaml:2", "top_k", "integer"]),
        ("top_k: 1.5", ["p.yaml:2", "top_k"]),
        ("top_p: 1.1", ["p.yaml:2", "top_p", "1"]),
        ("top_p: 0,9", ["p.yaml:2", "decimal point"]),
        ("temperature: .nan", ["p.yaml:2", "finite"]),
        ("stop_strings: ###", ["p.yaml:2", "stop_strings", "quote"]),
        ("stop_strings:\n  - User:", ["p.yaml:2", "stop_strings", "quote"]),
        ("prefix: Answer: yes", ["p.yaml:2", "quote"]),
        ("top_k:\xa05\nseed: 1", ["no-break space"]),
        ("top_k: 1\ntop_k: 2", ["top_k", "lines 2 and 3"]),
        ("stop_strings:\n\t- a", ["p.yaml:3", "tabs"]),
        ("temprature: 1", ["p.yaml:2", "did you mean temperature"]),
        ("penalty_alpha: 0.6", ["p.yaml:2", "would ignore penalty_alpha", "contrastive"]),
        ("trust_remote_code: true", ["p.yaml:2", "--trust-remote-code"]),
        ("prefix: !!python/object/apply:os.getcwd []", ["p.yaml:2", "tags"]),
        ("min_new_tokens: 65", ["p.yaml:2", "max_new_tokens"]),
        ("extends: p.yaml", ["p.yaml:2", "circle"]),
        ("extends: topp", ["p.yaml:2", "did you mean top_p"]),
    ],
)
def test_errors_give_the_file_line_and_key_before_a_model_loads(write, text, words):
    write("p.yaml", f"strategy: sample\n{text}\n")
    decode("run", "Hi", "-p", "p.yaml", "-m", "./no-model").refused(*words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        ("- a", "key: value"),
        ("top_k: 5", "strategy is required"),
        ("strategy: top_p", "needs the key top_p"),
        ("strategy: bean", "did you mean beam"),
        ("strategy: beam\ntemperature: 2", "do_sample"),
        ("strategy: beam\nnum_return_sequences: 5", "above num_beams"),
        ("strategy: greedy\nnum_return_sequences: 2", "would be the same"),
    ],
)
def test_unusable_profiles(write, text, words):
    decode("profile", "check", write("p.yaml", text)).refused("p.yaml", words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_endings_change_nothing(write, encoding):
    text = "strategy: top-p\ntop_p: 0.5\nprefix: |\n  café\n  two\n"
    found = settings(write("a.yaml", text.replace("\n", "\r\n").encode(encoding)))
    assert (found, found["prefix"]) == (settings(write("b.yaml", text)), "café\ntwo\n")


def test_precedence(write):
    write("base/a.yaml", "name: a\nextends: top_p\ntop_k: 7\ntemperature: 2\nseed: 1\nprefix: x")
    write("base/b.yaml", "extends: a.yaml\ntop_k: 0\nprefix: null")
    [profile] = resolve("base/b.yaml,seed=3", from_mapping({"seed": 2, "temperature": 0.5}, "flag"))
    expected = {"top_p": 0.9, "top_k": 0, "prefix": None, "temperature": 0.5, "seed": 3}
    assert {key: profile.settings[key] for key in expected} == expected
    assert profile.name == "b,seed=3"


def test_a_local_file_beats_a_shipped_profile_and_may_extend_it(write):
    found = settings(write("top_p.yaml", "extends: top_p.yaml\ntemperature: 2"))
    assert (found["top_p"], found["temperature"]) == (0.9, 2)


def test_inline_overrides_may_hold_commas():
    found = settings('greedy,prefix=Well, yes,stop_strings=[a, "b,c"],suppress_tokens=[1,2]')
    assert (found["prefix"], found["stop_strings"], found["suppress_tokens"]) == ("Well, yes", ["a", "b,c"], [1, 2])


def test_a_flag_goes_to_the_profiles_that_take_it():
    greedy, top_p, contrastive = resolve(["greedy", "top_p", "contrastive"], from_mapping({"top_k": 9}, "--top-k"))
    assert [profile.settings.get("top_k") for profile in (greedy, top_p, contrastive)] == [None, 9, 4]
    with pytest.raises(DecodeError, match="none of these profiles takes top_k"):
        resolve(["greedy", "beam"], from_mapping({"top_k": 9}, "--top-k"))


def test_names():
    specs = ["greedy", "greedy", {"strategy": "top-k", "top_k": 2}, {"extends": "beam", "name": "wide"}]
    assert [profile.name for profile in resolve(specs)] == ["greedy", "greedy-2", "top_k", "wide"]


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_profiles_are_valid_and_show_reads_back(write, name):
    schema = json.loads(decode("profile", "schema").out)
    jsonschema.validate(yaml.safe_load((SHIPPED / f"{name}.yaml").read_text()), schema)
    assert settings(write("shown.yaml", decode("profile", "show", name).out)) == settings(name)
    assert name in decode("profile", "list").out


def test_the_schema_refuses_what_we_refuse():
    schema = jsonschema.Draft202012Validator(json.loads(decode("profile", "schema").out))
    verdicts = [schema.is_valid({"strategy": "sample", **keys}) for keys in ({"top_p": 1}, {"top_p": 2}, {"topp": 1})]
    assert verdicts == [True, False, False]


def test_the_schema_leaves_out_our_own_annotations(monkeypatch):
    declared = {"type": "string", "description": "A key.", "model": True, "per_prompt": True}
    monkeypatch.setattr(catalog, "key_schema", lambda key: declared)
    assert json_schema()["properties"]["prefix"]["anyOf"] == [{"type": "string"}, {"type": "null"}]


@pytest.mark.parametrize(
    ("line", "key", "cause", "hint"),
    [
        ("temprature: 1", "temprature", "unknown key 'temprature'", "did you mean temperature?"),
        ("top_p: 0,9", "top_p", "top_p: 0,9 has a comma", "write it with a decimal point"),
        ("strategy: beam", "strategy", "strategy is set twice, on lines 1 and 2", "remove one"),
        ("json_schema: a.json", "json_schema", "json_schema: cannot read a.json: no such file", None),
        ("prefix: !x a", None, "YAML tags such as !x are not allowed", "quote text that starts with !"),
        (
            "trust_remote_code: 1",
            "trust_remote_code",
            "a profile cannot turn on remote code",
            "pass trust_remote_code=True",
        ),
    ],
)
def test_an_error_keeps_its_place_key_and_hint_apart(write, line, key, cause, hint):
    with pytest.raises(DecodeError) as caught:
        resolve(write("p.yaml", f"strategy: sample\n{line}\n"))
    error = caught.value
    assert (error.kind, error.where, error.key, error.cause, error.hint) == ("setting", ("p.yaml:2",), key, cause, hint)


@pytest.mark.parametrize("values", ["1,1", "", "1:2:0", "[1]", "[1", "1:99999:1"])
def test_a_grid_error_has_its_place_and_key(values):
    with pytest.raises(DecodeError) as caught:
        read_grid([f"top_k={values}"])
    assert (caught.value.where, caught.value.key) == (("--grid",), "top_k")


@pytest.mark.parametrize("text", [r'"\q"', r'"\U99999999"'])
def test_an_override_with_an_invalid_escape_is_plain_text(text):
    assert settings(f"greedy,prefix={text}")["prefix"] == text
