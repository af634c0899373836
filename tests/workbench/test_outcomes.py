import gc
import math
import tracemalloc
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest

from decodecli import DecodeError, Workbench
from decodecli.decoding.draws import Draws
from decodecli.plugin import Method, Stage
from decodecli.study.judge import RuleJudge
from tests.support.table import Pieces, assert_fits, log, markov, table
from tests.support.tiny import folder

EOS = 3
CHAIN = markov(4, seed=1).astype(np.float32)


def search(bench, prompt="a", profile=None, **options):
    [result] = bench.outcomes(prompt, profile, **options)
    assert result.error is None
    return result


def listed(result):
    return {(one.text, one.finish_reason): one.probability for one in result.outcomes}


def softmax(values):
    weights = np.exp(np.asarray(values, np.float64) - np.max(values))
    return weights / weights.sum()


def enumerated(chain, length, shape=softmax, texts="abc"):
    """Every text's probability, by plain recursion over the table. Its last token is the EOS."""
    found = defaultdict(float)

    def visit(last, text, count, mass):
        for token, probability in enumerate(shape(chain[last])):
            if not probability:
                continue
            if token == len(chain) - 1:
                found[text, "eos"] += mass * probability
            elif count + 1 == length:
                found[text + texts[token], "length"] += mass * probability
            else:
                visit(token, text + texts[token], count + 1, mass * probability)

    visit(0, "", 0, 1.0)
    return found


class Reached(Exception):
    """Holds the options at the step after a script's last token."""


class Scripted(Draws):
    def __init__(self, tokens):
        super().__init__(0, (), 0)
        self.tokens = iter(tokens)

    def choose(self, options, step):
        if (token := next(self.tokens, None)) is None:
            raise Reached(options)
        return token


def by_replay(bench, prompt, keys):
    """Every text's probability, from a separate job of the real strategy for each prefix of each output."""
    [output] = bench.generate([prompt], {"strategy": "sample", "seed": 0, **keys})
    replay = bench._replay(output)
    found = defaultdict(float)
    pending = [((), 1.0)]
    while pending:
        given, mass = pending.pop()
        job = replay.search_job(replay.rules)
        job._first_draws = partial(Scripted, given)
        bench._engine.submit(job)
        while not job.ended:
            bench.step()
        if isinstance(job.error, Reached):
            options = job.error.args[0].present()
            chances = zip(options.ids.tolist(), softmax(options.values), strict=True)
            pending += [((*given, token), mass * chance) for token, chance in chances if chance]
        else:
            branch = job.results[0] if job.results else job.leader
            found[branch.text, branch.finish_reason or "error"] += mass
    return dict(found)


def assert_equal(result, expected):
    assert listed(result) == pytest.approx(dict(expected), abs=1e-9)
    assert (result.covered, result.unexplored_best) == (pytest.approx(1, abs=1e-9), 0)
    probabilities = [one.probability for one in result.outcomes]
    assert probabilities == sorted(probabilities, reverse=True)


def only_the_best_two(values):
    return softmax(np.where(values >= np.sort(values)[-2], values, -np.inf))


@pytest.mark.parametrize(
    ("keys", "shape"),
    [({}, softmax), ({"temperature": 0.5}, lambda values: softmax(2 * values)), ({"top_k": 2}, only_the_best_two)],
)
def test_probabilities_equal_an_enumeration_of_the_table(keys, shape):
    result = search(table(CHAIN, eos=[EOS]), top=10_000, max_new_tokens=5, **keys)
    assert_equal(result, enumerated(CHAIN, 5, shape))


