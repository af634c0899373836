"""Plug-ins: the examples in docs/plugins.md, the ways to load them, and what they may record."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp

from decodecli import DecodeError
from decodecli.plugin import Method, Stage
from decodecli.profiles.catalog import load_plugin
from tests.support.command import decode, process
from tests.support.table import EVERY_STRATEGY, assert_fits, essence, log, markov, one, outputs, sequences, table
from tests.surface import plugin_names

PAGE = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
EXAMPLES = {name: source for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL)}
RELEASED_EXAMPLE = (Path(__file__).parents[1] / "released/plugin_1.py").read_text()


@pytest.fixture
def example(write, register):
    """Writes one of the page's files, loads it, and returns its name."""

    def example(name):
        load_plugin(Path(write(name, EXAMPLES[name])))
        return name

    return example


@pytest.fixture
def install(write, tmp_path):
    def install(source):
        write("decode_example.py", source)
        write("example-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1\n")
        write("example-1.dist-info/entry_points.txt", "[decodecli.plugins]\nexample = decode_example\n")
        return {"PYTHONPATH": str(tmp_path)}

    return install


def test_the_example_of_the_first_release_works_as_an_entry_point(install, model):
    env = install(RELEASED_EXAMPLE)
    profiles = "-p", "sample,margin=0.5", "-p", "greedy,strategy=runner_up,every=3"
    result = process("compare", "w4", "-m", model, *profiles, "--set", "max_new_tokens=6", "--format", "jsonl", env=env)
    margin, runner_up = result.records
    assert all(token["logprob"] >= token["alternatives"][0]["logprob"] - 0.5 for token in margin["tokens"])
    assert [token["rank"] for token in runner_up["tokens"]] == [1, 1, 2, 1, 1, 2]
    assert "margin" in process("explain", "-", "--step", 1, stdin=result.out.splitlines()[0], env=env).out


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import missing_module", "missing_module"), (RELEASED_EXAMPLE.replace("runner_up", "beam"), "beam")],
    ids=["import", "key"],
)
def test_a_broken_entry_point_is_left_out(install, source, cause):
    result = process("profile", "check", "beam", env=install(source))
    assert (result.status, result.out) == (0, "beam: ok\n")
    assert re.fullmatch(f".*plug-in example is left out.*{cause}.*\n", result.err)


def test_every_member_in_the_reference_exists(register):
    seen = {}

    @register
    class Look(Method):
        key = "look"
        look: bool = False

        def apply(self, options, branch):
            seen.update(
                Stage=self, Method=self, Strategy=branch.job.strategy, Job=branch.job, Branch=branch, Options=options
            )
            return options

    one(table(markov(4, 0)), look=True, max_new_tokens=1)
    members = [name.split()[1].split(".") for name in plugin_names() if "." in name]
    assert len(members) > 50
    assert [(title, name) for title, name in members if name not in dir(seen[title])] == []


def test_the_flag_loads_a_file_for_each_command(write, register, model):
    plugin = "--plugin", write("margin.py", EXAMPLES["margin.py"])
    decode("profile", "check", "sample,margin=0.5").refused("margin", "--plugin")
    assert decode("profile", "check", "sample,margin=0.5", *plugin).out.endswith("ok\n")
    decode("run", "w4", "-m", model, "-p", "sample,margin=0.5", "--seed", 1, "-o", "a.jsonl", *plugin)
    tokens = json.loads(Path("a.jsonl").read_text())["tokens"]
    assert all(token["logprob"] >= token["alternatives"][0]["logprob"] - 0.5 for token in tokens)
    assert "margin" in decode("explain", "a.jsonl", "--step", 1, *plugin).out
    process("explain", "a.jsonl", "--step", 1).refused("the record has the key margin", "--plugin")
    decode("run", "w4", "-m", model, "-o", "margin.py", "--overwrite", *plugin).refused("also an input")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\nimport missing_module", ["bad.py:2", "missing_module"]),
        ("def (", ["bad.py", "SyntaxError", "line 1"]),
        ("x = 1", ["defines no public subclass"]),
        (EXAMPLES["margin.py"].replace("margin", "top_p"), ["top_p is taken"]),
        (EXAMPLES["margin.py"] + "class Other(Margin): pass", ["has the key margin too"]),
    ],
    ids=["import", "syntax", "empty", "taken", "twice"],
)
def test_a_broken_file_is_an_error(write, register, source, words):
    decode("profile", "check", "beam", "--plugin", write("bad.py", source)).refused(*words)


