"""The check `sampler`. Every simulated token is drawn through the real stages."""

import threading

import numpy as np
import pytest

from decodecli.decoding.options import Options
from decodecli.diffing.sampler import check_sampler, read_request
from decodecli.diffing.sampler_fit import fit
from decodecli.diffing.sampler_model import (
    MIN_P_FIRST,
    OFF,
    PENALTIES,
    TEMPERATURE_FIRST,
    TEMPERATURE_LAST,
    WHOLE_TEXT,
    Likelihood,
    Sampler,
    Step,
    Window,
    column_edges,
    summarise,
)
from decodecli.diffing.sampler_steps import with_history
from decodecli.errors import DecodeError
from decodecli.profiles.resolve import resolve
from decodecli.workbench.workbench import Workbench
from tests.remote.conftest import GENERATING, Mock
from tests.support.table import final_chances, log, table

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


def simulated(rows, ran, seed, served=None):
    points = np.random.default_rng([seed, 1]).random((len(rows), 1))
    chosen = (column_chances(rows if served is None else served, ran).cumsum(axis=1) > points).argmax(axis=1)
    columns = [summarise(row) for row in rows]
    repeats = {WHOLE_TEXT: np.zeros((2, len(columns[0])))}
    steps = [Step(logits, one, repeats=repeats) for logits, one in zip(columns, chosen, strict=True)]
    return Likelihood(steps, SIZE, 0.02)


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
    result = fit(simulated(peaked_rows(2000), ran, 1), asked, {*OFF, "order"})
    assert (result.differences, result.misfit, result.found.to_settings()) == (named, None, ran.to_settings())


@pytest.mark.parametrize(
    ("override", "named"), [({}, None), ({"top_p": 1.0}, "top_p"), ({"repetition_penalty": 1.2}, "repetition_penalty")]
)
def test_a_mock_server_with_one_fault(checked, override, named):
    check = checked(chain_model(), lambda body: override, profile=TOP_P)
    asked, found = check.figures["asked"], check.figures["found"]
    assert check.status == ("differs" if named else "same"), check.detail
    assert {key: found[key] for key in OFF if found[key] != asked[key]} == override
    if named == "top_p":
        assert check.detail.startswith("you sent top_p 0.8; it ran none (or a value between 0.9")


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


def test_the_search_does_not_stop_at_a_filter_that_stands_in_for_another():
    """A climb that takes the most helpful change first ends at a min-p here."""
    ran = Sampler(top_k=40, top_p=0.9, order=TEMPERATURE_LAST)
    rows = 12 - np.random.default_rng(7).uniform(1.1, 4, (600, 1)) * np.log(np.arange(1, SIZE + 1))
    result = fit(simulated(rows, ran, 7), Sampler(order=TEMPERATURE_LAST), {"temperature"})
    assert result.found.to_settings() == ran.to_settings()


def test_noisy_logits_that_look_hotter_do_not_accuse_an_honest_server():
    """A quantised model's logits are the original's with noise, and are also a little closer together."""
    asked = Sampler(1.2, top_k=64, top_p=0.97, min_p=0.005, order=TEMPERATURE_LAST)
    rows = peaked_rows(2000)
    served = 0.93 * rows + np.random.default_rng(2).normal(0, 0.35, rows.shape)
    likelihood = Likelihood(simulated(rows, asked, 1, served).steps, SIZE, 0.3)
    assert fit(likelihood, asked, {*OFF, "order"}).differences == []
    assert fit(likelihood, asked._replace(top_p=0.8), {*OFF, "order"}).differences == ["top_p"]


