"""Options that answer from a summary give what the whole row gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from decodecli.decoding.lazy_options import raw_options
from decodecli.decoding.options import Options
from decodecli.models.logits import Logits
from decodecli.models.runners.transfer import Summariser
from tests.support.table import SHIPPED_FOR_ANY_MODEL, table

SIZE = 300
WATCHED = [0, 7, 299]


def summarised(values):
    summariser = Summariser(WATCHED, torch.device("cpu"))
    rows = torch.tensor(np.atleast_2d(values))
    return summariser.to_host(rows, summariser.summarise(rows), [False] * len(rows), [])[0]


def rows():
    chance = np.random.default_rng(0)
    smooth = (chance.normal(size=SIZE) * 3).astype(np.float32)
    return {
        "smooth": smooth,
        "ties": np.round(smooth),
        "flat": np.zeros(SIZE, np.float32),
        "few": np.where(np.arange(SIZE) % 50 == 3, smooth, -np.inf),
        "holes": np.where(np.arange(SIZE) % 2, smooth, -np.inf),
        "sure of a watched token": np.where(np.arange(SIZE) == 7, 60, smooth),
        "masked": np.where(np.arange(SIZE) % 3, smooth, np.finfo(np.float32).min),
        "far from zero": smooth - 1000,
    }


CHANGES = {
    "none": lambda options: options,
    "watched removed": lambda options: options.remove(WATCHED),
    "others removed": lambda options: options.remove(range(100, 200)),
    "best removed": lambda options: options.remove([options.best()] * 2),
    "normalised": lambda options: options.normalised().remove([7]),
    "cooled": lambda options: options.remove([7]).divided_by(0.3),
    "top few": lambda options: options.divided_by(1.7).top(20),
    "top many": lambda options: options.top(100),
    "high floor": lambda options: options.at_least(options.moments.peak - 2),
    "low floor": lambda options: options.at_least(options.moments.peak - 12),
    "floor above all": lambda options: options.at_least(1e9),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("row", rows())
@pytest.mark.parametrize("change", CHANGES)
def test_every_answer_is_the_whole_rows(row, change):
    values = rows()[row]
    sketch = CHANGES[change](raw_options(summarised(values)[0]))
    whole = CHANGES[change](Options.dense(values))
    near = {"abs": 2e-4, "rel": 1e-6}
    assert (sketch.kept, sketch.best()) == (whole.kept, whole.best())
    assert sketch.moments == pytest.approx(whole.moments, **near)
    assert [sketch.head(count) for count in (0, 3, 64, 200)] == [whole.head(count) for count in (0, 3, 64, 200)]
    assert [token for token, _ in sketch.ranked(4)] == [token for token, _ in whole.ranked(4)]
    held = whole.head(SIZE)
    assert [sketch.rank(token) for token in held] == [whole.rank(token) for token in held]
    logprobs = [whole.logprob(token) for token in range(SIZE)]
    assert [sketch.logprob(token) for token in range(SIZE)] == pytest.approx(logprobs, **near)


@pytest.mark.parametrize("row", rows())
@pytest.mark.parametrize("count", [0, 3, 64, 1000])
def test_alternatives(row, count):
    found = summarised(rows()[row])[0].likeliest(count)
    expected = Logits(rows()[row]).likeliest(count)
    assert [token for token, _ in found] == [token for token, _ in expected]
    assert dict(found) == pytest.approx(dict(expected), abs=1e-5)


def test_a_plug_in_may_replace_its_fields():
    values = rows()["smooth"]
    replaced = replace(raw_options(summarised(values)[0]), values=-values)
    assert (replaced.best(), replaced.kept) == (values.argmin(), SIZE)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [7, 150, slice(None)])
def test_a_broken_row_shows_in_its_summary(bad, where):
    values = rows()["smooth"]
    values[where] = bad
    assert not np.isfinite(raw_options(summarised(values)[0]).moments.peak)


@pytest.mark.parametrize("profile", SHIPPED_FOR_ANY_MODEL)
def test_every_shipped_profile_decodes_the_same(profile):
    chain = np.round(np.random.default_rng(1).normal(size=(SIZE, SIZE)) * 4, 2)
    plain, remote = (table(chain, eos=[7]) for _ in range(2))
    forward = remote._model.runner.forward

    def on_a_device(row):
        [moved] = summarised(row.values)
        moved.exits = row.exits
        return moved

    remote._model.runner.forward = lambda feeds: [
        replace(reading, logits=list(map(on_a_device, reading.logits))) for reading in forward(feeds)
    ]
    found, expected = (list(bench.generate([[3, 4]], profile, max_new_tokens=8, seed=0)) for bench in (remote, plain))
    assert [(one.token_ids, one.error) for one in found] == [(one.token_ids, one.error) for one in expected]
    for ours, theirs in zip(found, expected, strict=True):
        for token, own in zip(ours.tokens, theirs.tokens, strict=True):
            assert (token.rank, token.kept) == (own.rank, own.kept)
            numbers = (own.logprob, own.final_logprob, own.entropy)
            assert (token.logprob, token.final_logprob, token.entropy) == pytest.approx(numbers, abs=1e-5)
