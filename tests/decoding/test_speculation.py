"""Drafts save passes, and change nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decodecli
from decodecli import DecodeError, Workbench
from decodecli.models import kernel
from tests.support import tiny
from tests.support.added_tokens import ADDED, larger
from tests.support.table import markov, one, outputs, table

STRATEGIES = [
    {"strategy": "greedy"},
    {"strategy": "top_p", "top_p": 0.6, "temperature": 0.5},
    {"strategy": "sample", "xtc_probability": 0.5, "adaptive_target": 0.5},
    {"strategy": "stratified", "first_temperature": 2.0, "top_k": 2},
    {"strategy": "mirostat", "mirostat_tau": 1.0},
    {"strategy": "arithmetic", "top_k": 3, "num_return_sequences": 3},
]
EXTRAS = {
    "repetition_penalty": 1.2,
    "dry_multiplier": 0.5,
    "stop_strings": ["w2 w", "7 w1"],
    "min_new_tokens": 9,
    "regex": "( ?w[1-3][0-9]){3,30}",
    "banned_strings": ["1 w2", "w3"],
    "guidance_scale": 1.5,
    "dola_layers": [0, 1],
    "stop_on_loop": 3,
    "token_healing": True,
    "prefix": " w10 w11",
}
SOURCES = [{"prompt_lookup_num_tokens": 5}, {"draft_model": "gpt2"}, {"draft_model": "llama", "num_draft_tokens": 4}]


def essence(found):
    def undrafted(token):
        return replace(token, terms={name: term for name, term in token.terms.items() if name != "drafted"})

    return [(list(map(undrafted, output.tokens)), output.finish_reason, output.error) for output in found]


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
@given(
    st.sampled_from(STRATEGIES),
    st.sets(st.sampled_from(sorted(EXTRAS)), max_size=4),
    st.sampled_from(SOURCES),
    st.sampled_from([0, None]),
    st.integers(0, 99),
)
@pytest.mark.slow
def test_outputs_and_scores_are_bit_identical(strategy, extras, source, cache_size, seed):
    profile = strategy | {key: EXTRAS[key] for key in extras} | {"seed": seed, "max_new_tokens": 24}
    source = {key: str(tiny.folder(value)) if key == "draft_model" else value for key, value in source.items()}
    prompts = ["w10 w11 w12 w10 w11 w12 w10", "w20 w21"]
    plain = list(tiny.tiny_bench("llama").generate(prompts, profile))
    drafted = list(Workbench(tiny.tiny_model("llama"), cache_size=cache_size).generate(prompts, profile | source))
    assert essence(drafted) == essence(plain)
    assert not [note for output in drafted for note in output.notes if "given up" in note]


def with_draft(logits, draft_logits, **options):
    bench = table(logits, **options)
    bench._auxiliary.loaded["draft"] = table(draft_logits)._model
    return bench, bench._model.runner, bench._auxiliary.loaded["draft"].runner


@pytest.mark.parametrize("strategy", ["greedy", "sample"])
def test_under_the_same_noise_a_models_twin_is_always_right_and_nothing_is_read_twice(strategy):
    bench, main, draft = with_draft(markov(5, 0), markov(5, 0), cache_size=0)
    output = one(bench, "ab", strategy, draft_model="draft", seed=1, max_new_tokens=41)
    assert (output.extra["drafts"], output.extra["drafts_stood"]) == (30, 30)
    assert (len(main.passes), main.tokens_read, draft.tokens_read) == (11, 42, 41)
    assert [token.terms["drafted"] for token in output.tokens[:5]] == [False, True, True, True, False]
    assert bench.explain(output, 2).token == output.tokens[1]
    assert decodecli.report([output], metrics=["drafts_stood"]).profiles[0].metrics["drafts_stood"].value == 100


def test_lookup_copies_in_few_passes():
    bench = table(9 * np.roll(np.eye(20), 1, axis=1))
    output = one(bench, [*range(20), 0], prompt_lookup_num_tokens=10, max_new_tokens=38)
    assert (output.token_ids, bench.usage.passes) == ([*range(1, 20), *range(19)], 4)


def test_it_backs_off_when_drafts_keep_failing():
    bench, _, _ = with_draft([9, 0, 0], [0, 9, 0])
    output = one(bench, draft_model="draft", max_new_tokens=200)
    assert (output.extra["drafts_stood"], 0 < output.extra["drafts"] <= 16) == (0, True)


def test_it_backs_off_when_the_batch_is_full():
    keys = {"prompt_lookup_num_tokens": 4, "num_return_sequences": 4, "seed": 0, "max_new_tokens": 20}
    roomy, full = (outputs(table(markov(3, 0), batch_size=size), "abcabc", "sample", **keys) for size in (32, 4))
    assert sum(output.extra["drafts"] for output in roomy) > 40
    assert sum(output.extra["drafts"] for output in full) <= 4  # The first are admitted before the batch is full.


def test_a_draft_model_that_fails_changes_nothing():
    def breaks(tokens):
        if len(tokens) > 6:
            raise RuntimeError("it broke")
        return [9, 0, 0]

    bench, _, _ = with_draft([9, 0, 0], breaks)
    output = one(bench, draft_model="draft", max_new_tokens=12)
    assert (output.text, "it broke" in output.notes[0]) == ("a" * 12, True)


@pytest.mark.parametrize("family", ["t5", "gemma2", "mamba"])
def test_on_the_generic_runner(family):
    keys = {"max_new_tokens": 16, "min_new_tokens": 16}
    drafted = one(tiny.tiny_bench(family), "w4 w5 w4 w5", prompt_lookup_num_tokens=4, **keys)
    assert drafted.token_ids == one(tiny.tiny_bench(family), "w4 w5 w4 w5", **keys).token_ids
    assert (drafted.extra["drafts"] > 0) == (family != "mamba")


@pytest.mark.parametrize(("family", "runner"), [("llama", "auto"), ("llama", "generic"), ("t5", "auto")])
@pytest.mark.parametrize("draft", ["smaller", "padded", "larger"])
def test_one_vocabulary_may_add_tokens_to_the_other(family, runner, draft):
    folders = {"smaller": str(tiny.folder(family)), "padded": larger(family, spare_only=True), "larger": larger(family)}
    bench = Workbench(folders["smaller" if draft == "larger" else "larger"], runner=runner)
    prompts = ["w4 w5", "w4 new1 w5 new2"]
    keys = {"strategy": "sample", "seed": 3, "min_new_tokens": 24, "max_new_tokens": 24}
    keys["logit_bias"] = {} if draft == "larger" else {ADDED[0]: 5}
    plain = list(bench.generate(prompts, keys))
    drafted = list(bench.generate(prompts, keys | {"draft_model": folders[draft]}))
    assert [(one.token_ids, one.notes, one.error) for one in drafted] == [
        (one.token_ids, one.notes, None) for one in plain
    ]
    assert all(output.extra["drafts"] > 4 for output in drafted)
    assert [ADDED[0] in output.token_ids[:-1] for output in drafted] == [draft != "larger"] * 2


@pytest.mark.parametrize("strategy", ["beam", "contrastive", "stochastic_beam"])
def test_a_search_refuses_it(strategy):
    with pytest.raises(DecodeError, match="would ignore prompt_lookup_num_tokens"):
        one(table(markov(3, 0)), "a", strategy, prompt_lookup_num_tokens=4)
