"""Models that think before they answer."""

import re
from dataclasses import replace

import numpy as np
import pytest

import decodecli
from decodecli import DecodeError
from decodecli.plugin import Stage
from tests.support.table import Pieces, assert_fits, log, one, pieces_table, table

PIECES = ["<think>", "</think>", " 7", " 3", "<|end|>", "q"]


def thinker(pieces=PIECES, special=(4,)):
    """It opens a thought after `q`, and never closes it. Once that is done for it, it answers 3."""
    following = {5: 0, 0: 2, 2: 2, 1: 3, 3: 4, 6: 2, 7: 3}
    return pieces_table(
        pieces, lambda tokens: 30.0 * np.eye(len(pieces))[following.get(tokens[-1], 2)], special=special
    )


@pytest.mark.parametrize("profile", ["greedy", "top_p", "beam", "contrastive,penalty_alpha=0.1"])
@pytest.mark.parametrize("prompt", ["q", "q<think>"])
def test_the_tag_is_forced_after_the_budget(profile, prompt):
    bench = thinker()
    [output] = bench.generate(prompt, profile, thinking_budget=3, stop_token_ids=[4])
    assert output.text.removeprefix("<think>") == " 7 7 7</think> 3"
    assert [token.id for token in output.tokens if token.forced] == [1]
    assert [output.extra[name] for name in ("thinking", "thinking_tokens", "after_thinking")] == [" 7 7 7", 3, " 3"]
    assert bench.explain(output, len(output.tokens) - 2).reproduced


def test_tags_that_are_special_tokens():
    output = one(thinker(special=(0, 1, 4)), "q", thinking_budget=2, stop_token_ids=[4])
    assert (output.text, output.extra["thinking"], output.answer) == (" 7 7 3", " 7 7", " 3")


def test_a_tag_of_several_tokens():
    bench = thinker([*PIECES, "[/", "t]"])
    output = one(bench, "q", thinking_budget=1, thinking_tags=["<think>", "[/t]"], stop_token_ids=[4])
    assert (output.text, output.extra["thinking_tokens"]) == ("<think> 7[/t] 3", 1)


def test_a_tag_in_an_earlier_turn_opens_nothing():
    assert one(thinker(), "<think><|end|>", thinking_budget=1, max_new_tokens=4).text == " 7" * 4


def test_grading_reads_what_follows_the_thought():
    def accuracy(reference, **keys):
        found = thinker().generate({"prompt": "q", "reference": reference}, stop_token_ids=[4], **keys)
        return decodecli.report(found, grade="exact").profiles[0].metrics["accuracy"].value

    assert accuracy("3", thinking_budget=2) == 100
    unfinished = thinker().generate({"prompt": "q", "reference": "7"}, thinking_budget=99, max_new_tokens=5)
    assert decodecli.report(unfinished, grade="number").profiles[0].metrics["accuracy"].value == 0


WORDS = [
    "<end>",
    "q",
    "<think>",
    "</think>",
    "Easy",
    ".",
    "Oslo",
    "\n",
    "42",
    "36",
    " or ",
    "</",
    "think",
    ">",
    ">4",
    "2",
]
WORDS += ["{", "}", '"', "a", ":", " ", "<", "4"]


def scripted(*script, tags="text", prompt=("q", "<think>")):
    """A model that follows a script while it can. After a closing tag that it did not plan, it prefers `36`."""
    words = [f"unused{at}" if tags == "split" and at in (2, 3) else word for at, word in enumerate(WORDS)]
    codec = Pieces(words, (0, 2, 3) if tags == "special" else (0,))
    planned = [token for text in (*prompt, *script) for token in codec.encode(text)]

    def logits(tokens):
        row = np.zeros(len(words))
        row[[0, words.index("36")]] = 5, 4
        if list(tokens) == planned[: len(tokens)] and len(tokens) < len(planned):
            row[planned[len(tokens)]] = 30
        return row

    return table(logits, eos=(0,), letters=codec)


every_kind_of_tag = pytest.mark.parametrize("tags", ["special", "text", "split"])


def parts(output):
    assert output.error is None
    assert output.text.endswith(output.answer)
    return output.extra["thinking"], output.answer, output.extra["thinking_finished"]


@every_kind_of_tag
@pytest.mark.parametrize("keys", [{}, {"thinking_budget": 50}], ids=str)
def test_a_thought_is_split_off_with_or_without_a_budget(tags, keys):
    opened = one(scripted("Easy", ".", "</think>", "Oslo", tags=tags), "q<think>", **keys)
    own = one(scripted("<think>", "Easy", ".", "</think>", "Oslo", tags=tags, prompt=["q"]), "q", **keys)
    assert parts(opened) == parts(own) == ("Easy.", "Oslo", True)
    assert (opened.extra["thinking_tokens"], opened.notes) == (2, [])


