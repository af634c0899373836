import itertools
import random

import pytest

from decodecli.records.thinking import StreamSplitter, ThoughtScan, saved_thinking_fields, thinking_fields


def split(tokens, is_open=False):
    """A token in square brackets is a special one."""
    pairs = [("", one[1:-1]) if one.startswith("[") else (one, one) for one in tokens]
    return tuple(thinking_fields(ThoughtScan(is_open=is_open), pairs).values())


@pytest.mark.parametrize(
    ("tokens", "is_open", "expected"),
    [
        (["Easy", ".</", "think", ">Os", "lo"], True, ("Easy.", 2, "Oslo", True)),
        (["Easy", ".", "[</think>]", "Oslo", "[<eos>]"], True, ("Easy.", 2, "Oslo", True)),
        (["\n", "[<think>]", "a", "[</think>]", "\n\nb"], False, ("a", 1, "\n\nb", True)),
        (["36", " or", " 42"], True, ("36 or 42", 3, "", False)),
        (["</", "th"], True, ("", 0, "", False)),
        (["<think>a</think>b", "<think>", "c", "</think>", "d <"], False, ("ac", 1, "d <", True)),
        (["<think>a</think>b", "<think>", "c"], False, ("ac", 1, "", False)),
        (["a", "</", "b", "</think>"], True, ("a</b", 3, "", True)),
        (["<think>", "hm", "</think>", "Bergen?", "</think>", "Oslo"], False, ("hmBergen?", 2, "Oslo", True)),
        (["a", "[</think>]", "b", "</", "think", ">c", "[</think>]", "d"], True, ("abc", 2, "d", True)),
        (["a</think>b<think>c</think>d</think>e"], True, ("acd", 1, "e", True)),
        (["a", "[<pad>]", "b", "[</think>]", "c"], True, ("ab", 3, "c", True)),
        (["no", " thought</think>", " <thi"], False, ()),
    ],
)
def test_an_output_is_split_at_its_tags(tokens, is_open, expected):
    assert split(tokens, is_open) == expected


def test_the_split_does_not_depend_on_the_tokenization():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["<think>", "</think>", "<", "</", "think", ">", "a"], k=8))
        cuts = sorted({0, len(text), *rng.choices(range(len(text)), k=6)})
        is_open = rng.random() < 0.5
        whole, pieces = (
            split([text], is_open),
            split([text[a:b] for a, b in itertools.pairwise(cuts)], is_open),
        )
        assert whole[::2] == pieces[::2]


@pytest.mark.parametrize(
    ("record", "text", "answer"),
    [
        ({}, "Easy.</think>Oslo", "Oslo"),
        ({}, "<think>36 or 42", ""),
        ({}, "<think>hmm</think>It could be Bergen.</think>Oslo", "Oslo"),
        ({"schema": None, "settings": {}}, "Easy.</think>Oslo", "Oslo"),
        ({"prompt": "Q: Which? <think>\n"}, "36 or 42", ""),
        ({"prompt": "Use <think> tags. Which?"}, "42", None),
        ({"schema": 1, "settings": {"thinking_tags": ["", ""]}}, "a", None),
        ({"schema": 1, "settings": {"thinking_tags": 5}}, "a", None),
        ({"after_thinking": 5, "thinking_finished": True}, "a</think>b", "b"),
        ({"schema": 1, "settings": {"choices": ["42"], "thinking_budget": 9}, "after_thinking": ""}, "42", None),
        ({"after_thinking": "theirs"}, "a</think>b", "theirs"),
        ({"schema": 1, "settings": {}, "rendered_prompt": "a<think>"}, "Easy.</think>Oslo", "Oslo"),
        ({"schema": 1, "settings": {}, "prompt": "a"}, "the tag </think> closes", None),
        ({"schema": 1, "settings": {"choices": ["42"]}, "rendered_prompt": "a<think>"}, "42", None),
        ({"schema": 1, "settings": {"thinking_tags": ["[", "]"]}, "prompt": "a"}, "[x]y", "y"),
    ],
)
def test_a_saved_record_without_the_fields_is_split_too(record, text, answer):
    assert saved_thinking_fields(record, text).get("after_thinking") == answer


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([["a", "</think>", "b", "</think>", "c"]], ("ab", "c")),
        ([["a", "</think>"], ["\n"], ["</think>"], ["c"]], ("a", "\nc")),
        ([["a", "</think>"], ["b"], ["</", "think"], [">", "c"]], ("a", "b</think>c")),
    ],
)
def test_a_stream_keeps_a_second_closing_tag_only_if_it_has_sent_the_text_before_it(batches, expected):
    splitter = StreamSplitter(ThoughtScan(is_open=True))
    parts = [splitter.split(zip(own, own, strict=True), is_last=own is batches[-1]) for own in batches]
    assert tuple("".join(filter(None, texts)) for texts in zip(*parts, strict=True)) == expected
