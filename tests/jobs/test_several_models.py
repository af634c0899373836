"""Several models and templates in one command: each cell gives the records that it would alone."""

import json
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from decodecli import Workbench, load
from decodecli.jobs import model_pool
from decodecli.models import kernel
from tests.support import tiny
from tests.support.added_tokens import ADDED, larger
from tests.support.command import decode, process
from tests.support.real import DISTILGPT2, GPT2

PROFILES = "-p", "top_p,num_return_sequences=2", "-p", "beam", "--max-new-tokens", 4, "--seed", 1
JSONL = "--format", "jsonl"

needs_exact_batching = pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)


@pytest.fixture
def two(write, tmp_path, monkeypatch):
    """The flags for two models with one vocabulary. Five prompts make several chunks."""
    for family in ("gpt2", "llama"):
        tiny.copy_of(family, tmp_path)
    lines = [{"prompt": f"w{4 + number} w9", "reference": "w5 w6 w7"} for number in range(5)]
    write("p.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    monkeypatch.setattr(model_pool, "_FIRST_ROWS", 12)
    monkeypatch.setattr(model_pool, "_TEXT_IN_TURN", 16)
    return "-m", "gpt2", "-m", "llama"


@pytest.fixture(params=["together", "in turn"])
def loading(request, monkeypatch):
    """Load the models together or in turn. In turn, each model must be freed before the next is loaded."""
    if request.param == "together":
        return
    models = weakref.WeakSet()

    def load_alone(*arguments, **more):
        assert not models
        bench = Workbench(*arguments, **more)
        models.add(bench._model.runner)
        return bench

    monkeypatch.setattr(model_pool, "bytes_to_load", lambda *_: float("inf"))
    monkeypatch.setattr(model_pool, "Workbench", load_alone)
    monkeypatch.setattr(model_pool, "release_memory", lambda release=model_pool.release_memory: models and release())


def keys(records):
    return [(record["id"], record["profile"], record["index"]) for record in records]


def tokens(records):
    return [(record["id"], record["profile"], record["token_ids"]) for record in records]


def without_name_and_time(records):
    return [record | {"profile": None, "timing": None} for record in records]


@needs_exact_batching
@pytest.mark.slow
def test_two_models_give_the_records_of_each_alone(two, loading):
    command = "compare", "--prompts", "p.jsonl", *PROFILES, *JSONL
    both = decode(*command, *two).records
    top_p = "top_p,num_return_sequences=2,model="
    first = [(top_p + "gpt2", 0), (top_p + "gpt2", 1), (top_p + "llama", 0), (top_p + "llama", 1)]
    first += [("beam,model=gpt2", 0), ("beam,model=llama", 0)]
    assert keys(both) == [(prompt_id, *key) for prompt_id in "12345" for key in first]
    for model in ("gpt2", "llama"):
        model_pool.release_memory()
        own = [record for record in both if record["runtime"]["model"] == model]
        assert without_name_and_time(own) == without_name_and_time(decode(*command, "-m", model).records)


def test_the_three_ways_to_name_several_models_agree(two, write):
    write("a/greedy.yaml", "strategy: greedy\nmodel: gpt2")
    write("b/other.yaml", "strategy: greedy\nmodel: llama")
    command = "sweep", "--prompts", "p.jsonl", "--max-new-tokens", 3, *JSONL
    by_flag = decode(*command, "-p", "greedy", "-m", "./gpt2", "-m", "llama/").records
    by_grid = decode(*command, "-p", "greedy", "--grid", "model=gpt2,llama").records
    by_profile = decode(*command, "-p", "a/greedy.yaml", "-p", "b/other.yaml").records
    assert tokens(by_flag) == tokens(by_grid)
    assert [record["profile"] for record in by_profile[:2]] == ["greedy,model=gpt2", "other,model=llama"]
    assert [record["token_ids"] for record in by_profile] == [record["token_ids"] for record in by_flag]


def test_an_override_beats_the_flag_and_a_profile_without_a_model_is_noted(two):
    command = "compare", "w4", "-p", "greedy", "-p", "beam,model=llama", *JSONL
    records = decode(*command, "-m", "gpt2").records
    assert [(one["profile"], one["runtime"]["model"]) for one in records] == [
        ("greedy,model=gpt2", "gpt2"),
        ("beam,model=llama", "llama"),
    ]
    assert "no model is named for greedy, so llama is used" in decode(*command).err


def test_models_share_a_fresh_seed(two):
    first, second = (record["seed"] for record in decode("compare", "w4", "-p", "top_p", *two, *JSONL).records)
    assert (first, type(first)) == (second, int)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-m", "gpt2", "-m", "./gpt2"], ["twice"]),
        (["-m", "gpt2", "--grid", "model=llama"], ["--model and --grid"]),
        (["-m", "gpt2", "-m", "./gone/"], ["gone"]),
        (["-m", "gpt2", "-m", "llama", "--system", "Be brief."], ["llama", "chat template"]),
        (["-m", "gpt2", "--grid", "template={prompt},{prompt} w5"], ["--grid"]),
        (["-m", "gpt2", "--template", "{prompt}", "--template", "{promt}"], ["promt"]),
    ],
)
def test_a_bad_cell_is_refused_before_any_work(two, flags, words):
    decode("sweep", "--prompts", "p.jsonl", "-p", "greedy", *flags, "-o", "r.jsonl").refused(*words)
    assert not Path("r.jsonl").exists()


