import pytest

from decodecli import Workbench
from tests.support import tiny
from tests.support.real import SMOL, T5, real_bench

UNKNOWN = 3


def marked(**keys):
    """The model writes w4, then a special token that is no EOS, and then that again and again."""
    bias = {UNKNOWN: 100}
    [output] = Workbench(tiny.tiny_model("gpt2")).generate("w5", prefix="w4", logit_bias=bias, max_new_tokens=4, **keys)
    return output


def test_a_stop_string_matches_the_spelling_of_a_special_token():
    assert marked().finish_reason == "length"
    stopped = marked(stop_strings="<unk>")
    assert (stopped.finish_reason, stopped.token_ids, stopped.text) == ("stop", [4, UNKNOWN], " w4")


def test_special_tokens_may_be_kept_in_the_text():
    assert marked().text == " w4"
    assert marked(skip_special_tokens=False).text.replace(" ", "") == "w4" + "<unk>" * 3
    assert marked(skip_special_tokens=False, stop_strings="<unk>").text.strip() == "w4"


@pytest.mark.real
def test_a_turn_marker_that_is_no_eos_stops_the_output():
    profile = {"strategy": "greedy", "logit_bias": {1: 100}, "prefix": "Hi", "stop_strings": "<|im_start|>"}
    [output] = real_bench(SMOL).generate("Hello", profile)
    assert (output.text, output.finish_reason, output.tokens[-1].label) == ("Hi", "stop", "<|im_start|>")


@pytest.mark.real
def test_t5_keeps_its_sentinels():
    [output] = real_bench(T5).generate("The <extra_id_0> walks in <extra_id_1> park", skip_special_tokens=False)
    assert output.text.startswith("<extra_id_0> ")
    assert "<extra_id_1>" in output.text
