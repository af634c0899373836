"""A grid for each profile, and `--match`, whose solutions are checked against a Markov chain's exact entropy."""

import json
from pathlib import Path

import numpy as np
import pytest

from decodecli import DecodeError
from decodecli.profiles.resolve import expand_own_grid, resolve
from decodecli.prompts.prompt import to_prompt
from decodecli.study import matching
from decodecli.study.matching import TOLERANCE, Matching
from tests.support.command import decode
from tests.support.table import final_chances, markov, table

LENGTH = 6
CHAIN = markov(26, seed=1) * np.linspace(0.4, 1.6, 26)[:, None]  # The states differ in entropy.


def cells(*specs):
    return resolve([f"{cell},max_new_tokens={LENGTH},seed=0" for spec in specs for cell in expand_own_grid(spec)])


def solved(typed, *specs, starts="abcdefgh"):
    match = Matching(typed, cells(*specs))
    return match.cells(match.solve([to_prompt(text, 1) for text in starts], table(CHAIN).generate))


def exact_entropy(cell, starts):
    """The mean entropy over an output's steps, from the chain that the profile's stages leave."""
    keys = {key: value for key, value in cell.changed.items() if key != "max_new_tokens"}
    steps = np.array([final_chances(row, **keys) for row in CHAIN])
    entropies = -(steps * np.log(np.where(steps > 0, steps, 1))).sum(axis=1)
    state = np.bincount([ord(start) - ord("a") for start in starts], minlength=len(CHAIN)) / len(starts)
    return np.mean([state @ np.linalg.matrix_power(steps, step) @ entropies for step in range(LENGTH)])


@pytest.mark.parametrize(
    ("spec", "key"),
    [
        ("top_p", "top_p"),
        ("top_k", "top_k"),
        ("min_p", "min_p"),
        ("sample", "temperature"),
        ("sample,typical_p=0.9", "typical_p"),
        ("sample,top_n_sigma=1", "top_n_sigma"),
        ("top_p,top_k=20", "temperature"),
    ],
)
def test_the_matched_setting_has_the_target_entropy_on_other_prompts(spec, key):
    [cell] = solved("entropy=1.8", spec, starts="acegikmoqsuwy")
    assert cell.name.endswith(f",{key}={cell.settings[key]}")
    assert exact_entropy(cell, "bdfhjlnprtvxz") == pytest.approx(1.8, abs=TOLERANCE)
    assert resolve(cell.name)[0].settings == cell.settings


def test_several_targets_give_a_curve_and_a_swept_key_keeps_its_values():
    found = solved("entropy=1,2", "greedy", "min_p,min_p=0.01|0.05")
    assert [cell.settings.get("min_p") for cell in found] == [None, 0.01, 0.01, 0.05, 0.05]
    assert [exact_entropy(cell, "abcdefgh") for cell in found[1:]] == pytest.approx([1, 2, 1, 2], abs=TOLERANCE)


@pytest.mark.parametrize("target", [0.5, 1, 2, 3])
def test_the_search_is_unbiased_on_a_noisy_curve_that_is_flat_at_both_ends(target):
    """The curve has the shape of GPT-2's entropy under min-p, against minus the logit of min_p."""

    def entropy(min_p):
        return np.interp(np.log(1 / min_p - 1), [-2, 0, 1.4, 3.7, 6.3, 9, 14], [0, 0.35, 0.9, 2, 3, 3.7, 4.1])

    def error(seed):
        noise = np.random.default_rng(seed)
        search = matching._search(matching._Target(resolve("min_p")[0], "min_p", target))
        trial = next(search)
        try:
            while True:
                mean = entropy(trial.value)
                drawn = noise.normal(mean, min(mean, 0.2 + 0.13 * mean), len(trial.draws))
                trial = search.send(np.column_stack([drawn, np.ones_like(drawn)]))
        except StopIteration as found:
            return entropy(found.value) - target

    errors = np.array([error(seed) for seed in range(100)])
    assert abs(errors.mean()) < 0.015
    assert np.quantile(abs(errors), 0.95) < 0.08


