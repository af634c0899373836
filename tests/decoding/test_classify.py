"""The strategy `classify`: its scores, its forward passes, and its place among the other settings."""

import csv
import io
import itertools
import json
import math
import sys

import numpy as np
import pytest
from scipy.special import softmax

from decodecli import DecodeError, Workbench
from decodecli.plugin import Stage, Strategy
from decodecli.profiles.files import shipped_names
from decodecli.profiles.resolve import resolve
from decodecli.prompts.spacing import needs_space
from tests.support import gguf_files, tiny
from tests.support.command import decode
from tests.support.real import GPT2, SMOL, T5, real_bench
from tests.support.table import Pieces, markov, table

CHAIN = markov(6, 0)
WORDS = ["w4 w5 w6", "w4 w7", "w8", "w9 w9 w9 w9"]


def classified(bench, choices, prompt="a", **keys):
    [output] = bench.generate([prompt], "classify", choices=choices, **keys)
    return output


def scores(output, name="logprob"):
    assert output.error is None
    return [one[name] for one in output.extra["choice_scores"]]


def exact(text):
    return math.fsum(CHAIN[ord(a) - 97, ord(b) - 97] for a, b in itertools.pairwise("a" + text))


def pieces(texts, eos=(), special=(), seed=0):
    return table(markov(len(texts), seed), eos=eos, letters=Pieces(texts, [*eos, *special]))


def labels(output):
    return [token.label for token in output.tokens]


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends", "never"])
@pytest.mark.parametrize("cache", [{}, {"cache_size": 0}], ids=["cached", "evicted"])
def test_the_scores_are_exact(resumes, cache):
    choices = ["bcd", "bce", "bd", "c", "ddeab", "dda"]
    output = classified(table(CHAIN, resumes=resumes, **cache), choices)
    expected = list(map(exact, choices))
    assert scores(output, "text") == choices
    assert scores(output) == pytest.approx(expected, abs=1e-5)
    assert scores(output, "probability") == pytest.approx(softmax(expected), abs=1e-6)
    assert output.text == output.extra["choice"] == choices[np.argmax(expected)]
    assert (output.logprob, output.score) == pytest.approx((max(expected), max(expected)), abs=1e-5)


@pytest.mark.parametrize(
    ("choices", "passes", "tokens"),
    [(["b", "c", "d"], 1, 0), (["bcde", "bcdb"], 1, 3), (["bcde", "cde", "ddd", "e"], 2, 7), (["bcdd", "bdc"], 2, 4)],
)
def test_no_token_runs_twice_and_all_choices_share_their_passes(choices, passes, tokens):
    bench = table(CHAIN)
    classified(bench, choices, "abcabc")
    runner = bench._model.runner
    assert (runner.pass_count, runner.tokens_read) == (passes, 6 + tokens)


@pytest.mark.parametrize(("unit", "lengths"), [("none", [1, 1]), ("tokens", [1, 3]), ("characters", [4, 3])])
def test_choice_length_divides_the_scores_but_not_the_recorded_sums(unit, lengths):
    bench = pieces(["Q:", " long", " b", "c"])
    plain = scores(classified(bench, ["long", "bcc"], "Q:"))
    output = classified(bench, ["long", "bcc"], "Q:", choice_length=unit)
    assert scores(output) == plain
    assert scores(output, "probability") == pytest.approx(softmax(np.divide(plain, lengths)))


def test_a_prior_is_subtracted_and_must_cover_every_choice():
    output = classified(table(CHAIN), ["b", "c"], choice_prior={"b": 30, "c": 1, "d": 0})
    assert scores(output, "probability") == pytest.approx(softmax([exact("b") - 30, exact("c") - 1]))
    assert "no value for the choice 'c'" in classified(table(CHAIN), ["b", "c"], choice_prior={"b": 0}).error


@pytest.mark.parametrize(
    ("prompt", "keys", "ids", "scored"),
    [
        ("Q:", {}, [0], [" yes", " no"]),
        ("Q: ", {}, [0], [" yes", " no"]),
        ("Q:\n", {}, [0, 2], ["yes", "no"]),
        ("Q: (", {}, [0, 1, 3], ["yes", "no"]),
        ("Q:\n", {"prefix": "Q: "}, [0, 2], [" yes", " no"]),
    ],
)
def test_the_leading_space_is_added_where_a_word_needs_one(prompt, keys, ids, scored):
    bench = pieces(["Q:", " ", "\n", "(", "yes", "no", " yes", " no"])
    output = classified(bench, ["yes", "no"], prompt, **keys)
    assert (output.prompt, output.prompt_ids, output.extra["scored_texts"]) == (prompt, ids, scored)
    assert output.notes == (["each choice was scored with a space before it"] if scored[0] == " yes" else [])
    assert scores(output)[scores(output, "text").index(output.extra["choice"])] == output.tokens[-1].logprob
    assert bench.explain(output, len(output.tokens)).reproduced


