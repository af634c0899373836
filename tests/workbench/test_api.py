"""What a program can do through `decodecli` alone."""

import json
from pathlib import Path

import pytest
from pydantic import Field

import decodecli
from decodecli import DecodeError, Workbench
from decodecli.plugin import Stage
from decodecli.profiles import catalog
from tests.support.command import decode
from tests.support.table import EVERY_STRATEGY, essence, log, markov, table

CHAIN = markov(7, 3)


@pytest.fixture
def saved(model, write):
    assert decode("run", "w4 w5", "-m", model, "-p", "top_p", "--seed", 1, "-o", "r.jsonl").status == 0
    [output] = decodecli.load("r.jsonl")
    return output


@pytest.fixture
def own_catalog(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    yield
    monkeypatch.undo()
    catalog.forget()


def test_explain_gives_what_the_command_prints(model, saved):
    printed = json.loads(decode("explain", "r.jsonl", "--step", 3, "--format", "json").out)
    assert Workbench(model).explain(saved, step=3).to_dict() == printed


def test_branch_gives_what_the_command_writes(model, saved):
    flags = "--step", 3, "--force", " w9", "--temperature", 0.5, "--format", "jsonl"
    [written] = decode("run", "--from", "r.jsonl", *flags).records
    branch = Workbench(model).branch(saved, step=3, force=" w9", temperature=0.5)
    assert branch.token_ids[:3] == [*saved.token_ids[:2], 9]
    assert branch.to_dict() | {"timing": None} == written | {"timing": None}


def test_a_branch_can_be_explained_and_branched():
    bench = table(CHAIN)
    [output] = bench.generate("a", "top_p", seed=1, max_new_tokens=8)
    second = bench.branch(bench.branch(output, 2, "cc"), 5, "d")
    assert second.text[:3] + second.text[4] == output.text[0] + "ccd"
    assert [step for step, token in enumerate(second.tokens, 1) if token.forced][-1] == 5
    assert table(CHAIN).explain(second, 7).reproduced


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda bench, output: bench.explain(output, 0), "steps 1 to 4"),
        (lambda bench, output: bench.explain(output, "2"), "no step '2'"),
        (lambda bench, output: bench.explain(output.to_dict(), 1), "expected an Output"),
        (lambda bench, output: bench.branch(output, 5, "a"), "steps 1 to 4"),
        (lambda bench, output: bench.branch(output, 1, 3), "force should be text"),
        (lambda bench, output: bench.branch(output, 1, ""), "no tokens"),
        (lambda bench, output: bench.branch(output, 1, "a", system="Be brief."), "cannot change a branch"),
        (lambda bench, output: bench.branch(output, 1, "a", top_kk=1), "top_k"),
    ],
)
def test_bad_arguments_are_named(call, words):
    bench = table(CHAIN)
    [output] = bench.generate("a", max_new_tokens=4)
    with pytest.raises(DecodeError, match=words):
        call(bench, output)


@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_load_gives_back_the_outputs(model, write, ending):
    assert decode("compare", "w4", "-m", model, "--seed", 1, "-o", f"r.{ending}").status == 0
    profiles = ["greedy", "top_k", "top_p", "beam", "contrastive", "stratified"]
    assert essence(decodecli.load(Path(f"r.{ending}"))) == essence(Workbench(model).generate("w4", profiles, seed=1))


def test_load_reads_lazily_and_names_a_bad_line(saved, write):
    write("two.jsonl", Path("r.jsonl").read_text() + "oops\n")
    outputs = decodecli.load("two.jsonl")
    assert next(outputs) == saved
    with pytest.raises(DecodeError, match=r"two\.jsonl:2"):
        next(outputs)
    with pytest.raises(DecodeError, match="no such file"):
        decodecli.load("missing.jsonl")


def never(token):
    class Never(Stage):
        key = "never"
        order = 5
        never: bool = Field(False, description="Removes one token.")

        def apply(self, options, branch):
            return options.remove([token])

    return Never


@pytest.mark.usefixtures("own_catalog")
def test_a_registered_stage_is_a_profile_key_and_may_be_defined_again():
    bench = table(log([0.5, 0.3, 0.2]))
    decodecli.register(never(0))
    [output] = bench.generate("a", never=True, max_new_tokens=2)
    assert output.text == "bb"
    assert [fate.removed_by for fate in bench.explain(output, 1).tokens] == ["never", None, None]
    decodecli.register(never(1))
    assert next(bench.generate("a", never=True, max_new_tokens=2)).text == "aa"


@pytest.mark.usefixtures("own_catalog")
def test_register_refuses_a_key_in_use_and_other_classes():
    class Again(never(0)):
        key = "top_k"
        top_k: int = 0

    for algorithm, words in [(Again, "top_k"), (dict, "Stage or Strategy"), (never(0)(), "Stage or Strategy")]:
        with pytest.raises(DecodeError, match=words):
            decodecli.register(algorithm)


def test_results_show_in_a_notebook_and_outside_text_stays_text(model):
    bench = Workbench(model)
    [output] = bench.generate("<script>w4</script> w5", "top_k,name=<b>", max_new_tokens=3)
    for page in (output._repr_html_(), bench.explain(output, 2)._repr_html_()):
        assert output.tokens[1].label.strip() in page
        assert "&lt;b&gt;" in page
        assert "<script" not in page
    assert repr(output).startswith("Output(id='1', profile='<b>', index=0, text=")


def test_watch_sees_the_text_grow():
    seen = []
    [output] = table(CHAIN).generate("a", max_new_tokens=4, watch=lambda partials: seen.append(next(partials).text))
    assert seen == [output.text[:length] for length in (0, 1, 2, 3, 4)]


@pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)
def test_explain_all_equals_explain_at_each_step(profile):
    bench = table(CHAIN)
    [output] = bench.generate("a", profile, max_new_tokens=6)
    assert bench.explain_all(output) == [bench.explain(output, step) for step in range(1, len(output.tokens) + 1)]


def test_a_branch_takes_ids_or_nothing():
    bench = table(CHAIN)
    [output, longer] = bench.generate("a", ["sample,max_new_tokens=4", "sample,max_new_tokens=9"], seed=1)
    assert bench.branch(output, 2, [2, 1]).tokens == bench.branch(output, 2, "cb").tokens
    assert bench.branch(output, 5, None, max_new_tokens=9).tokens == longer.tokens
    [reseeded] = bench.generate("a", "sample", seed=2, max_new_tokens=9, prefix=longer.text[:3])
    assert bench.branch(longer, 4, None, seed=2).token_ids == reseeded.token_ids != longer.token_ids


def test_a_watch_that_raises_cancels_and_its_last_sight_can_be_branched_from():
    bench = table(CHAIN)
    [whole] = bench.generate("a", "sample", seed=1, max_new_tokens=99)

    def stop_early(partials):
        if (partial := next(partials)).length >= 3:
            raise InterruptedError(partial.output)

    with pytest.raises(InterruptedError) as stopped:
        list(bench.generate("a", "sample", seed=1, max_new_tokens=99, watch=stop_early))
    [unfinished] = stopped.value.args
    assert ("before its end" in unfinished.error, len(unfinished.tokens) < 99) == (True, True)
    assert bench.branch(unfinished, 2, "c").tokens == bench.branch(whole, 2, "c").tokens
