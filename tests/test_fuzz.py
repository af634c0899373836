"""The readers return the right value for valid input, and a result or a `DecodeError` for anything else.

Each test checks valid input first, since a reader that refused everything would pass the rest of it.

`pytest tests/test_fuzz.py --hypothesis-profile long` runs this at length.
"""

import contextlib
import csv
import io
import json
import tempfile
from pathlib import Path
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodecli import DecodeError
from decodecli.profiles import catalog
from decodecli.profiles.dialects import translate
from decodecli.profiles.grid import read_grid
from decodecli.profiles.resolve import resolve
from decodecli.profiles.schema import to_yaml
from decodecli.prompts.formats import ENDINGS
from decodecli.prompts.layout import FIELDS
from decodecli.prompts.prompt import to_prompt, with_last_message
from decodecli.prompts.sources import PromptSource
from decodecli.records import saved
from decodecli.render.safe import json_line
from decodecli.study.collection import Collection
from decodecli.study.measure import measure
from decodecli.study.report import ReportSettings
from tests.support.table import markov, one, table

SCRAPS = [
    *"[]{}:,-#&*!|>'\"%@`?~=\\\n\r\t .0;\0\ufeff\u2028é",
    *("null", "true", "no", "1", "0.5", "1e999", "-1", ".nan", "9" * 40, "&a ", "*a", "---\n", "<<: ", "\\U99999999"),
    *("beam", "greedy", "top_k", "a.json", "mbr", "prompt", "id", "messages", "prompt_ids", "role"),
]
TEXT = st.lists(st.sampled_from(SCRAPS) | st.text(max_size=3), max_size=8).map("".join)
KEY = st.sampled_from(catalog.known_keys())
SCALAR = st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | st.floats(0, 1) | TEXT
VALUE = st.recursive(
    SCALAR, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3), max_leaves=5
)
STRATEGY = st.sampled_from(list(catalog.all_strategies()))
RECORD_KEY = st.sampled_from(
    [*FIELDS, "negative_prompt", "role", "content", "question", "answer", "turns", "conversations", "body"]
)
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": VALUE})
PROMPT_RECORD = st.dictionaries(RECORD_KEY, VALUE | st.lists(MESSAGE, max_size=2), max_size=3)
THEIR_KEYS = [
    *("samplers", "repeat_penalty", "repeat_last_n", "mirostat", "mirostat_mode", "n_predict", "max_tokens", "stop"),
    *("sequence_bias", "bad_words_ids", "sampler_priority", "dynatemp_range", "dynamic_temperature", "ignore_eos"),
    *("structured_outputs", "n", "repetition_penalty_range", "temperature_last", "do_sample", "logit_bias"),
    *(
        "response_format",
        "best_of",
        "reasoning_effort",
        "messages",
        "options",
        "format",
        "think",
        "TEMPLATE",
        "MESSAGE",
    ),
]
RECORD = one(table(markov(3, 0)), max_new_tokens=2).to_dict()
# Every engine but OpenAI can hold these settings.
SAMPLING = st.fixed_dictionaries(
    {"temperature": st.floats(0.1, 2), "top_k": st.integers(1, 500), "repetition_penalty": st.floats(1, 3)}
)
VALID_TEXT = st.text("ab é好🙂,;:#'\"\\[]{}\t", max_size=8).map("x{}".format)