def test_a_choice_keeps_its_own_leading_space():
    output = classified(pieces(["Q:", " ", " yes", " no"]), [" yes", "no"], "Q:")
    assert output.extra["scored_texts"] == [" yes", " no"]


def test_which_texts_need_a_space():
    assert all(map(needs_space, ["Answer:", "is", 'He said "hi"', "답", "👍", "->"]))
    assert not any(map(needs_space, ["", "a\n", "a ", "(", 'He said "', '{"label":"', "答案\uff1a", "です"]))


@pytest.mark.parametrize(
    ("end", "tail", "reason"), [(None, ["\n"], "stop"), ("eos", ["</s>"], "eos"), (".", ["."], "stop")]
)
def test_one_choice_that_begins_another_gets_an_end(end, tail, reason):
    texts = ["Q:", " bill", " fee", "\n", ".", "</s>"]
    chain = np.full((6, 6), -9.0)
    chain[0, 1] = chain[1, 2] = chain[2, 3] = chain[2, 4] = chain[2, 5] = 0
    bench = table(chain, eos=[5], letters=Pieces(texts, [5]))
    output = classified(bench, ["bill", "bill fee"], "Q:", choice_end=end)
    assert (output.text, labels(output), output.finish_reason) == (" bill fee", [" bill", " fee", *tail], reason)
    assert output.extra["scored_texts"] == [" bill" + tail[0], " bill fee" + tail[0]]
    assert ("since one choice begins another" in output.notes[0]) == (end is None)

    without = classified(bench, ["bill", "bill fee"], "Q:", choice_end="")
    assert without.text == " bill"
    assert "can never have the higher log-probability" in without.notes[-1]


@pytest.mark.parametrize(
    ("choices", "message"),
    [(["b", "c", "b"], "'b' more than once"), (["b", " b"], "'b' more than once"), (["b", " "], "2 of 2 is empty")],
)
def test_duplicate_and_empty_choices_are_refused(choices, message):
    with pytest.raises(DecodeError, match=message):
        classified(table(CHAIN), choices)
    own, other = table(CHAIN).generate([{"prompt": "a", "choices": one} for one in (choices, ["b", "c"])], "classify")
    assert (message in own.error, other.error) == (True, None)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["b", ""], "2 of 2 is empty"),
        ([], "should be a list of texts"),
        ("b, c", "should be a list of texts"),
        ("['b' 'c']", "should be a list of texts"),
        ({"label": ["A"], "options": ["b"]}, "--field choices=choices.options"),
        (["b", "B"], "makes no tokens of the choice 'B'"),
        (["b", "Bb"], "the same tokens"),
        (None, "no choices for this prompt"),
    ],
)
def test_a_prompt_with_unusable_choices_fails(choices, message):
    [output] = table(CHAIN).generate([{"prompt": "a", "choices": choices}], "classify")
    assert message in output.error


def test_two_thousand_choices():
    choices = list(map("".join, itertools.product("abcde", repeat=5)))[:2000]
    bench = table(CHAIN)
    output = classified(bench, choices)
    assert scores(output) == pytest.approx(list(map(exact, choices)), abs=1e-5)
    starts = {choice[:length] for choice in choices for length in range(1, 5)}
    assert bench._model.runner.tokens_read == 1 + len(starts)
    assert max(sum(len(feed.logits_at) for feed in feeds) for feeds in bench._model.runner.passes) <= 128


def test_a_choice_is_never_cut_and_must_fit_the_window():
    long = ["b" * 100 + "c", "b" * 200 + "d"]
    output = classified(table(CHAIN), long)
    assert scores(output) == pytest.approx(list(map(exact, long)), abs=1e-3)
    assert "never cuts a choice" in output.notes[-1]
    assert "the longest choice needs 201 tokens" in classified(table(CHAIN, window=99), long).error
    assert "window holds 8" in classified(table(CHAIN, window=8), ["bcd", "c"], "a" * 6).error
    cut = classified(table(CHAIN, window=8), ["bcd", "c"], [0] * 6, truncate="left")
    assert (len(cut.prompt_ids), scores(cut)) == (5, pytest.approx([exact("bcd"), exact("c")]))


@pytest.mark.parametrize(
    "keys",
    [
        *({"temperature": 0.5}, {"repetition_penalty": 1.2}, {"logit_bias": {"1": 2}}, {"regex": "b"}),
        *({"stop_strings": "b"}, {"max_length": 9}, {"forced_eos_token_id": 0}, {"min_new_tokens": 2}),
        *({"think_first": True}, {"thinking_budget": 5}, {"token_healing": True}),
    ],
    ids=str,
)
def test_a_key_that_would_be_ignored_is_refused(keys):
    with pytest.raises(DecodeError, match=f"classify would ignore {next(iter(keys))}"):
        classified(table(CHAIN), ["b", "c"], **keys)