@pytest.mark.parametrize("order", [TEMPERATURE_FIRST, TEMPERATURE_LAST, MIN_P_FIRST])
@pytest.mark.parametrize("window", [WHOLE_TEXT, Window(8, count_prompt=True)])
def test_the_candidates_agree_with_the_real_stages(order, window):
    rng = np.random.default_rng(0)
    for _ in range(12):
        logits = rng.normal(0, 1.5, 24).astype(np.float32)
        history = rng.integers(0, 24, 20).tolist()
        values = {"temperature": rng.uniform(0.5, 1.5), "top_k": int(rng.integers(4, 20))}
        values |= {"top_p": rng.uniform(0.6, 1), "min_p": rng.uniform(0, 0.15)}
        values |= {"repetition_penalty": rng.uniform(1, 1.5)}
        values |= {"frequency_penalty": rng.uniform(-0.3, 0.6), "presence_penalty": rng.uniform(-0.3, 0.6)}
        on = {key: value for key, value in values.items() if rng.random() < 0.8}
        sampler = Sampler(**on, order=order, window=window)
        text = "".join(chr(ord("a") + token) for token in history)
        expected = final_chances(logits, text[:15], prefix=text[15:], **sampler.to_settings())

        head = np.argsort(-logits)
        step = with_history(Step(logits[head], 0), head, history, 15, [window])
        [chances] = Likelihood([step], 24, noise=1e-6).probabilities(sampler)
        np.testing.assert_allclose(chances, expected[head], atol=1e-5)


def chain_model(seed=0):
    rng = np.random.default_rng(seed)
    return table(np.array([rng.permutation(row) for row in peaked_rows(SIZE)]))


def near_certain_model():
    return table(np.append(7, -2 * np.log(np.arange(2, SIZE + 1))))


@pytest.fixture
def checked():
    """Runs the check on a mock server that samples from `model`, with `runs(body)` in place of the sent settings."""

    def checked(model, runs=lambda body: {}, *, engine="openai", lists="raw", scorer=None, extra_tokens=0, **options):
        def reply(body, handler):
            fields = body | body.get("options", {})
            settings = {key: fields[key] for key in (*OFF, "seed") if key in fields} | runs(body)
            if not settings.get("temperature", 1):
                settings = {"strategy": "greedy"} | {key: settings[key] for key in PENALTIES if key in settings}
            prompt = body.get("prompt") or body["messages"][-1]["content"]
            length = fields.get("max_tokens") or fields.get("n_predict") or fields["num_predict"]
            count = body["top_logprobs"] if "top_logprobs" in body else body["logprobs"]
            profile = {"strategy": "sample", **settings, "max_new_tokens": length}
            [output] = model.generate(prompt, profile, alternatives=count)
            listed = [
                entry(token, settings.get("temperature", 1) if lists == "after" else 1) for token in output.tokens
            ]
            choice = {"text": output.text, "finish_reason": "length", "logprobs": lists and {"content": listed}}
            usage = {"prompt_tokens": len(prompt) + extra_tokens, "completion_tokens": length}
            return {"choices": [choice], "usage": usage}

        def entry(token, temperature):
            top = [{"token": one.text, "logprob": one.logprob / temperature} for one in token.alternatives]
            return {"token": token.text, "logprob": token.logprob / temperature, "top_logprobs": top}

        checked.mock = mock = Mock(engine)
        mock.intercept = reply
        route = one_at_a_time(mock.route)
        without_template = {"/props": {}, "/api/show": {"template": "{{ .Prompt }}"}}
        mock.route = lambda path, *rest: without_template[path] if path in without_template else route(path, *rest)
        try:
            server = Workbench(mock.url, concurrency=1)
            server._server.api.has_chat_template = False
            scorer = table((scorer or model)._model.runner.logits_of)
            prompts = [first + second for first in "abcd" for second in "efghij"]
            return check_sampler(server, scorer, prompts, **{"tokens": 1000, **options})
        finally:
            mock.stop()

    return checked


TOP_P = {"strategy": "sample", "top_p": 0.8}


