"""The check `sampler`. Every simulated token is drawn through the real stages."""

import threading

import numpy as np
import pytest

from decodecli.decoding.options import Options
from decodecli.diffing.sampler import check_sampler, read_request
from decodecli.diffing.sampler_fit import fit
from decodecli.diffing.sampler_model import (
    OFF,
    WHOLE_TEXT,
    Likelihood,
    Sampler,
    Step,
    column_edges,
    summarise,
)
from decodecli.errors import DecodeError
from decodecli.profiles.resolve import resolve
from decodecli.workbench.workbench import Workbench
from tests.remote.conftest import Mock
from tests.support.table import table

SIZE = 300


def peaked_rows(count):
    """Sorted logits whose probabilities follow power laws, from flat to near certain."""
    return 12 - np.random.default_rng(0).uniform(1.1, 4, (count, 1)) * np.log(np.arange(1, SIZE + 1))


def column_chances(rows, sampler):
    [profile] = resolve({"strategy": "sample", **sampler.to_settings()})
    stages, chances = profile.active_stages, []
    for row in rows:
        options = Options.dense(row.astype(np.float32))
        for stage in stages:
            options = stage.apply(options, None)
        dense = np.zeros(len(row))
        dense[options.ids] = np.exp(options.logprobs())
        chances.append(np.add.reduceat(dense, column_edges(len(row))[:-1]))
    return np.array(chances)


@pytest.mark.parametrize(
    ("asked", "ran", "named"),
    [
        (Sampler(0.8, top_k=40, top_p=0.9), Sampler(0.8, top_k=40, top_p=0.9), []),
        (Sampler(top_p=0.9), Sampler(), ["top_p"]),
        (Sampler(top_k=40), Sampler(), ["top_k"]),
        (Sampler(0.8), Sampler(1.0), ["temperature"]),
    ],
)
def test_a_simulated_fault_is_named_alone(asked, ran, named):
    rows = peaked_rows(2000)
    chosen = (column_chances(rows, ran).cumsum(axis=1) > np.random.default_rng(1).random((2000, 1))).argmax(axis=1)
    columns = [summarise(row) for row in rows]
    repeats = {WHOLE_TEXT: np.zeros((2, len(columns[0])))}
    steps = [Step(logits, one, repeats=repeats) for logits, one in zip(columns, chosen, strict=True)]
    result = fit(Likelihood(steps, SIZE, 0.02), asked, {*OFF, "order"})
    assert (result.differences, result.misfit, result.found.to_settings()) == (named, None, ran.to_settings())


@pytest.mark.parametrize(
    ("override", "named"), [({}, None), ({"top_p": 1.0}, "top_p"), ({"repetition_penalty": 1.2}, "repetition_penalty")]
)
def test_a_mock_server_with_one_fault(override, named):
    rng = np.random.default_rng(0)
    model = table(np.array([rng.permutation(row) for row in peaked_rows(SIZE)]))

    def reply(body, handler):
        settings = {key: body[key] for key in ("temperature", "top_p", "seed")} | override
        [output] = model.generate(
            body["prompt"], {"strategy": "sample", **settings}, max_new_tokens=48, alternatives=20
        )
        listed = [
            {
                "token": token.text,
                "logprob": token.logprob,
                "top_logprobs": [{"token": one.text, "logprob": one.logprob} for one in token.alternatives],
            }
            for token in output.tokens
        ]
        return {"choices": [{"text": output.text, "finish_reason": "length", "logprobs": {"content": listed}}]}

    mock = Mock("openai")
    mock.intercept = reply
    mock.route = one_at_a_time(mock.route)
    scorer = table(model._model.runner.logits_of)
    try:
        profile = {"strategy": "sample", "top_p": 0.8, "chat": False}
        check = check_sampler(Workbench(mock.url, concurrency=1), scorer, ["abc", "de"], profile=profile, tokens=1000)
    finally:
        mock.stop()
    asked, found = check.figures["asked"], check.figures["found"]
    assert check.status == ("differs" if named else "same"), check.detail
    assert {key: found[key] for key in OFF if found[key] != asked[key]} == override
    if named == "top_p":
        assert check.detail == "you sent top_p 0.8; it ran none"


def one_at_a_time(route):
    """A cancelled request may still be running when the next arrives, and a workbench takes one thread at a time."""
    lock = threading.Lock()

    def locked(*arguments):
        with lock:
            return route(*arguments)

    return locked


@pytest.mark.parametrize(
    ("text", "cause"), [("[]", "one request"), ("{", "not valid"), ('{"top_p": "high"}', "top_p should be a number")]
)
def test_a_bad_request_file_is_refused(tmp_path, text, cause):
    (path := tmp_path / "request.json").write_text(text)
    with pytest.raises(DecodeError, match=cause):
        read_request(path)
