"""Whatever the readers are given, they answer with a result or a `DecodeError`.

`pytest tests/test_fuzz.py --hypothesis-profile long` runs this at length.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import get_args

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
from decodecli.prompts.last_message import with_last_message
from decodecli.prompts.layout import FIELDS
from decodecli.prompts.prompt import to_prompt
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
RECORD_KEY = st.sampled_from([*FIELDS, "role", "content", "question", "answer", "turns", "conversations", "body"])
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": VALUE})
PROMPT_RECORD = st.dictionaries(RECORD_KEY, VALUE | st.lists(MESSAGE, max_size=2), max_size=3)
THEIR_KEYS = [
    *("samplers", "repeat_penalty", "repeat_last_n", "mirostat", "mirostat_mode", "n_predict", "max_tokens", "stop"),
    *("sequence_bias", "bad_words_ids", "sampler_priority", "dynatemp_range", "dynamic_temperature", "ignore_eos"),
    *("structured_outputs", "n", "repetition_penalty_range", "temperature_last", "do_sample", "logit_bias"),
]
RECORD = one(table(markov(3, 0)), max_new_tokens=2).to_dict()


@contextlib.contextmanager
def reading(name, content):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DecodeError):
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        yield str(Path(folder, name))


def check_shows_and_reads_back(profile):
    json_line(profile.settings)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "p.yaml").write_text(to_yaml(profile.settings), "utf-8")
        assert resolve(Path(folder, "p.yaml"))[0].settings == profile.settings


@given(STRATEGY, st.lists(st.tuples(KEY, TEXT), max_size=2), st.just(b"") | st.binary(max_size=8))
def test_profile_files(strategy, lines, tail):
    text = f"strategy: {strategy}\n" + "".join(f"{key}: {value}\n" for key, value in lines)
    profiles = []
    with reading("p.yaml", text.encode() + tail) as path:
        profiles = resolve(path)
    for profile in profiles:
        check_shows_and_reads_back(profile)


@given(st.sampled_from(["sample", "beam", "stratified"]) | TEXT, st.lists(st.tuples(KEY, TEXT), max_size=2))
def test_overrides_and_grids(name, pairs):
    with contextlib.suppress(DecodeError):
        assert resolve(name + "".join(f",{key}={value}" for key, value in pairs))
    with contextlib.suppress(DecodeError):
        assert resolve("sample", {}, read_grid(f"{key}={value}" for key, value in pairs))


@given(STRATEGY, st.dictionaries(KEY, VALUE, max_size=2))
def test_settings_that_are_accepted_run_and_export(strategy, keys):
    try:
        [profile] = resolve({"strategy": strategy, "max_new_tokens": 3, **keys})
        found = table(markov(4, 0), eos=[3], window=6).generate("a", profile)
    except DecodeError:
        return
    assert json.loads(json_line(next(found).to_dict()))["schema"] == 1
    for dialect in get_args(translate.Dialect):
        assert translate.render(translate.from_profile(profile, dialect).result, dialect)


@given(
    st.sampled_from(get_args(translate.Dialect)), st.dictionaries(KEY | st.sampled_from(THEIR_KEYS), VALUE, max_size=3)
)
def test_other_engines_settings(dialect, settings):
    with contextlib.suppress(DecodeError):
        assert "strategy" in translate.to_profile(settings, dialect, "theirs").result


@pytest.mark.parametrize("ending", [".txt", *ENDINGS])
@given(
    start=st.sampled_from(["", "prompt\n", "id,prompt\n", "id;prompt_ids;messages\n", "["]),
    rows=st.lists(TEXT | PROMPT_RECORD.map(json.dumps), max_size=3),
    tail=st.just(b"") | st.binary(max_size=4),
    template=st.sampled_from([None, "{prompt}", "{id}!", "{turns[0]}"]),
    fields=st.sampled_from([[], ["id="], ["prompt=body.x"], ["reference=turns[-1]"]]),
    last=st.sampled_from([None, "reference"]),
)
def test_prompt_files(ending, start, rows, tail, template, fields, last):
    with reading(f"p{ending}", (start + "\n".join(rows)).encode() + tail) as path:
        source = PromptSource(path, template=template, fields=fields, last_message=last)
        records = [json_line(output.to_dict()) for output in table([0, 1]).generate(source, max_new_tokens=1)]
        assert len(records) == source.total


@given(PROMPT_RECORD)
def test_any_record_is_a_prompt_or_says_why_not(record):
    prompt = with_last_message(to_prompt(record, 1), "reference")
    assert prompt.error or prompt.as_given is not None or prompt.token_ids
    json.dumps([prompt.content, prompt.fields, prompt.tools, prompt.chat_template_kwargs], allow_nan=False)


@given(st.dictionaries(st.sampled_from([*RECORD, "given_tokens", "perplexity"]), VALUE, max_size=2))
def test_records(changes):
    with reading("r.jsonl", json.dumps(RECORD | changes)) as path:
        with contextlib.suppress(DecodeError):
            assert saved.pick(path, None, None, None).to_dict()["schema"] == 1
        collection = Collection()
        collection.read(path)
        assert measure(collection, ReportSettings()).profiles[0].outputs == 1