@pytest.mark.parametrize("lists", [None, "after"])
@pytest.mark.parametrize(("runs", "named"), [({}, []), ({"top_p": 1.0}, ["top_p"])])
def test_the_scorer_stands_in_for_raw_log_probabilities(checked, lists, runs, named):
    check = checked(chain_model(), lambda body: runs, lists=lists, profile=TOP_P | {"temperature": 0.8})
    assert (check.figures["logits_from"], check.figures["differences"]) == ("scorer", named), check.detail


def test_another_template_is_not_taken_for_another_sampler(checked):
    check = checked(chain_model(), lists=None, extra_tokens=3, profile=TOP_P)
    assert check.status == "skipped"
    assert "template or tokenizer differs" in check.detail


@pytest.mark.parametrize(("lists", "status"), [("raw", "same"), (None, "skipped")])
def test_an_unlike_scorer_is_not_taken_for_another_sampler(checked, lists, status):
    """The scorer's logits are unrelated to the server's, as they would be after other token ids."""
    check = checked(chain_model(), lists=lists, scorer=chain_model(1), profile=TOP_P)
    assert check.status == status, check.detail


@pytest.mark.parametrize("runs", [{}, {"temperature": 0.8}, {"repetition_penalty": 1.3}])
def test_a_greedy_request(checked, runs):
    check = checked(chain_model(), lambda body: runs, profile={"strategy": "greedy"})
    assert (check.status, check.figures.get("differences")) == ("differs" if runs else "same", [*runs]), check.detail


def test_no_candidate_fits_a_sampler_that_removes_the_likeliest_tokens(checked):
    check = checked(chain_model(), lambda body: {"xtc_probability": 0.5, "xtc_threshold": 0.1}, profile=TOP_P)
    assert (check.status, check.figures["found"]) == ("differs", None)
    assert check.detail.startswith("no candidate sampler fits")


@pytest.mark.parametrize(
    ("model", "tokens"),
    [(chain_model, 40), (near_certain_model, 300)],
)
def test_too_few_tokens_to_tell(checked, model, tokens):
    check = checked(model(), profile=TOP_P, tokens=tokens)
    assert check.status == "skipped"
    assert "too few to tell" in check.detail


@pytest.mark.parametrize("runs", [{}, {"top_k": 20}, {"top_p": 1.0}])
def test_the_default_profile_shows_an_added_and_a_dropped_filter(checked, runs):
    check = checked(chain_model(), lambda body: runs)
    assert check.figures["differences"] == [*runs], check.detail


def test_a_request_in_openais_form_goes_to_ollamas_v1_route(checked):
    check = checked(chain_model(), lambda body: {"top_k": 10}, engine="ollama", request={"temperature": 1.0})
    assert {path for path, _, _ in checked.mock.seen if path in GENERATING} == {"/v1/completions"}
    assert check.detail.startswith("you sent no top_k; it ran 10")


def test_drawing_again_at_chosen_steps_finds_filters_that_min_p_hides(checked):
    """Top-k and top-p each remove tokens beyond min-p after only a few of the tokens."""
    rng = np.random.default_rng(0)
    rows = np.full((SIZE, SIZE), -3.0) - 0.01 * np.arange(SIZE)
    rows[:, :19] = 8 + log([0.4, 0.3, 0.1, 0.05, *np.linspace(0.012, 0.008, 15)])
    rows[:3] = -0.03 * np.arange(SIZE)
    rows[3:7, :5] = 16 + log([0.5, 0.25, 0.12, 0.087, 0.043])
    model = table(np.array([rng.permutation(row) for row in rows]))
    runs = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "order": [*TEMPERATURE_LAST]}
    check = checked(model, lambda body: runs, engine="llama.cpp", request={"temperature": 1.0}, tokens=1500)
    assert sorted(check.figures["differences"]) == ["min_p", "top_k", "top_p"], check.detail
    assert check.figures["found"]["top_k"] == 40
    assert any(body["max_tokens"] == 1 for body in checked.mock.requests)