@every_kind_of_tag
def test_a_thought_that_is_cut_off_has_no_answer(tags):
    output = one(scripted("36", " or ", "42", ".", tags=tags), "q<think>", max_new_tokens=3)
    assert parts(output) == ("36 or 42", "", False)
    assert "cut off inside its thought" in output.notes[0]


def test_an_output_without_a_thought_has_no_such_fields():
    assert "thinking" not in one(scripted("Oslo", prompt=["q"]), "q").extra
    output = one(scripted("Easy", "</think>", "Oslo"), "q<think>", thinking_tags=[])
    assert (output.answer, "thinking" in output.extra) == ("Easy</think>Oslo", False)


def test_a_closing_tag_that_is_cut_off_is_not_a_thought():
    output = one(scripted("Easy", tags="split"), "q<think>", thinking_budget=0, max_new_tokens=2)
    assert (output.text, parts(output), output.extra["thinking_tokens"]) == ("</think", ("", "", False), 0)


@every_kind_of_tag
@pytest.mark.parametrize("profile", ["greedy", "top_p,seed=0", "beam", "contrastive,penalty_alpha=0.1"])
@pytest.mark.parametrize("prompt", ["q<think>", "q"])
def test_it_thinks_and_then_answers_within_the_constraint(tags, profile, prompt):
    bench = scripted("<think>", "Easy", ".", "Easy", ".", "Easy", tags=tags, prompt=["q"])
    [output] = bench.generate(prompt, profile, choices=["42", "36"], thinking_budget=3)
    assert (parts(output), output.finish_reason, output.notes) == (("Easy.Easy", "36", True), "eos", [])
    assert bench.explain(output, len(output.tokens) - 1).reproduced


@every_kind_of_tag
def test_a_schema_waits_for_the_answer(tags):
    schema = {"type": "object", "properties": {"a": {"const": 42}}, "required": ["a"], "additionalProperties": False}
    output = one(scripted("Easy", ".", "Easy", ".", tags=tags), "q<think>", json_schema=schema, thinking_budget=3)
    assert parts(output) == ("Easy.Easy", '{"a": 42}', True)


def test_under_a_constraint_a_thought_neither_ends_the_output_nor_runs_into_the_answer():
    ending = one(scripted("Easy", "<end>"), "q<think>", choices=["42"], think_first=True, max_new_tokens=5)
    assert (ending.finish_reason, ending.extra["cut_short"]) == ("length", True)
    bench = scripted("</think>4", tags="split")
    assert one(bench, "q<think>").answer == "4"
    assert not one(bench, "q<think>", choices=["36"], think_first=True, max_new_tokens=3).answer
    assert one(bench, "q<think>", choices=["42", "36"], think_first=True, prefix="</think>4").answer == "42"


def test_a_tag_inside_a_constrained_answer_is_text():
    output = one(scripted("</think>"), "q<think>", choices=["a<think>a"], think_first=True)
    assert parts(output) == ("", "a<think>a", True)


def test_a_model_that_does_not_think_answers_at_once():
    assert one(scripted("42", prompt=["q"]), "q", choices=["42", "36"], thinking_budget=3).text == "42"


@every_kind_of_tag
@pytest.mark.parametrize("keys", [{}, {"thinking_budget": 0, "think_first": False}], ids=str)
def test_without_think_first_a_constrained_text_is_the_answer(tags, keys):
    output = one(scripted("Easy", tags=tags), "q<think>", choices=["42", "36"], **keys)
    assert (output.text, parts(output)) == ("36", ("", "36", True))
    assert "set think_first: true" in output.notes[-1]


@every_kind_of_tag
@pytest.mark.parametrize("stop", [{"stop_strings": [".", "\n", ">"]}, {"stop_token_ids": [5]}], ids=str)
def test_a_stop_waits_for_the_answer(tags, stop):
    bench = scripted("<think>", "Easy", ".", "</think>", "\n", "Oslo", ".", "Easy", tags=tags, prompt=["q"])
    for prompt in ("q", "q<think>"):
        output = one(bench, prompt, thinking_budget=50, **stop)
        assert (output.extra["thinking"], output.answer.rstrip("."), output.finish_reason) == (
            "Easy.",
            "\nOslo",
            "stop",
        )
    early = one(bench, "q<think>", **stop)
    assert (early.answer, early.extra["thinking_finished"]) == ("", False)
    assert "set think_first: true" in early.notes[0]


