"""A local model is known by its files, and a record finds its model and adapter again from anywhere."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from decodecli import Workbench
from tests.support import tiny
from tests.support.adapters import adapted, fresh, saved
from tests.support.command import decode

JOB = "run", "--prompts", "p.jsonl", "--max-new-tokens", 4, "-o", "r.jsonl", "--resume"
NEW_SINCE_THE_FIRST_RELEASE = {
    "runtime": ("path", "fingerprint"),
    "settings": ("tools", "chat_template_kwargs", "src_lang", "tgt_lang", "skip_special_tokens"),
}


@pytest.fixture(autouse=True)
def folders(tmp_path, write):
    """The model m, the adapter a that names it, and two prompts, in the current folder."""
    shutil.copytree(tiny.folder("llama"), "m")
    tiny.save_tokenizer("m", chat_template="{{ tools | length if tools }} {{ messages[0].content }} {{ word }}")
    saved(adapted("llama"), "a")
    tiny.edit_json(Path("a/adapter_config.json"), base_model_name_or_path="m")
    write_prompts()
    (tmp_path / "elsewhere").mkdir()


def write_prompts(**first):
    Path("p.jsonl").write_text(json.dumps(first or {"prompt": "w4"}) + '\n{"prompt": "w5"}\n')


def records():
    return [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]


def interrupted(*flags, released=False):
    """Leave only the job's first record, and return the tokens of the whole job."""
    decode(*JOB, *flags)
    whole = records()
    first = records()[0]
    for field, keys in NEW_SINCE_THE_FIRST_RELEASE.items() if released else ():
        first[field] = {key: value for key, value in first[field].items() if key not in keys}
    Path("r.jsonl").write_text(json.dumps(first) + "\n")
    return [record["token_ids"] for record in whole]


def finished(*flags):
    decode(*JOB, *flags)
    return [record["token_ids"] for record in records()]


def retrain(path):
    """Change a single weight."""
    tensors = load_file(path)
    next(iter(tensors.values())).view(-1)[-1] += 1
    save_file(tensors, path, {"format": "pt"})


def explain(path="r.jsonl", *flags):
    return decode("explain", path, "--step", 2, "--format", "json", *flags)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("typed", ["m/", "./m", "elsewhere/../m", "{}/m"])
def test_a_job_resumes_however_the_path_is_typed(tmp_path, typed, released):
    whole = interrupted("-m", "m", released=released)
    assert finished("-m", typed.format(tmp_path)) == whole
    report = json.loads(decode("report", "r.jsonl", "--format", "json").out)
    assert [(row["name"], row["outputs"]) for row in report["profiles"]] == [("greedy", 2)]


def test_a_job_resumes_with_a_copy_that_holds_other_files_too():
    whole = interrupted("-m", "m")
    Path(shutil.move("m", "moved"), "trainer_state.json").write_text("{}")
    assert finished("-m", "moved") == whole


@pytest.mark.parametrize(
    "change",
    [
        lambda: retrain("m/model.safetensors"),
        lambda: retrain("a/adapter_model.safetensors"),
        lambda: tiny.edit_json(Path("m/config.json"), rms_norm_eps=0.1),
        lambda: tiny.edit_json(Path("a/adapter_config.json"), lora_alpha=1),
        lambda: Path("m/chat_template.jinja").write_text("w9"),
    ],
)
def test_a_job_does_not_resume_once_its_model_has_changed(change):
    interrupted("-m", "a")
    change()
    decode(*JOB, "-m", "a").refused("cannot resume", "have changed")
    assert len(records()) == 1


def test_a_released_job_is_held_to_the_weights_that_it_resumed_with():
    interrupted("-m", "m", released=True)
    finished("-m", "m")
    retrain("m/model.safetensors")
    decode(*JOB, "-m", "m").refused("have changed")


@pytest.mark.parametrize("flags", [["-m", "./a"], ["--adapter", "a"], ["-m", "m", "--adapter", "a/"]])
def test_an_adapter_is_the_same_however_it_is_given(flags):
    whole = interrupted("-m", "a")
    decode(*JOB, "-m", "m").refused("the adapter was a, and is now none")
    assert finished(*flags) == whole


@pytest.mark.parametrize("own", [{"tools": [{"name": "b"}]}, {"chat_template_kwargs": {"word": "w7"}}, {}])
def test_a_job_does_not_resume_once_a_prompts_own_keys_differ(own):
    before = {"tools": [{"name": "a"}], "chat_template_kwargs": {"word": "w6"}}
    write_prompts(prompt="w4", **before)
    whole = interrupted("-m", "m")
    write_prompts(prompt="w4", **(before | own if own else {}))
    decode(*JOB, "-m", "m").refused(*own, "of prompt 1 differ")
    write_prompts(prompt="w4", **before)
    assert finished("-m", "m") == whole


def test_a_job_that_continues_a_message_resumes():
    write_prompts(messages=[{"role": "user", "content": "w4"}, {"role": "assistant", "content": "w6"}])
    whole = interrupted("-m", "m")
    assert (finished("-m", "m"), whole[0][0]) == (whole, 6)


@pytest.mark.parametrize("flags", [["-m", "m"], ["-m", "a"], ["-m", "m", "--adapter", "a", "--runner", "generic"]])
def test_explain_and_a_branch_find_the_model_from_another_folder(monkeypatch, flags):
    [tokens, _] = interrupted(*flags)
    [record] = records()
    shutil.copytree(tiny.folder("gpt2"), "elsewhere/m")  # This is another model with the same name.
    monkeypatch.chdir("elsewhere")
    found = json.loads(explain("../r.jsonl").out)
    assert (found["reproduced"], found["differences"]) == (True, [])
    same = record["tokens"][1]["label"]
    [fork] = decode("run", "--from", "../r.jsonl", "--step", 2, "--force", same, "--format", "jsonl").records
    assert fork["token_ids"] == tokens


def test_a_folder_that_is_gone_is_not_taken_for_a_hub_name():
    interrupted("-m", "m")
    shutil.move("m", "moved")
    explain().refused("which is gone", "--model")
    assert json.loads(explain("r.jsonl", "-m", "moved").out)["differences"] == []


def test_a_replay_says_that_the_weights_have_changed():
    interrupted("-m", "a")
    saved(adapted("llama", seed=1), "a")
    assert "the weights or settings of the adapter a have changed" in explain().err


def test_a_record_of_a_model_in_memory_says_so():
    def save(model):
        bench = Workbench(model, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny.folder("llama")))
        Path("r.jsonl").write_text(json.dumps(next(bench.generate("w4", max_new_tokens=3)).to_dict()))

    save(fresh("llama"))
    result = explain()
    assert (json.loads(result.out)["reproduced"], "was in memory" in result.err) == (True, True)
    save(adapted("llama"))
    explain().refused("was in memory", "--model")
    assert json.loads(explain("r.jsonl", "-m", "a").out)["reproduced"]