@contextlib.contextmanager
def file_of(name, content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        yield str(Path(folder, name))


def may_refuse():
    return contextlib.suppress(DecodeError)


def values_of(settings, keys):
    return {key: settings.get(key) for key in keys}


def prompt_file(ending, texts):
    """The bytes of a valid file of prompts."""
    records = [{"id": str(number), "prompt": text} for number, text in enumerate(texts, 1)]
    match ENDINGS.get(ending):
        case "parquet":
            pq.write_table(pa.Table.from_pylist(records), content := io.BytesIO())
            return content.getvalue()
        case "csv" | "tsv":
            writer = csv.DictWriter(text := io.StringIO(), records[0], delimiter="," if ending == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(records)
            return text.getvalue().encode()
        case "json":
            return json.dumps(records).encode()
        case "jsonl":
            return "\n".join(map(json.dumps, records)).encode()
    return "\n".join(texts).encode()


@given(SAMPLING, VALID_TEXT, STRATEGY, st.lists(st.tuples(KEY, TEXT), max_size=2), st.just(b"") | st.binary(max_size=8))
def test_profile_files(sampling, prefix, strategy, lines, tail):
    valid = {"strategy": "sample", "prefix": prefix, **sampling}
    with file_of("p.yaml", to_yaml(valid)) as path:
        assert values_of(resolve(path)[0].settings, valid) == valid

    text = f"strategy: {strategy}\n" + "".join(f"{key}: {value}\n" for key, value in lines)
    profiles = []
    with file_of("p.yaml", text.encode() + tail) as path, may_refuse():
        profiles = resolve(path)
    for profile in profiles:
        json_line(profile.settings)
        with file_of("p.yaml", to_yaml(profile.settings)) as path:
            assert resolve(path)[0].settings == profile.settings


@given(SAMPLING, st.sampled_from(["sample", "beam", "stratified"]) | TEXT, st.lists(st.tuples(KEY, TEXT), max_size=2))
def test_overrides(sampling, name, pairs):
    [profile] = resolve("sample" + "".join(f",{key}={value}" for key, value in sampling.items()))
    assert values_of(profile.settings, sampling) == sampling
    with may_refuse():
        assert resolve(name + "".join(f",{key}={value}" for key, value in pairs))


@given(st.lists(st.floats(0, 2), min_size=1, max_size=3, unique=True), st.lists(st.tuples(KEY, TEXT), max_size=2))
def test_grids(temperatures, pairs):
    cells = resolve("sample", {}, read_grid([f"temperature={','.join(map(str, temperatures))}", "top_k=2:6:4"]))
    found = [(cell.settings["temperature"], cell.settings["top_k"]) for cell in cells]
    assert found == [(temperature, top_k) for temperature in temperatures for top_k in (2, 6)]
    with may_refuse():
        assert resolve("sample", {}, read_grid(f"{key}={value}" for key, value in pairs))


@given(SAMPLING, STRATEGY, st.dictionaries(KEY, VALUE, max_size=2))
def test_settings_that_are_accepted_run_and_export(sampling, strategy, keys):
    [output] = table(markov(4, 0)).generate("a", {"strategy": "sample", "max_new_tokens": 3, **sampling})
    assert (output.error, len(output.token_ids), values_of(output.settings, sampling)) == (None, 3, sampling)
    try:
        [profile] = resolve({"strategy": strategy, "max_new_tokens": 3, **keys})
        found = table(markov(4, 0), eos=[3], window=6).generate("a", profile)
    except DecodeError:
        return
    assert json.loads(json_line(next(found).to_dict()))["schema"] == 1
    for dialect in get_args(translate.Dialect):
        assert translate.render(translate.from_profile(profile, dialect).result, dialect)


@pytest.mark.parametrize("dialect", get_args(translate.Dialect))
@given(sampling=SAMPLING, settings=st.dictionaries(KEY | st.sampled_from(THEIR_KEYS), VALUE, max_size=3))
def test_other_engines_settings(dialect, sampling, settings):
    if dialect == "openai":
        sampling = {"temperature": sampling["temperature"]}
    exported = translate.from_profile(resolve({"strategy": "sample", **sampling})[0], dialect)
    imported = translate.to_profile(exported.result, dialect, "theirs")
    assert (exported.lost, imported.lost) == ([], [])
    assert values_of(resolve(imported.result)[0].settings, sampling) == sampling
    with may_refuse():
        assert "strategy" in translate.to_profile(settings, dialect, "theirs").result


@pytest.mark.parametrize("ending", [".txt", *ENDINGS])
@given(
    texts=st.lists(VALID_TEXT, min_size=1, max_size=3),
    start=st.sampled_from(["", "prompt\n", "id,prompt\n", "id;prompt_ids;messages\n", "["]),
    rows=st.lists(TEXT | PROMPT_RECORD.map(json.dumps), max_size=3),
    tail=st.just(b"") | st.binary(max_size=4),
    template=st.sampled_from([None, "{prompt}", "{id}!", "{turns[0]}"]),
    fields=st.sampled_from([[], ["id="], ["prompt=body.x"], ["reference=turns[-1]"]]),
    last=st.sampled_from([None, "reference"]),
)
def test_prompt_files(ending, texts, start, rows, tail, template, fields, last):
    with file_of(f"p{ending}", prompt_file(ending, texts)) as path:
        assert [(int(one.id), one.text, one.error) for one in PromptSource(path)] == [
            (number, text, None) for number, text in enumerate(texts, 1)
        ]
    with file_of(f"p{ending}", (start + "\n".join(rows)).encode() + tail) as path, may_refuse():
        source = PromptSource(path, template=template, fields=fields, last_message=last)
        records = [json_line(output.to_dict()) for output in table([0, 1]).generate(source, max_new_tokens=1)]
        assert len(records) == source.total


@given(VALID_TEXT, VALID_TEXT, PROMPT_RECORD)
def test_any_record_is_a_prompt_or_says_why_not(question, answer, record):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    prompt = with_last_message(to_prompt({"messages": messages}, 1), "reference")
    assert (prompt.error, prompt.messages, prompt.reference) == (None, messages[:1], answer)

    prompt = with_last_message(to_prompt(record, 1), "reference")
    assert prompt.error or prompt.as_given is not None or prompt.token_ids
    json.dumps([prompt.content, prompt.fields, prompt.tools, prompt.chat_template_kwargs], allow_nan=False)


@given(VALID_TEXT, st.dictionaries(st.sampled_from([*RECORD, "given_tokens", "perplexity"]), VALUE, max_size=2))
def test_records(text, changes):
    valid = RECORD | {"prompt": text}
    with file_of("r.jsonl", json.dumps(valid, ensure_ascii=False)) as path:
        assert saved.pick(path, None, None, None).to_dict() == valid
        assert outputs_in_report(path) == 1
    with file_of("r.jsonl", json.dumps(RECORD | changes)) as path:
        with may_refuse():
            assert saved.pick(path, None, None, None).to_dict()["schema"] == 1
        with may_refuse():
            assert outputs_in_report(path) == 1


def outputs_in_report(path):
    collection = Collection()
    collection.read(path)
    return measure(collection, ReportSettings()).profiles[0].outputs