@every_kind_of_tag
def test_the_answer_follows_the_last_closing_tag(tags):
    bench = scripted("Easy", "</think>", "36", "</think>", "\n", "Oslo", "\n", tags=tags)
    answers = []
    keys = {"thinking_budget": 1, "stop_strings": ["\n"], "watch": lambda found: answers.append(next(found).answer)}
    [output] = bench.generate("q<think>", **keys)
    assert (parts(output), output.extra["thinking_tokens"], answers[-1]) == (("Easy36", "\nOslo", True), 2, "\nOslo")
    assert ["closed it again" in note for note in output.notes] == [True]


@every_kind_of_tag
@pytest.mark.parametrize(
    ("script", "keys", "is_finished", "note"),
    [
        (["Easy"], {}, False, "the output ended inside its thought"),
        (["Easy", "</think>"], {}, True, "the output ended right after its thought"),
        (["Easy", "</think>", "Oslo"], {"stop_strings": ["</think>"]}, True, "a stop ended the output right after"),
    ],
)
def test_a_thought_without_an_answer_gets_a_note(tags, script, keys, is_finished, note):
    output = one(scripted(*script, tags=tags), "q<think>", **keys)
    assert (parts(output), [one.startswith(note) for one in output.notes]) == (("Easy", "", is_finished), [True])
    assert output.extra["thinking_tokens"] == (1 if is_finished else 2)  # An EOS inside the thought counts too.


def test_a_thought_that_fills_the_window_gets_a_note():
    bench = scripted("Easy", ".", "Easy", ".")
    bench._model.runner.shape = replace(bench._model.runner.shape, window=4)
    assert "cut off inside its thought, so it has no answer; shorten the prompt" in one(bench, "q<think>").notes[0]


def test_special_tokens_count_as_thinking_tokens_as_they_do_for_the_budget():
    assert one(thinker(special=(2, 4)), "q<think>", thinking_budget=5, max_new_tokens=7).extra["thinking_tokens"] == 5


@every_kind_of_tag
def test_scoring_says_when_a_text_was_taken_for_a_thought(tags):
    def notes(prompt, text):
        [output] = scripted(tags=tags).score({"prompt": prompt, "reference": text})
        return [note for note in output.notes if "thought" in note]

    assert [note.endswith("start it with </think>") for note in notes("q<think>", "Oslo")] == [True]
    assert notes("q<think>", "</think>Oslo") == notes("q", "Oslo") == []


@every_kind_of_tag
@pytest.mark.parametrize("profile", ["greedy", "beam", "contrastive,penalty_alpha=0.1"])
@pytest.mark.parametrize("banned", ["think", ">", "</", "EasyOslo", "y<", ">O", "k>Oslo"])
def test_no_ban_matches_in_a_tag_or_across_it(tags, profile, banned):
    bench = scripted("<think>", "Easy", "</think>", "Oslo", tags=tags, prompt=["q"])
    for prompt in ("q", "q<think>"):
        [output] = bench.generate(prompt, profile, banned_strings=[banned])
        assert (parts(output), output.notes) == (("Easy", "Oslo", True), [])


@pytest.mark.parametrize("profile", ["greedy", "beam"])
@pytest.mark.parametrize(
    "script",
    [["think", "</think>"], ["</", "think", "a", "</think>"], ["</think>", "think"], ["</think>", "a", "<", "think"]],
    ids="".join,
)
def test_a_ban_holds_in_the_thought_and_in_the_answer(profile, script):
    [output] = scripted(*script, tags="split").generate("q<think>", profile, banned_strings=["think"], max_new_tokens=9)
    assert "think" not in output.extra["thinking"] + "|" + output.answer


@pytest.mark.parametrize("profile", ["sample", "beam,do_sample=true"])
def test_random_pieces_of_tags_never_let_a_ban_through(profile):
    pieces = ["<think>", "</", "think", ">", ">a", "a<", "/think>", "a", "<"]
    bench = pieces_table(pieces, lambda tokens: np.zeros(len(pieces)) + 2 * (np.arange(len(pieces)) == tokens[-1] + 1))
    closed = 0
    for seed in range(40):
        banned = ["think", "aa", ">a", "a<", "</"][seed % 5]
        [output] = bench.generate("<think>", profile, banned_strings=[banned], max_new_tokens=10, seed=seed)
        *runs, last = re.split("</?think>", output.text)
        assert not any(banned in run for run in [*runs, re.sub("<(/?(think)?)$", "", last)]), output.text
        closed += bool(runs)
    assert closed > 20


def test_a_ban_holds_in_the_token_that_completes_a_tag():
    assert "4" not in one(scripted("</think>4", tags="split"), "q<think>", banned_strings=["4"]).text