@pytest.mark.slow
def test_a_job_resumes_and_shards(two, write, loading):
    command = "sweep", "--prompts", "p.jsonl", *PROFILES, *two, "--template", "{prompt}", "--template", "w8 {prompt}"
    assert decode(*command, "-o", "r.jsonl").status == 0
    whole = Path("r.jsonl").read_text().splitlines(keepends=True)
    expected = tokens(map(json.loads, whole))
    write("r.jsonl", "".join(whole[:30:3]) + whole[40][:50])
    model_pool.release_memory()
    assert decode(*command, "-o", "r.jsonl", "--resume").status == 0
    assert tokens(output.to_dict() for output in load("r.jsonl")) == expected
    model_pool.release_memory()
    assert tokens(decode(*command, "--shard", "2/2").records) == [one for one in expected if one[0] in "24"]


def test_a_job_is_not_resumed_after_its_second_model_changed(two):
    command = "compare", "--prompts", "p.jsonl", "-p", "greedy", *two, "-o", "r.jsonl", "--resume"
    assert decode(*command).status == 0
    tiny.reference("llama-tied").save_pretrained("llama")
    decode(*command).refused("llama have changed")


def test_ctrl_c_keeps_what_the_first_model_finished(two, monkeypatch):
    generate = Workbench.generate

    def interrupted(bench, prompts, *arguments, **more):
        if prompts and bench.runtime["model"] == "llama":
            raise KeyboardInterrupt
        return generate(bench, prompts, *arguments, **more)

    monkeypatch.setattr(Workbench, "generate", interrupted)
    assert decode("compare", "--prompts", "p.jsonl", "-p", "greedy", *two, "-o", "r.jsonl").status == 130
    assert [(output.id, output.profile) for output in load("r.jsonl")] == [(n, "greedy,model=gpt2") for n in "12345"]


@pytest.mark.slow
@needs_exact_batching
def test_ray_runs_several_models(two):
    command = "compare", "--prompts", "p.jsonl", *PROFILES, *two, *JSONL
    assert tokens(process(*command, "--ray", "--workers", 1).records) == tokens(decode(*command).records)


def test_each_template_gives_its_own_prompt(two):
    command = "sweep", "--prompts", "p.jsonl", "-p", "greedy", "-m", "gpt2", *JSONL
    records = decode(*command, "--template", "w8 {prompt}", "--template", "{prompt} {reference}").records
    assert [(one["profile"], one["template"], one["prompt"]) for one in records[:2]] == [
        ('greedy,template="w8 {prompt}"', "w8 {prompt}", "w8 w4 w9"),
        ('greedy,template="{prompt} {reference}"', "{prompt} {reference}", "w4 w9 w5 w6 w7"),
    ]
    by_grid = decode(*command, "--grid", 'template="w8 {prompt}","{prompt} {reference}"').records
    assert tokens(by_grid) == tokens(records)
    alone = decode(*command, "--template", "{prompt} {reference}").records
    assert [record["token_ids"] for record in alone] == [record["token_ids"] for record in records[1::2]]


def test_a_template_is_a_profile_key_in_python_too():
    profiles = ["greedy", {"strategy": "greedy", "template": "{prompt} {more}"}]
    plain, templated = tiny.tiny_bench("gpt2").generate({"prompt": "w4", "more": "w5"}, profiles, max_new_tokens=1)
    assert (plain.prompt_ids, templated.prompt_ids) == ([4], [4, 5])


def plain_kl(first, other, ids, scored):
    """KL and whether the likeliest token is the same, for the last `scored` tokens."""
    one, two = (tiny.plain_forward(model, ids[:-1])[0][-scored:].double().log_softmax(-1) for model in (first, other))
    kl = torch.nn.functional.kl_div(two, one, log_target=True, reduction="none").sum(-1)
    return pytest.approx(kl.tolist(), abs=1e-3), (one.argmax(-1) == two.argmax(-1)).tolist()


