"""Adapters give peft's own tokens, or are refused."""

import shutil
import sys

import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file

from decodecli import DecodeError, Workbench
from tests.support import tiny
from tests.support.adapters import adapted, assert_same_tokens, fresh, saved
from tests.support.command import decode
from tests.support.hub import COMMIT, hub_in_this_process

both_runners = pytest.mark.parametrize("runner", ["fast", "generic"])

VARIANTS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "t5": ("t5", {}),
    "dora": ("qwen3", {"use_dora": True}),
    "patterns": ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"up_proj": 3}}),
    "biases": ("llama-tied", {"bias": "all", "lora_bias": True}),
    "tied embedding": ("llama-tied", {"target_modules": ["embed_tokens", "v_proj"]}),
    "tied head": ("gpt2", {"target_modules": ["lm_head"]}),
    "saved modules": ("llama-tied", {"modules_to_save": ["lm_head", "norm"]}),
    "trained tokens": ("llama-tied", {"trainable_token_indices": [4, 9]}),
}


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tiny.folder("llama"))


@both_runners
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_an_adapter_gives_pefts_tokens_as_a_folder_and_in_memory(tmp_path, runner, variant):
    family, keys = VARIANTS[variant]
    model = adapted(family, **keys)
    runtime = assert_same_tokens(Workbench(saved(model, tmp_path), runner=runner), model)
    assert (runtime["model"], runtime["adapter"]) == (str(tiny.folder(family)), str(tmp_path))
    assert_same_tokens(Workbench(model, runner=runner, tokenizer=tokenizer()), model)


@pytest.mark.parametrize("family", ["bart", "bloom"])
def test_other_families_take_adapters_on_the_generic_runner(tmp_path, family):
    model = adapted(family)
    assert assert_same_tokens(Workbench(saved(model, tmp_path)), model)["runner"] == "generic"


def test_other_kinds_that_change_weights_are_merged(tmp_path):
    model = adapted("llama", peft.IA3Config(task_type="CAUSAL_LM"))
    assert assert_same_tokens(Workbench(saved(model, tmp_path)), model)["runner"] == "fast"


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_cannot_be_merged_goes_to_the_generic_runner(tmp_path):
    model = adapted("llama", lora_bias=True)  # The base has no biases to merge into.
    runtime = assert_same_tokens(Workbench(saved(model, tmp_path)), model)
    assert (runtime["runner"], "cannot be merged" in runtime["runner_reason"]) == ("generic", True)


def test_an_adapter_that_is_switched_off_stays_off():
    model = adapted("llama")
    with model.disable_adapter():
        bench = Workbench(model, tokenizer=tokenizer())
    assert "adapter" not in assert_same_tokens(bench, fresh("llama"))


def test_an_adapter_that_transformers_loaded_is_merged(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(adapted("llama"), tmp_path))
    assert_same_tokens(Workbench(model, runner="fast", tokenizer=tokenizer()), model)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
        ("llama-tied", {"trainable_token_indices": [70]}),
    ],
)
def test_an_adapter_brings_its_new_tokens(tmp_path, family, keys):
    base = fresh(family)
    base.resize_token_embeddings(72, mean_resizing=False)
    model = adapted(family, base=base, **keys)
    own = tokenizer()
    own.add_tokens([f"new{number}" for number in range(5)])
    own.save_pretrained(saved(model, tmp_path))
    bench = Workbench(tmp_path, runner="fast")
    assert_same_tokens(bench, model)
    assert next(bench.generate("new4", max_new_tokens=1)).prompt_ids == [71]


def test_an_adapter_may_be_put_on_another_base(tmp_path, caplog):
    model = adapted("llama")
    adapter = saved(model, tmp_path / "adapter")
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/base")
    decode("run", "w4", "-m", adapter).refused("cannot find the base", f"add --adapter {adapter}")
    assert_same_tokens(Workbench(tiny.folder("llama"), adapter=adapter), model)
    assert "was trained on /gone/base" in caplog.text


@both_runners
def test_an_adapter_beside_full_weights_is_used_only_when_asked_for(tmp_path, runner, caplog):
    model = adapted("llama")
    folder = saved(model, tiny.copy_of("llama", tmp_path))
    assert_same_tokens(Workbench(folder, runner=runner), fresh("llama"))
    assert f"add --adapter {folder}" in caplog.text
    assert_same_tokens(Workbench(folder, runner=runner, adapter=folder), model)


def test_an_adapter_on_the_hub(tmp_path):
    model = adapted("llama")
    with hub_in_this_process(saved(model, tmp_path / "adapter"), tmp_path) as hub:
        runtime = assert_same_tokens(Workbench("own/tiny"), model)
        assert (runtime["adapter"], runtime["adapter_revision"], runtime["runner"]) == ("own/tiny", COMMIT, "fast")
        hub.requests.clear()
        assert_same_tokens(Workbench(tiny.folder("llama"), adapter=f"own/tiny@{COMMIT}"), model)
        assert hub.requests == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "acts on the prompt"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7]), "acts on the prompt"),
        (peft.LoraConfig(task_type="FEATURE_EXTRACTION"), "not for writing text"),
    ],
)
def test_kinds_that_cannot_be_run_right_are_refused(tmp_path, config, cause):
    model = adapted("llama", config)
    decode("run", "w4", "-m", saved(model, tmp_path)).refused(cause)
    with pytest.raises(DecodeError, match=cause):
        tiny.load(model, tokenizer=tokenizer())


def test_an_adapter_that_is_not_whole_or_does_not_fit_is_refused(tmp_path):
    weights = saved(adapted("llama"), tmp_path) / "adapter_model.safetensors"
    for family in ("gpt2", "qwen3"):
        with pytest.raises(DecodeError, match="does not fit this model"):
            tiny.load(tiny.folder(family), adapter=str(tmp_path))
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    decode("run", "w4", "-m", tmp_path).refused("it lacks", "lora_A")
    weights.write_bytes(b"torn")
    decode("run", "w4", "-m", tmp_path).refused("damaged")
    weights.unlink()
    decode("run", "w4", "-m", tmp_path).refused("adapter_model.safetensors")


def test_two_adapters_are_refused(tmp_path):
    first = saved(adapted("llama"), tmp_path / "first")
    with pytest.raises(DecodeError, match="is an adapter itself"):
        tiny.load(first, adapter=str(shutil.copytree(first, tmp_path / "second")))


def test_an_adapter_needs_the_extra(tmp_path, monkeypatch):
    saved(adapted("llama"), tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    decode("run", "w4", "-m", tmp_path).refused("decodecli[peft]")