def test_flags_go_to_the_profiles_that_take_them():
    bench = table(CHAIN, eos=[5])
    ranked, constrained = bench.generate(
        "a", ["classify", "top_p"], choices=["bc", "d"], temperature=2, stop_strings="e"
    )
    assert scores(ranked, "text") == constrained.settings["choices"] == ["bc", "d"]
    assert (ranked.settings["stop_strings"], constrained.settings["stop_strings"]) == ([], ["e"])


def test_a_prompts_choices_replace_those_of_classify_but_not_a_constraints():
    prompt = {"prompt": "a", "choices": ["d", "e"]}
    ranked, constrained = table(CHAIN, eos=[5]).generate([prompt], ["classify", "greedy"], choices=["b", "c"])
    assert (scores(ranked, "text"), ranked.settings["choices"]) == (["d", "e"], ["d", "e"])
    assert constrained.text in ("b", "c")


def test_the_shipped_choices_go_only_with_the_shipped_prompt():
    bench = table(markov(26, 0))
    example, other = bench.generate(["Why do cats purr?", "a"], "classify")
    assert len(scores(example)) == 3
    assert "no choices for this prompt" in other.error


def test_the_grammar_extra_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.setattr("decodecli.stages.constraint.library", None)
    assert classified(table(CHAIN), ["e", "dc"]).error is None


@pytest.mark.parametrize("special", [(), (1, 2)], ids=["text", "special"])
def test_a_thought_that_the_prompt_opens_is_closed_first(special):
    bench = pieces(["Q", "<think>", "</think>", "\n", "yes", "no"], special=special)
    output = classified(bench, ["yes", "no"], "Q<think>")
    assert labels(output) == ["\n", "</think>", "\n", "\n", output.extra["choice"]]
    assert (output.answer.strip(), output.extra["thinking_finished"]) == (output.extra["choice"], True)
    assert max(scores(output)) == output.tokens[-1].logprob
    assert "closed with no thinking" in output.notes[0]
    assert bench.explain(output, 5).reproduced
    assert len(classified(bench, ["yes", "no"], "Q<think>\n", thinking_tags=[]).tokens) == 1


def test_a_model_that_would_start_to_think_gets_a_note():
    bench = table([0, 0, 9, 0, 0], letters=Pieces(["Q", "\n", "<think>", "yes", "no"], [2]))
    assert "would start with a thought" in classified(bench, ["yes", "no"], "Q\n").notes[0]


def test_explain_gives_the_probability_of_the_choices_behind_each_token():
    bench = table(CHAIN)
    output = classified(bench, ["bc", "bd", "e"])
    first, second, third = scores(output, "probability")
    explanation = bench.explain(output, 1)
    shares = {one.text: one.terms["choices_probability"] for one in explanation.candidates}
    assert (explanation.reproduced, shares) == (True, pytest.approx({"b": first + second, "e": third}))


def test_a_branch_chooses_among_the_choices_that_start_with_its_tokens():
    bench = table(CHAIN)
    output = classified(bench, ["ddc", "dde", "b"])
    branch = bench.branch(output, 1, "d")
    assert scores(branch) == scores(output)
    assert scores(branch, "probability") == pytest.approx([*softmax([exact("ddc"), exact("dde")]), 0])
    assert "no choice starts with the given tokens" in bench.branch(output, 1, "e").error


def test_score_takes_the_profile_and_gives_no_verdict():
    [output] = table(CHAIN).score({"prompt": "a", "reference": "bc"}, "classify,choices=[d, e]")
    assert (output.logprob, "possible_share" in output.extra) == (pytest.approx(exact("bc")), False)
    assert "choices are not used" in output.notes[-1]


def test_a_plug_in_keeps_the_names_that_it_already_uses(register):
    @register
    class Mine(Strategy):
        key = "classify"
        choice_end: int = 0

        def search(self, job, root):
            yield [root]
            last = job.extend(root, self.choice_end, job.options(root))
            last.finish_reason = "length"
            return [last]

    @register
    class Length(Stage):
        key = "choice_length"
        order = 40
        choice_length: int = 0

        def apply(self, options, branch):
            return options

    [output] = table(CHAIN).generate("a", "greedy,strategy=classify,choice_end=3,choice_length=2")
    assert (output.text, output.settings["choice_length"]) == ("d", 2)
    assert "classify" not in shipped_names()
    assert decode("profile", "list").status == 0


