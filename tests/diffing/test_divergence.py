import weakref

import numpy as np
import pytest

from decodecli import Workbench, diff
from decodecli.diffing import loading
from decodecli.diffing.texts import parts_of
from decodecli.records.thinking import ThoughtScan
from tests.support import exports
from tests.support.exports import original
from tests.support.gguf_files import BYTE_LEVEL

PROMPTS = [{"prompt": "a", "reference": "the rain in the hills"}, {"prompt": "b", "reference": "never"}]


@pytest.fixture
def tuned(tmp_path):
    return exports.scale_tensors(exports.copy(tmp_path / "tuned"), "proj", 1.2)


def distributions(model):
    bench = Workbench(model)
    return np.array([row for output in bench.score(PROMPTS) for row in bench.distributions(output)], np.float64)


def test_the_figures_are_those_of_the_whole_distributions(tuned):
    ours, theirs = distributions(original()), distributions(tuned)
    kls = (np.exp(ours) * (ours - theirs)).sum(axis=1)
    agree = ours.argmax(axis=1) == theirs.argmax(axis=1)
    [found] = diff(original(), tuned, prompts=PROMPTS, profile="greedy")
    measured = found.measured
    assert (found.kl, measured.total.largest, measured.worst[0].kl) == pytest.approx(
        (kls.mean(), *[kls.max()] * 2), 1e-4
    )
    assert (found.same_top, measured.changed_draws) == pytest.approx((agree.mean(), 1 - agree.mean()))
    assert (measured.total.tokens, measured.total.prompts) == (len(kls), 2)
    assert found.kl_low < found.kl < found.kl_high


def test_a_sampler_that_removes_nothing_changes_no_kl(tuned):
    [found] = diff(original(), tuned, prompts=PROMPTS, profile="sample")
    distance = np.abs(np.exp(distributions(original())) - np.exp(distributions(tuned))).sum(axis=1).mean() / 2
    assert (found.measured.after_sampler.kl, found.measured.changed_draws) == pytest.approx((found.kl, distance), 1e-3)


def test_short_rounds_and_loading_in_turn_change_nothing(tuned, monkeypatch, caplog):
    [together] = diff(original(), tuned, prompts=PROMPTS)
    runners = []

    def load(*arguments, real=loading.load_model):
        assert not any(runner() for runner in runners)
        model = real(*arguments)
        runners.append(weakref.ref(model.runner))
        return model

    monkeypatch.setattr(loading, "load_model", load)
    monkeypatch.setattr(loading, "bytes_to_load", lambda *arguments: 1e30)
    monkeypatch.setattr(loading, "_ROUND_BYTES_IN_TURN", 8 * 4 * len(BYTE_LEVEL))
    [in_turn] = diff(original(), tuned, prompts=PROMPTS)
    assert in_turn.measured.total == together.measured.total
    assert len(runners) > 4 and caplog.text.count("loaded in turn") == 1


def test_prompts_are_repeated_until_there_are_enough_tokens(tuned):
    [found] = diff(original(), tuned, prompts=["a", "b"], tokens=90, profile="sample,max_new_tokens=10")
    assert (found.measured.total.tokens, found.measured.total.prompts) == (90, 2)


def test_thoughts_answers_and_tool_calls_are_measured_apart(tuned):
    text = '<think>hm</think>ok<tool_call>{"name": "f"}'
    prompt = {"prompt": "a", "reference": text, "tools": [{"function": {"name": "f"}}]}
    [found] = diff(original(), tuned, prompts=[prompt])
    parts = found.measured.parts
    assert (list(parts), parts["tool_calls"].tokens) == (["thinking", "answers", "tool_calls"], 24)
    assert sum(one.kl * one.tokens for one in parts.values()) == pytest.approx(found.kl * found.measured.total.tokens)
    labels = ["<think>", "hm", "</think>", "ok", "<tool_call>"]
    assert parts_of(labels, ThoughtScan(), has_tools=False) == ["thinking"] * 3 + ["answers"] * 2


def test_a_workbench_may_be_either_model(tuned):
    [loaded] = diff(Workbench(original()), Workbench(tuned), tokens=32)
    assert loaded.kl == diff(original(), tuned, tokens=32)[0].kl > 0


def test_built_in_texts_reach_a_thinking_models_answer(tmp_path):
    thinker = exports.copy(tmp_path / "thinker")
    opening = "assistant:{% if enable_thinking is not false %}<think>{% endif %}"
    (thinker / "chat_template.jinja").write_text(exports.TEMPLATE.replace("assistant:", opening))
    [found] = diff(thinker, thinker, prompts=None, tokens=640)
    parts = found.measured.parts
    assert (found.causes, found.checks["template"].figures["chats"]) == ([], 10)
    assert min(parts["thinking"].prompts, parts["answers"].prompts) > 8