def test_a_note_says_when_no_whole_number_is_close(caplog):
    [cell] = solved("entropy=0.35", "top_k")
    assert cell.settings["top_k"] in (1, 2)
    assert "no value comes closer to 0.35" in caplog.text


def test_a_note_says_when_the_first_few_outputs_overstated_what_can_be_reached(caplog):
    """After the bisection, every draw has a distribution whose entropy is at most log 4."""
    wide, narrow = table(np.zeros(26)), table([0] * 4 + [-np.inf] * 22)

    def generate(draws, profiles):
        return (wide if draws[0].id == "0" else narrow).generate(draws, profiles)

    Matching("entropy=2", cells("top_k")).solve([to_prompt("a", 1)], generate)
    assert "may miss 2; its trials gave 1.39" in caplog.text


@pytest.mark.parametrize(
    ("typed", "spec", "words"),
    [
        ("entropy=3.2", "top_p", "cannot reach entropy 3.2; top_p gives about 0.00 to 2"),
        ("entropy=2", "greedy", "needs a profile that samples"),
        ("entropy=2", "sample,temperature=0.5|1", "no key left"),
        ("entropy=2", "top_p,model=http://127.0.0.1:1/v1", "whole distribution"),
        *((typed, "top_p", "expected entropy=NATS") for typed in ("2", "length=2", "entropy=", "entropy=nan,1")),
    ],
)
def test_what_cannot_be_matched_is_refused(typed, spec, words):
    with pytest.raises(DecodeError, match=words):
        solved(typed, spec)


def test_shards_and_a_resumed_job_use_the_same_solution(model, write, monkeypatch):
    write("p.txt", "w4\nw5\nw6\nw7\n")
    command = "sweep", "--prompts=p.txt", "-m", model, "-ptop_p", "-pgreedy", "--max-new-tokens=3", "--seed=1"
    command += "--baseline", "top_p"

    def tokens(text):
        return [[record[name] for name in ("id", "profile", "token_ids")] for record in map(json.loads, text)]

    assert decode(*command, "--match=entropy=1.5", "-o", "r.jsonl").status == 0
    whole = Path("r.jsonl").read_text().splitlines()
    shard = decode(*command, "--match=entropy=1.5", "--shard=2/2").out.splitlines()
    assert tokens(shard) == tokens(whole[2:4] + whole[6:])

    write("r.jsonl", "\n".join(whole[:3]))
    monkeypatch.delattr(Matching, "solve")
    decode(*command, "--match=entropy=1", "-o", "r.jsonl", "--resume").refused("--match was entropy=1.5")
    decode(*command, "--match=entropy=1,2").refused("cannot be the baseline")
    assert decode(*command, "--match=entropy=1.5", "-o", "r.jsonl", "--resume").status == 0
    assert tokens(Path("r.jsonl").read_text().splitlines()) == tokens(whole)


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("top_p,top_p=0.5|0.9", ["top_p,top_p=0.5", "top_p,top_p=0.9"]),
        ("top_k,top-k=2:4:2,seed=1", ["top_k,top-k=2,seed=1", "top_k,top-k=4,seed=1"]),
        ("top_k,top_k=2|3,seed=0|1", [f"top_k,top_k={k},seed={seed}" for k in (2, 3) for seed in (0, 1)]),
        ("sample,name=hot,temperature=1|2", ["hot,temperature=1", "hot,temperature=2"]),
        ("greedy,regex=a|b", ["greedy,regex=a|b"]),
    ],
)
def test_a_profile_has_its_own_grid_for_keys_that_take_numbers(spec, names):
    assert [cell.name for cell in resolve(expand_own_grid(spec))] == names


def test_a_profiles_own_grid_on_the_command_line(model):
    found = decode("compare", "w4", "-m", model, "-p", "top_k,top_k=1|5", "-p", "top_p", "--format", "jsonl").records
    assert [record["settings"]["top_k"] for record in found] == [1, 5, 0]
    decode("run", "w4", "-m", model, "-p", "top_k,top_k=1|5").refused("compare or sweep")
    for values, words in ("1|1", "twice"), ("1|", "no value"), ("1|x", "top_k"), ("1|-1", "top_k"):
        decode("sweep", "w4", "-m", model, "-p", f"top_k,top_k={values}").refused(words)