STAGES = [
    *({key: 0.8} for key in ("top_p", "typical_p", "temperature", "top_h", "tfs")),
    *({key: 0.2} for key in ("min_p", "top_a", "epsilon_cutoff", "eta_cutoff", "adaptive_target", "smoothing_factor")),
    *({key: 0.7} for key in ("frequency_penalty", "presence_penalty", "top_n_sigma")),
    {"p_less": True},
    {"xtc_probability": 1.0},
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 2},
    {"dry_multiplier": 1.0, "dry_allowed_length": 1},
    {"logit_bias": {1: 1.5}},
    {"suppress_tokens": [1]},
    {"bad_words": ["bc"]},
    {"dynatemp_low": 0.5, "dynatemp_high": 1.5},
    {"regex": "(ab|c){1,2}"},
    {"choices": ["cab", "ca", "b"]},
    {"min_new_tokens": 2},
    {"min_length": 3},
    {"forced_eos_token_id": EOS},
    {"stop_strings": ["bc"]},
    {"stop_token_ids": [[1, 1]]},
    {"prefix": "cb"},
    {"prefix": "cb", "token_healing": True},
    {"guidance_scale": 2.0, "negative_prompt": "b"},
    {"prompt_lookup_num_tokens": 2},
    {"thinking_tags": ["a", "b"], "thinking_budget": 1},
    {"thinking_tags": ["a", "b"], "while_thinking": {"top_k": 2}},
    {"strategy": "mirostat", "mirostat_tau": 1.2, "mirostat_eta": 0.5},
    {"strategy": "stratified", "first_temperature": 2.0, "top_k": 2},
    {"no_repeat_ngram_size": 1, "suppress_tokens": [EOS]},  # Every output fails at its third token.
    {"order": ["min_p", "temperature"], "min_p": 0.2, "temperature": 2.0, "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("keys", STAGES, ids=lambda keys: ",".join(keys))
def test_probabilities_are_those_of_the_real_job_under_each_stage(keys):
    keys = {"strategy": "sample", "max_new_tokens": 4, **keys}
    expected = by_replay(table(CHAIN, eos=[EOS]), "a", keys)
    assert_equal(search(table(CHAIN, eos=[EOS]), "a", keys, top=10_000), expected)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_probabilities_are_those_of_the_real_job_on_a_network(family):
    bench = Workbench(folder(family))
    keys = {"strategy": "top_k", "top_k": 3, "max_new_tokens": 3}
    assert listed(search(bench, "w4 w5", keys, top=100)) == pytest.approx(by_replay(bench, "w4 w5", keys), abs=1e-6)


def test_a_loop_ends_an_outcome():
    result = search(table(log([1.0, 0.0])), stop_on_loop=2)
    assert listed(result) == {("a" * 16, "loop"): 1}


@pytest.mark.parametrize("profile", ["top_p", "arithmetic", "mirostat,mirostat_tau=1.0"])
def test_probabilities_are_the_frequencies_of_real_samples(profile):
    bench = table(CHAIN, eos=[EOS])
    expected = listed(search(bench, "a", profile, top=100, max_new_tokens=3))
    outputs = bench.generate("a", profile, max_new_tokens=3, seed=0, num_return_sequences=1500)
    counts = Counter((one.text, one.finish_reason) for one in outputs)
    assert counts.keys() <= expected.keys()
    assert_fits([counts[key] for key in expected], list(expected.values()))


def test_the_tokenisations_of_a_text_are_summed():
    texts = ["a", "b", "ab", "</s>"]
    result = search(table(CHAIN, eos=[EOS], letters=Pieces(texts, [EOS])), top=1000, max_new_tokens=4)
    assert_equal(result, enumerated(CHAIN, 4, texts=texts))
    assert next(one.sequences for one in result.outcomes if (one.text, one.finish_reason) == ("ab", "eos")) == 2


def test_a_vocabulary_larger_than_one_row_lists_is_still_enumerated():
    chain = markov(70, seed=2).astype(np.float32)
    result = search(table(chain, eos=[69]), top=10_000, max_new_tokens=2)
    assert_equal(result, enumerated(chain, 2, texts=[chr(ord("a") + token) for token in range(69)]))


def test_greedy_has_one_outcome():
    bench = table(CHAIN, eos=[EOS])
    [output] = bench.generate("a", "greedy", max_new_tokens=5)
    assert listed(search(bench, "a", "greedy", max_new_tokens=5)) == {(output.text, output.finish_reason): 1}


def test_an_outcome_can_be_explained():
    bench = table(CHAIN, eos=[EOS])
    for outcome in search(bench, "a", "top_p", max_new_tokens=4, top=4).outcomes:
        assert bench.explain(outcome.output, 1).reproduced


def test_outputs_are_finished_even_if_the_probability_is_spread_thin():
    result = search(table(markov(20, seed=0, spread=0.3)), max_new_tokens=30, budget=700)
    assert (len(result.outcomes), result.tokens_run) == (10, 700)
    best = result.outcomes[0]
    assert math.log(best.probability) == pytest.approx(best.output.logprob, abs=1e-4)


# The budget.


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends"])
@pytest.mark.parametrize("cache_size", [None, 0])
@pytest.mark.parametrize("keys", [{}, {"prefix": "bcb"}, {"guidance_scale": 2.0, "negative_prompt": "b"}], ids=list)
def test_the_budget_bounds_the_tokens_that_run(resumes, cache_size, keys):
    for budget in (1, 2, 7, 40, 300):
        for grading in ({}, {"grade": "exact", "reference": "b"}):
            bench = table(CHAIN, eos=[EOS], resumes=resumes, cache_size=cache_size)
            result = search(bench, budget=budget, max_new_tokens=12, seed=0, **keys, **grading)
            assert result.tokens_run <= budget
            feeds = [feed for feeds in bench._model.runner.passes for feed in feeds]
            prompts_run_again = max(sum(feed.state is None for feed in feeds) - 1, 0)
            assert bench._model.runner.tokens_read - prompts_run_again <= result.tokens_run


def test_a_budget_that_finishes_no_output_says_so():
    result = search(table(CHAIN), budget=3, max_new_tokens=20, grade="exact", reference="b")
    assert (result.outcomes, result.covered, result.correct.samples) == ([], 0, 0)
    assert (result.correct.low, result.correct.high) == (0, pytest.approx(1))
    assert ["finished no output" in result.notes[0], "finished no sample" in result.notes[1]] == [True, True]


def test_the_batch_size_and_other_prompts_change_nothing():
    options = {"budget": 150, "max_new_tokens": 10, "grade": "exact", "reference": "b", "seed": 1}
    alone = [search(table(CHAIN, eos=[EOS], batch_size=1), prompt, **options).to_dict() for prompt in "abc"]
    together = [one.to_dict() | {"id": "1"} for one in table(CHAIN, eos=[EOS]).outcomes(list("abc"), **options)]
    assert together == alone


def test_the_search_is_batched():
    bench = table(markov(6, seed=0, spread=0.5))
    search(bench, max_new_tokens=5, budget=1000)
    assert bench.usage.passes < bench.usage.rows / 8


def test_memory_does_not_grow_with_the_vocabulary_times_the_budget():
    size = 150_000
    row = np.full(size, -9, np.float32)
    row[:8] = 0
    bench = table(row, cache_size=8 << 20)
    gc.collect()
    tracemalloc.start()
    try:
        result = search(bench, budget=400, max_new_tokens=4, repetition_penalty=1.1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.tokens_run > 380
    assert peak < 400 * size * 4 / 3  # A third of one row for each token.


# Rules.

WORDS = ["no ", "so ", "yes", "yes ", ".", "</s>"]
WORD_CHAIN = markov(6, seed=5, spread=1.0).astype(np.float32)
LAST_WORD = "regex:(yes|no)"


def words():
    return table(WORD_CHAIN, eos=[5], letters=Pieces(WORDS, [5]))


def truth(grade, length=6, **keys):
    """The chance of being right, by grading every output as a report would."""
    if keys:
        every = by_replay(words(), [0], {"max_new_tokens": length, **keys})
    else:
        every = enumerated(WORD_CHAIN, length, texts=WORDS)
    verdicts = RuleJudge(grade, None).verdicts({"id": 1, "text": text, "reference": "yes"} for text, _ in every)
    return math.fsum(mass * verdict.score for mass, verdict in zip(every.values(), verdicts, strict=True))


@pytest.mark.parametrize("grade", ["contains", LAST_WORD])
@pytest.mark.parametrize("keys", [{}, {"stop_strings": ["yes no"]}], ids=list)
def test_the_certain_bounds_hold_the_truth_at_any_budget_and_close_on_it(grade, keys):
    expected = truth(grade, 4, **keys)
    for budget in (1, 2, 3, 5, 10, 20, 50, 100, 2000):
        result = search(words(), [0], budget=budget, max_new_tokens=4, grade=grade, reference="yes", seed=0, **keys)
        chance = result.correct
        assert chance.at_least - 1e-12 <= expected <= chance.at_most + 1e-12
        assert chance.at_least <= chance.low <= chance.probability <= chance.high <= chance.at_most
    assert chance.low == chance.high == pytest.approx(expected, abs=1e-9)
    assert result.covered == pytest.approx(1, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("grade", "budget"), [("contains", 40), (LAST_WORD, 14), (LAST_WORD, 80)])
def test_the_estimate_is_unbiased_and_its_interval_covers(grade, budget):
    expected = truth(grade)
    bench = words()
    options = {"budget": budget, "max_new_tokens": 6, "grade": grade, "reference": "yes", "top": 1}
    chances = [search(bench, [0], seed=seed, **options).correct for seed in range(300)]
    estimates = np.array([one.probability for one in chances])
    assert min(one.samples for one in chances) > 0
    assert abs(estimates.mean() - expected) < 3 * estimates.std() / math.sqrt(len(chances))
    assert np.mean([one.low <= expected <= one.high for one in chances]) >= 0.93


@pytest.mark.slow
def test_long_outputs_are_not_undercounted_when_the_budget_ends():
    # Half of the outputs end at their fourth token, and the others run on for 30.
    def logits(tokens):
        if len(tokens) < 4:
            return log([0.25] * 4 + [0])
        return log([0.5, 0, 0, 0, 0.5]) if len(tokens) == 4 else log([1, 0, 0, 0, 0])

    bench = table(logits, eos=[4])
    options = {"budget": 70, "max_new_tokens": 30, "grade": lambda record: record["finish_reason"] == "length"}
    estimates = np.array([search(bench, seed=seed, top=1, **options).correct.probability for seed in range(300)])
    assert abs(estimates.mean() - 0.5) < 3 * estimates.std() / math.sqrt(len(estimates))


def test_a_tree_that_fits_in_the_budget_is_searched_to_its_end():
    # No output ends before the last of the 1,365 prefixes' levels, so the search seems for long to gain nothing.
    result = search(table(markov(4, seed=0, spread=0.2)), max_new_tokens=6, grade="regex:.$", reference="b")
    assert (result.tokens_run, result.correct.samples, result.correct.low) == (1365, 0, result.correct.high)


def test_answers_need_no_reference_and_add_up_to_one():
    for budget in (60, 5000):
        result = search(words(), [0], budget=budget, max_new_tokens=4, grade=LAST_WORD, seed=0)
        assert result.correct is None
        assert math.fsum(one.probability for one in result.answers) == pytest.approx(1)
    chances = {one.answer: one.probability for one in result.answers}
    assert (chances.keys(), chances["yes"]) == ({"yes", "no", None}, pytest.approx(truth(LAST_WORD, 4), abs=1e-9))


def scripted(pieces):
    """A model that writes these pieces in order, and then ends."""
    size = len(pieces) + 2
    rows = log(np.eye(size)[[*range(1, size), 0]])
    return table(rows, eos=[size - 1], letters=Pieces(["?", *pieces, "</s>"], [size - 1]))


@pytest.mark.parametrize(
    ("pieces", "reference"),
    [
        (["yes", "terday"], "yes"),
        (["7", ".", "5"], "7"),
        (["7 ", "1/2"], "7"),
        (["a\\text{yes ", "}"], "yes"),
        (["yes ", "<think>", "</think>", "no"], "yes"),
        (["<th", "ink> yes ", "</think>", "no"], "yes"),
    ],
)
def test_a_match_that_later_text_undoes_is_not_counted_early(pieces, reference):
    [verdict] = RuleJudge("contains", None).verdicts([{"id": 1, "text": "".join(pieces), "reference": reference}])
    for budget in range(1, 12):
        chance = search(scripted(pieces), [0], budget=budget, grade="contains", reference=reference).correct
        assert chance.at_least <= verdict.score <= chance.at_most
    assert chance.probability == verdict.score


def test_a_match_that_is_certain_ends_the_search_of_its_prefix():
    bench = scripted(["yes ", *(f"w{number} " for number in range(30))])
    chance = search(bench, [0], budget=4, grade="contains", reference="yes").correct
    assert (chance.at_least, chance.at_most) == (1, 1)


def test_the_thought_is_not_graded():
    result = search(scripted(["<think>", "4", "</think>", "5"]), [0], grade="number", reference="4")
    assert ([one.answer for one in result.answers], result.correct.probability) == (["5"], 0)


def test_a_prompt_that_fails_does_not_stop_the_others():
    prompts = [{"prompt": "a", "reference": "b"}, {"prompt": "a"}, {"prompt": "a" * 9, "reference": "b"}]
    good, unreferenced, long = table(CHAIN, eos=[EOS], window=6).outcomes(prompts, grade="contains", max_new_tokens=2)
    assert (good.error, good.correct.samples) == (None, 0)
    assert ("needs a reference" in unreferenced.error, long.record.failure.kind) == (True, "context_length")


# Refusals.


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ("beam", "compares several hypotheses"),
        ("beam,do_sample=true", "compares several hypotheses"),
        ("contrastive", "compares several hypotheses"),
        ("stochastic_beam", "compares several hypotheses"),
        ("best_of_n", "select picks among"),
        ("sample,xtc_probability=0.5", "xtc_probability removes tokens at random"),
        ("sample,banned_strings=[ab]", "banned_strings backtracks"),
    ],
)
def test_a_profile_without_such_a_probability_is_refused_with_the_reason(profile, reason):
    with pytest.raises(DecodeError, match=reason):
        table(CHAIN).outcomes("a", profile)


def test_plug_ins_that_draw_or_backtrack_without_saying_so_are_caught(register):
    class Noisy(Stage):
        key = "noisy"
        order = 60
        noisy: bool = False

        def apply(self, options, branch):
            return options if self.random_numbers(branch)[0] < 0.5 else options.top(1)

    class Undo(Method):
        key = "undo"
        undo: bool = False

        def after_token(self, child):
            return child.parent

    register(Noisy)
    register(Undo)
    errors = [next(table(CHAIN).outcomes("a", **{key: True})).error for key in ("noisy", "undo")]
    assert ("draws random numbers" in errors[0], "backtracks" in errors[1]) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget should be"),
        ({"top": 0}, "top should be"),
        ({"reference": "b"}, "without a rule"),
        ({"reference": " ", "grade": "exact"}, "reference is empty"),
        ({"grade": "nuber"}, "did you mean number"),
        ({"num_return_sequences": 3}, "would be ignored"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(DecodeError, match=message):
        table(CHAIN).outcomes("a", **options)