def recorded_kl(record):
    return [token["kl"] for token in record["tokens"]], [token["same_top"] for token in record["tokens"]]


@pytest.mark.slow
def test_kl_equals_a_plain_computation(two, loading):
    records = decode("score", "--prompts", "p.jsonl", *two, "--eos", *JSONL).records
    assert [record["profile"] for record in records] == ["score,model=gpt2", "score,model=llama"] * 5
    assert not any("kl" in token or "possible" in token for first in records[::2] for token in first["tokens"])
    for record in records[1::2]:
        ids = record["prompt_ids"] + record["token_ids"]
        assert recorded_kl(record) == plain_kl(tiny.reference("gpt2"), tiny.reference("llama"), ids, 4)


@pytest.mark.real
def test_kl_of_a_distilled_model():
    flags = "-m", GPT2, "-m", DISTILGPT2, "--device", "cpu", *JSONL
    _, record = decode("score", "The old man", "--text", " kept a zeppelin.", *flags).records
    models = map(AutoModelForCausalLM.from_pretrained, (GPT2, DISTILGPT2))
    assert recorded_kl(record) == plain_kl(*models, record["prompt_ids"] + record["token_ids"], 5)


def test_kl_under_a_stride_uses_each_models_own_windows(two):
    text = " ".join(f"w{4 + number}" for number in range(30))
    flags = "-m", tiny.folder("gpt2-16"), "-m", "gpt2", "-m", tiny.copy_of("gpt2-16", Path()), "--stride", 8
    _, other, copy = decode("score", text, *flags, *JSONL).records
    assert (len(other["tokens"]), other["mean_kl"] > 0.01) == (30, True)
    assert (copy["mean_kl"], copy["same_top_share"]) == (pytest.approx(0, abs=1e-6), 1)


def test_different_vocabularies_get_a_note_and_their_records(two):
    tokenizer = Path("llama/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"w66"', '"other"'))
    result = decode("score", "w4", "--text", "w5", *two, *JSONL)
    assert "llama and gpt2 have different vocabularies" in result.err
    assert [(record["token_ids"], "mean_kl" in record) for record in result.records] == [([5], False)] * 2
    assert decode("score", "w4", "--text", "w5", *two).out.count("entropy ") == 2


@pytest.mark.parametrize("order", [1, -1], ids=["the first adds", "the second adds"])
def test_kl_covers_the_shared_tokens_when_one_model_adds_some(order):
    folders = [larger("llama"), str(tiny.folder("gpt2"))][::order]
    _, record = decode("score", "w4", "--text", "w5 w6 w7", "-m", folders[0], "-m", folders[1], *JSONL).records
    logits = [tiny.plain_forward(AutoModelForCausalLM.from_pretrained(one), [4, 5, 6])[0].double() for one in folders]
    first, other = (rows[:, : ADDED.start].log_softmax(-1) for rows in logits)
    expected = pytest.approx((first.exp() * (first - other)).sum(-1).tolist(), abs=1e-4)
    assert recorded_kl(record) == (expected, (logits[0].argmax(-1) == logits[1].argmax(-1)).tolist())
    assert 0.01 < logits[::order][0].softmax(-1)[:, ADDED].sum(-1).max() < 0.1
    assert record["notes"][-1].endswith(f"3 that {larger('llama')} adds, whose probability was under 10% at every step")


@pytest.mark.parametrize("order", [1, -1], ids=["the first adds", "the second adds"])
@pytest.mark.parametrize("row", [{"reference": "w5 new1 w6"}, {"reference_ids": [5, 68, 6]}], ids=["text", "ids"])
def test_a_text_that_one_model_cannot_spell_has_no_kl(write, order, row):
    first, second = [larger("llama"), larger("gpt2", spare_only=True)][::order]
    write("p.jsonl", json.dumps({"prompt": "w4"} | row) + '\n{"prompt": "w4", "reference": "w5"}\n')
    records = decode("score", "--prompts", "p.jsonl", "-m", first, "-m", second, *JSONL).records
    assert ["mean_kl" in record for record in records] == [False, False, False, True]
    assert f"holds 'new1', which is a token only for {larger('llama')}, so there is no kl" in records[1]["notes"][-1]


def test_the_views_name_each_model(two):
    shown = decode("score", "w4", "--text", "w5 w6", *two).out
    assert all(words in shown for words in ("A: gpt2 · B: llama", "KL", "mean KL", "same top", "score,model=llama"))
    assert decode("compare", "w4", "-p", "greedy", *two).out.count(" · float32") == 2