def test_two_files_cannot_have_one_key_and_a_profile_cannot_name_a_file(write, register):
    first, second = (write(name, EXAMPLES["margin.py"]) for name in ("a.py", "b.py"))
    decode("profile", "check", "beam", "--plugin", first, "--plugin", second).refused("b.py", "margin")
    decode("profile", "check", "beam", "--plugin", "none.py").refused("none.py")
    decode("profile", "check", write("p.yaml", "strategy: greedy\nplugin: a.py")).refused("unknown key 'plugin'")


def test_the_watermark_has_a_standard_normal_z_score_until_it_is_turned_on(example):
    example("watermark.py")
    bench = table(np.zeros(300))
    keys = {"max_new_tokens": 30, "num_return_sequences": 100, "seed": 0}
    plain, marked = (
        [output.extra["z_score"] for output in outputs(bench, strategy="sample", watermark=bias, **keys)]
        for bias in (0, 2)
    )
    green = 0.25 * math.e**2 / (0.25 * math.e**2 + 0.75)
    assert (np.mean(plain), np.std(plain)) == pytest.approx((0, 1), abs=0.3)
    assert np.mean(marked) == pytest.approx((green - 0.25) * math.sqrt(30 / (0.25 * 0.75)), abs=0.3)

    [output] = outputs(bench, strategy="sample", watermark=2, seed=1)
    [detected] = bench.score({"prompt_ids": [0], "reference_ids": output.token_ids}, "sample,watermark=0")
    assert detected.extra["z_score"] == output.extra["z_score"]


def test_sequential_monte_carlo_samples_the_conditional_distribution(example):
    """After `b`, nearly all the probability is on the banned `c`. Plain sampling does not foresee that."""
    example("smc.py")
    chain = log([[0.3, 0.6, 0.1], [0.05, 0.05, 0.9], [0.4, 0.3, 0.3]])
    allowed = {tokens: logprob for tokens, logprob in sequences(chain, 0, 2, ()).items() if 2 not in tokens}
    evidence = math.exp(logsumexp(list(allowed.values())))
    bench = table(chain)
    profile = {"strategy": "smc", "particles": 24, "suppress_tokens": [2], "max_new_tokens": 2}
    found = [next(bench.generate("a", profile, seed=seed, alternatives=0)) for seed in range(250)]
    counts = Counter(tuple(output.token_ids) for output in found)
    assert_fits([counts[tokens] for tokens in allowed], np.exp(list(allowed.values())))
    assert np.mean([math.exp(output.score) for output in found]) == pytest.approx(evidence, rel=0.03)
    assert bench.explain(found[0], 2).reproduced


