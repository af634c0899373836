"""A chat's thought is in `reasoning_content`, and its `content` is the answer alone."""

import json

import numpy as np
import pytest

from decodecli.models.chat import ChatTemplate
from tests.server.conftest import serving
from tests.support.table import Pieces, table

WORDS = ["<end>", "q", "<think>", "</think>", "Easy.", "Oslo", "\n", "</", "think", ">", " <"]


def thinker(script, template, special=(0,)):
    codec = Pieces(WORDS, special)
    codec.chat_template = ChatTemplate.from_source("{{ messages[-1].content }}" + template, {})
    codec.eos = 0
    start = len(codec.encode("q" + template))
    planned = [*map(WORDS.index, script), 0]
    return table(lambda ids: 30.0 * np.eye(len(WORDS))[planned[max(len(ids) - start, 0)]], eos=(0,), letters=codec)


@pytest.mark.parametrize(
    ("script", "template", "special", "thought", "answer"),
    [
        (["Easy.", "</think>", "Oslo"], "<think>", (0,), "Easy.", "Oslo"),
        (["Easy.", "</think>", "\n", "Oslo"], "<think>", (0, 2, 3), "Easy.", "\nOslo"),
        (["\n", "<think>", "Easy.", "</", "think", ">", "Oslo", " <"], "", (0,), "Easy.", "Oslo <"),
        (["Easy."], "<think>", (0,), "Easy.", ""),
        (["</think>", "Oslo"], "<think>", (0,), "", "Oslo"),
        (["\n", "Oslo", "\n"], "", (0,), None, "\nOslo\n"),
        (["\n"], "", (0,), None, "\n"),
    ],
)
def test_the_thought_and_the_answer_are_apart(script, template, special, thought, answer):
    asked = {"model": "greedy", "messages": [{"role": "user", "content": "q"}]}
    with serving(thinker(script, template, special)) as served:
        message = served.client.chat.completions.create(**asked).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in served.client.chat.completions.create(**asked, stream=True)]
        completion = served.client.completions.create(model="greedy", prompt="q" + template)
    assert (message.model_extra.get("reasoning_content"), message.content) == (thought, answer)
    thoughts = [delta.reasoning_content for delta in deltas if "reasoning_content" in delta.model_extra]
    assert ("".join(thoughts) if thoughts else None, "".join(delta.content for delta in deltas)) == (thought, answer)
    assert completion.choices[0].text == "".join(word for word in script if WORDS.index(word) not in special)


def test_a_second_closing_tag_ends_the_thought_or_stays_in_a_stream():
    asked = {"model": "greedy", "messages": [{"role": "user", "content": "q"}]}
    with serving(thinker(["Easy.", "</think>", "q", "</think>", "Oslo"], "<think>")) as served:
        chunks = [chunk.choices[0] for chunk in served.client.chat.completions.create(**asked, stream=True)]
        choice = served.client.chat.completions.create(**asked).choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Easy.q", "Oslo")
    assert "".join(chunk.delta.content for chunk in chunks) == "q</think>Oslo"
    assert ["closed it again" in one.decode["notes"][0] for one in (choice, chunks[-1])] == [True, True]


@pytest.mark.parametrize("model", ["sample", "greedy"])
def test_n_with_select_returns_n_ranked_outputs(model):
    with serving(thinker(["Oslo"], "")) as served:
        reply = served.client.completions.create(model=model, prompt="q", n=3, extra_body={"select": "vote"})
    assert [choice.text for choice in reply.choices] == ["Oslo"] * 3
    assert "discarded none" in reply.choices[0].decode["notes"][0]


def test_the_models_own_name_can_sample_its_thought_and_answer_greedily():
    with serving(thinker(["Easy.", "</think>", "Oslo"], "<think>")) as served:
        status, reply, _ = served.post({"prompt": "q<think>", "temperature": 0, "while_thinking": {"temperature": 0.5}})
    assert (status, json.loads(reply)["choices"][0]["text"]) == (200, "Easy.</think>Oslo")


@pytest.mark.parametrize(("select", "max_tokens"), [("mbr", 300), ("vote", 1100)])
def test_the_outputs_that_are_ranked_at_once_have_a_limit(select, max_tokens):
    body = {"model": "sample", "prompt": "q", "select": select, "num_return_sequences": 128, "max_tokens": max_tokens}
    with serving(thinker([], "")) as served:
        status, reply, _ = served.post(body)
    assert (status, json.loads(reply)["error"]["code"]) == (400, "limit_exceeded")