def test_a_plug_in_strategy_gives_its_own_key_its_type(register):
    @register
    class Mine(Strategy):
        key = "mine"
        choice_end: int = 0

    assert resolve("greedy,strategy=mine,choice_end=3")[0].strategy.choice_end == 3


@pytest.mark.parametrize(
    ("family", "runner"),
    [("llama", "fast"), ("gpt2", "generic"), ("t5", "fast"), ("bart", "generic"), ("mamba", "auto")],
)
def test_the_scores_match_an_uncached_forward_pass(family, runner):
    output = classified(tiny.tiny_bench(family, runner), WORDS, "w10 w11 w12")
    ids = [[int(word[1:]) for word in choice.split()] for choice in WORDS]
    expected = [sum(tiny.teacher_forced(tiny.reference(family), output.prompt_ids, own)) for own in ids]
    assert scores(output) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("runner", ["llama.cpp", "fast"])
def test_a_gguf_file_scores_its_choices_as_it_scores_references(runner):
    bench = gguf_files.bench(gguf_files.tiny_file(), runner)
    choices = ["abc d", "abd", "x", "abc e"]
    scored = bench.score([{"prompt": "Q:", "reference": f" {choice}"} for choice in choices], chat=False)
    expected = [one.logprob for one in scored]
    bench = gguf_files.bench(gguf_files.tiny_file(), runner)
    assert scores(classified(bench, choices, "Q:", chat=False)) == pytest.approx(expected, abs=0.02)


def test_an_encoder_decoder_and_a_chat_end_their_choices_with_the_models_own_token(tmp_path):
    assert classified(tiny.tiny_bench("t5"), ["w4", "w4 w5"], "w9").token_ids[-1] == tiny.EOS
    folder = tiny.copy_of("llama", tmp_path)
    tiny.save_tokenizer(folder, chat_template="{% for one in messages %}w9 {{ one.content }} <pad> {% endfor %}w9")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, 0])
    assert classified(Workbench(folder), ["w4", "w4 w5"], "w9").extra["scored_texts"] == ["w4<pad>", "w4 w5<pad>"]


@pytest.mark.parametrize("cell", ['"[""w4"", ""w5 w6""]"', "\"['w4', 'w5 w6']\""])
def test_a_table_gives_each_prompt_its_choices_and_a_job_resumes(write, model, cell):
    rows = f'prompt,Options\nw7,{cell}\nw8,"[""w9"", ""w10""]"\n'
    job = "run", "--prompts", write("p.csv", rows), "--field", "choices=options", "-p", "classify", "-m", model
    assert [one["settings"]["choices"] for one in decode(*job, "--format", "jsonl").records] == [
        ["w4", "w5 w6"],
        ["w9", "w10"],
    ]
    assert decode(*job, "-o", "out.jsonl").status == decode(*job, "-o", "out.jsonl", "--resume").status == 0
    write("p.csv", rows.replace("w10", "w11"))
    decode(*job, "-o", "out.jsonl", "--resume").refused("choices of prompt 2 differ")


def test_csv_has_the_choice_and_its_probability_even_if_the_first_prompt_fails(write, model):
    prompts = write("p.jsonl", '{"prompt": "w7"}\n{"prompt": "w8", "choices": ["w4", "w5"]}')
    result = decode("run", "--prompts", prompts, "-p", "classify", "-m", model, "--format", "csv")
    failed, row = csv.DictReader(io.StringIO(result.out))
    best = max(json.loads(row["choice_scores"]), key=lambda one: one["probability"])
    assert (result.status, failed["choice"]) == (1, "")
    assert (row["choice"], float(row["choice_probability"])) == (best["text"], best["probability"])


def test_the_views_show_what_was_scored(write, model):
    options = "w9", "-p", "classify", "--set", f"choices={json.dumps(WORDS)}", "-m", model
    assert decode("run", *options, "-o", "out.jsonl").status == 0
    for command in (("run", *options), ("show", "out.jsonl"), ("explain", "out.jsonl", "--step", 1)):
        shown = decode(*command, "--format", "table").out
        assert [f'" {choice}"' in shown for choice in WORDS] == [True] * 4, command
    assert "w4 w7 " in decode("compare", *options, "-p", "classify,choice_length=tokens", "--format", "table").out


@pytest.mark.real
@pytest.mark.parametrize(("name", "space"), [(GPT2, " "), (SMOL, ""), (T5, "")])
def test_each_choice_has_the_log_probability_that_score_gives_it(name, space):
    bench = real_bench(name)
    prompt, choices = "The capital of France is", ["Paris", "the city of Lyon", "the city of Nice", "Zürich"]
    scored = bench.score([{"prompt": prompt, "reference": space + choice} for choice in choices])
    assert scores(classified(bench, choices, prompt)) == pytest.approx([one.logprob for one in scored], abs=1e-3)