@pytest.mark.parametrize("strategy", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
@pytest.mark.parametrize("order", [-50, 50])
def test_guidance_and_a_method_with_its_own_context_do_not_change_each_other(write, register, strategy, order):
    source = EXAMPLES["relevance.py"].replace("    key =", f"    order = {order}\n    key =")
    load_plugin(Path(write("relevance.py", source)))
    bench = table(lambda tokens: np.random.default_rng(tokens).normal(size=6) * 2)
    guided = {"guidance_scale": 3, "negative_prompt": "bb", "max_new_tokens": 8, **strategy}
    alone, both = one(bench, **guided), one(bench, baseline_prompt="cde", **guided)
    assert alone.token_ids != one(bench, **strategy, max_new_tokens=8).token_ids
    assert [(token.id, token.final_logprob) for token in both.tokens] == [
        (token.id, token.final_logprob) for token in alone.tokens
    ]
    if "num_beams" not in strategy:
        [under_baseline] = bench.score({"prompt": "cde", "reference_ids": both.token_ids})
        assert [token.terms["baseline_logprob"] for token in both.tokens] == [
            token.logprob for token in under_baseline.tokens
        ]
        assert both.score == pytest.approx(both.logprob - under_baseline.logprob)


def test_a_draft_model_and_dola_keep_to_their_own_contexts_and_layers(register, example):
    example("relevance.py")

    @register
    class Layers(Method):
        key = "layers"
        layers: bool = False

        def hidden_layers(self, shape):
            return frozenset([-1])

    bench = table(markov(6, 0))
    bench._auxiliary.loaded["draft"] = table(markov(6, 1))._model
    keys = {"baseline_prompt": "cd", "dola_layers": [0], "max_new_tokens": 12}
    drafted = one(bench, draft_model="draft", layers=True, **keys)
    assert (drafted.token_ids, drafted.extra["drafts"] > 0) == (one(bench, **keys).token_ids, True)
    assert {token.terms["dola_layer"] for token in drafted.tokens} == {0}


def test_a_branch_has_its_text_its_logprob_and_the_tokenizer(register):
    @register
    class Report(Method):
        key = "report"
        report: bool = False

        def summary(self, output):
            output.score = np.float32(0.5)
            return {"seen": [output.text, output.logprob, output.tokenizer.encode("cab")], "count": np.int64(3)}

    output = one(table(markov(4, 0)), report=True, stop_strings="dd", max_new_tokens=9)
    record = json.loads(json.dumps(output.to_dict()))
    assert record["seen"] == [output.text, pytest.approx(output.logprob), [2, 0, 1]]
    assert (record["count"], record["score"]) == (3, 0.5)


def test_each_stage_has_a_random_stream_of_its_own(register):
    for name in ("first", "second"):

        def apply(self, options, branch):
            return options.with_values(options.values, **{self.key: self.random_numbers(branch, 2)})

        register(
            type(
                name, (Stage,), {"key": name, "order": 1, "__annotations__": {name: bool}, name: False, "apply": apply}
            )
        )
    bench = table(markov(4, 0))
    both = one(bench, strategy="sample", seed=1, first=True, second=True, max_new_tokens=200)
    numbers = np.array([token.terms["first"] + token.terms["second"] for token in both.tokens])
    assert_fits(np.histogram(numbers, 8, (0, 1))[0], np.ones(8))
    assert np.abs(np.corrcoef(numbers.T) - np.eye(4)).max() < 0.25
    assert both.token_ids == one(bench, strategy="sample", seed=1, max_new_tokens=200).token_ids
    assert essence([both]) == essence(
        [one(bench, strategy="sample", seed=1, first=True, second=True, max_new_tokens=200)]
    )


@pytest.mark.parametrize(
    ("terms", "fields", "words"),
    [
        ({"entropy": 1.0}, {}, "cannot use the name entropy"),
        ({"logprob": 1.0}, {}, "cannot use the name logprob"),
        ({}, {"text": "x"}, "cannot use the name text"),
        ({}, {"perplexity": 1.0}, "cannot use the name perplexity"),
        ({}, {"thing": object()}, "must hold only"),
    ],
)
def test_a_plug_in_cannot_overwrite_or_corrupt_the_record(register, terms, fields, words):
    @register
    class Careless(Method):
        key = "careless"
        careless: bool = False

        def apply(self, options, branch):
            return options.with_values(options.values, **terms)

        def summary(self, output):
            return fields

    with pytest.raises(DecodeError, match=words):
        one(table(markov(4, 0)), careless=True, max_new_tokens=2)


def test_ray_workers_load_the_plug_in_too(write, model):
    write("p.txt", "w4\nw5\nw6\n")
    command = "run", "--prompts", "p.txt", "-m", model, "--plugin", write("watermark.py", EXAMPLES["watermark.py"])
    command += "-p", "sample,watermark=2,seed=1,max_new_tokens=8", "--format", "jsonl"
    here, on_ray = (process(*command, *more).records for more in ((), ("--ray", "--workers", 1)))
    assert [record["z_score"] for record in on_ray] == [record["z_score"] for record in here]
    assert len(here) == 3