@pytest.mark.parametrize("tags", ["text", "split"])
def test_a_ban_that_spells_out_a_tag_bans_it(tags):
    bench = scripted("Easy", "</think>", "Oslo", tags=tags)
    output = one(bench, "q<think>", banned_strings=["</think>"], min_new_tokens=6, max_new_tokens=6)
    assert ("</think>" in output.text, "holds the closing tag" in output.notes[0]) == (False, True)


def test_a_vote_counts_answers_and_not_thoughts():
    bench = scripted("42", "</think>", "Oslo")
    output = one(bench, "q<think>", "sample", num_return_sequences=3, select="vote", answer="number", seed=0)
    assert "found no answer" in output.notes[-1]


def test_a_record_from_before_think_first_is_replayed_without_it():
    bench = scripted("Easy", ".", "</think>", "Oslo")
    output = one(bench, "q<think>", thinking_budget=50, think_first=False, stop_strings=["."])
    del output.settings["think_first"]
    assert bench.explain(output, 1).reproduced


@every_kind_of_tag
def test_a_live_view_knows_where_the_answer_starts(tags):
    answers = []
    bench = scripted("Easy", "</think>", "Oslo", ".", tags=tags)
    list(bench.generate("q<think>", watch=lambda found: answers.append(next(found).answer)))
    assert list(dict.fromkeys(answers)) == ["", "Oslo", "Oslo."]


CHANCES = np.array([0.6, 0.3, 0.1])


@pytest.mark.parametrize(
    ("keys", "inside", "outside"),
    [
        ({"temperature": 0, "while_thinking": {"temperature": 1}}, CHANCES, [1, 0, 0]),
        ({"while_thinking": {"temperature": 0.5, "top_k": 2}}, [0.36, 0.09, 0], CHANCES),
        ({"top_k": 2, "while_thinking": {"top_k": None, "suppress_tokens": 0}}, [0, 0.3, 0.1], [0.6, 0.3, 0]),
        ({"strategy": "stratified", "special_token": 0, "while_thinking": {"top_k": 1}}, [0.6, 0.4, 0], CHANCES),
    ],
    ids=str,
)
def test_while_thinking_applies_inside_the_thought_alone(keys, inside, outside):
    bench = pieces_table(["a", "b", "c", "<think>", "</think>"], log([*CHANCES, 0, 0]))
    profile = {"strategy": "sample", "thinking_budget": 1, "max_new_tokens": 3, "seed": 0} | keys
    found = list(bench.generate("<think>", profile, num_return_sequences=400))
    for step, expected in ((0, inside), (2, outside)):
        counts = np.bincount([output.token_ids[step] for output in found], minlength=3)
        if np.count_nonzero(expected) == 1:
            assert counts.tolist() == [400, 0, 0]
        else:
            assert_fits(counts, expected)
        stated = {output.token_ids[step]: np.exp(output.tokens[step].final_logprob) for output in found}
        assert stated == pytest.approx({at: p / sum(expected) for at, p in enumerate(expected) if p}, abs=1e-6)
    assert bench.explain(found[-1], 1).reproduced


def test_while_thinking_says_when_there_was_no_thought():
    output = one(scripted("Oslo", prompt=["q"]), "q", "sample", while_thinking={"temperature": 2, "top_k": 2})
    assert output.notes == ["while_thinking had no effect, since the output has no thought"]


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("greedy,while_thinking={temperature: 1}", "use a profile that samples"),
        ("sample,while_thinking={temprature: 1}", "did you mean temperature"),
        ("sample,while_thinking={max_new_tokens: 1}", "cannot change 'max_new_tokens' inside a thought"),
        ("sample,while_thinking={banned_strings: a}", "cannot change 'banned_strings' inside a thought"),
        ("sample,while_thinking={temperature: -1}", "while_thinking: temperature: should be greater"),
        ("sample,while_thinking={dry_base: 2}", "dry_base would be ignored without"),
        ("sample,while_thinking={suppress_tokens: [99]}", "token id 99 is outside"),
        ("greedy,thinking_tags=[a]", "the opening tag and the closing one"),
        ("greedy,thinking_tags=[],thinking_budget=1", "would be ignored without thinking_tags"),
    ],
)
def test_bad_thinking_settings_are_refused(profile, message):
    with pytest.raises(DecodeError, match=message):
        thinker().check(profile)


def test_a_plug_in_keeps_a_key_that_thinking_has_taken_since(register):
    @register
    class Mine(Stage):
        key = "think_first"
        order = 50
        think_first: int = 0

        def apply(self, options, branch):
            return options

    assert one(scripted("Easy", "."), "q<think>", think_first=7, stop_strings=["."]).text == "Easy"
