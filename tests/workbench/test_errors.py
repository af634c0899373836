"""Errors carry a kind, a key and a hint, which each front end words for its own users."""

import pickle

import pytest

from decodecli import DecodeError
from decodecli.errors import as_flag
from decodecli.models.runners.contract import Capabilities
from tests.support.command import decode
from tests.support.table import markov, one, table
from tests.support.tiny import folder

CHAIN = markov(4, 0)


@pytest.mark.parametrize(
    ("profile", "key", "hint"),
    [
        ("top_p,top_p=7", "top_p", None),
        ("greedy,top_p=0.5", "top_p", "use a profile that samples"),
        ("beam,num_return_sequences=9", "num_return_sequences", "raise num_beams"),
        ("greedy,suppress_tokens=[99]", "suppress_tokens", None),
        ("greedy,system=Hi", "system", "remove it, or choose a chat model"),
        ("sample,dynatemp_low=2,dynatemp_high=1", "dynatemp_high", "swap them"),
        ("sample,answer=nubmer,select=vote", "answer", "did you mean number?"),
        ("greedy,dola_layers=[5]", "dola_layers", None),
        ("contrastive,hidden_layer=9", "hidden_layer", None),
        ({"strategy": "gredy"}, "strategy", "did you mean greedy?"),
    ],
)
def test_check_names_the_key_and_runs_nothing(profile, key, hint):
    bench = table(CHAIN)
    with pytest.raises(DecodeError) as caught:
        bench.check(profile)
    error = caught.value
    assert (error.kind, error.key, bench.usage.passes) == ("setting", key, 0)
    assert error.hint is None if hint is None else error.hint.startswith(hint)


def test_check_takes_overrides_and_accepts_what_generate_would():
    bench = table(CHAIN)
    assert bench.check(["top_p", "beam"], max_new_tokens=3) is None
    with pytest.raises(DecodeError, match="max_new_tokens"):
        bench.check("top_p", max_new_tokens=0)


@pytest.mark.parametrize(
    ("capabilities", "profile", "key", "need"),
    [
        (Capabilities(hidden_states="none"), "contrastive", "strategy", "needs hidden states"),
        (Capabilities(hidden_states="last"), "contrastive,hidden_layer=0", "strategy", "earlier layers"),
        (Capabilities(hidden_states="last"), "greedy,dola_layers=[0]", "dola_layers", "earlier layers"),
        (Capabilities(lm_head=False), "greedy,dola_layers=[0]", "dola_layers", "LM head"),
    ],
)
def test_a_setting_that_the_runner_cannot_support_is_refused_before_decoding(capabilities, profile, key, need):
    bench = table(CHAIN)
    bench._model.runner.capabilities = capabilities
    with pytest.raises(DecodeError, match=need) as caught:
        bench.generate("a", profile)
    assert (caught.value.key, bench.usage.passes) == (key, 0)


def test_the_last_hidden_states_are_enough_for_contrastive_search():
    bench = table(CHAIN)
    bench._model.runner.capabilities = Capabilities(hidden_states="last")
    assert one(bench, strategy="contrastive", max_new_tokens=3).finish_reason == "length"


def test_a_failed_output_has_a_typed_failure_that_survives_pickling():
    failure = pickle.loads(pickle.dumps(one(table(CHAIN, window=4), prompt=[0] * 5))).failure
    assert failure.kind == "context_length"
    assert failure.hint == "shorten it, or pass truncate='left', or truncate='right'"
    assert failure.describe(as_flag).endswith("; shorten it, or pass --truncate left, or --truncate right")
    assert failure.describe(lambda name, value: None).endswith("window holds 4; shorten it")


def test_the_command_line_words_hints_as_flags():
    result = decode("run", "w4 " * 20, "-m", folder("gpt2-16"), "--format", "jsonl")
    assert (result.status, "--truncate left" in result.err, "--truncate left" in result.records[0]["error"]) == (
        1,
        True,
        True,
    )
