"""Loading: what is refused, what is inherited, and which runner is chosen."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from decodecli import DecodeError, Workbench
from tests.support import tiny
from tests.support.command import decode, process
from tests.support.tiny import edit_json

both_runners = pytest.mark.parametrize("runner", ["fast", "generic"])


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@both_runners
def test_a_missing_tensor_is_named(tmp_path, runner):
    folder, name = tiny.copy_of("llama", tmp_path), "layers.1.self_attn.k_proj.weight"
    edit_weights(folder, lambda tensors: {key: value for key, value in tensors.items() if name not in key})
    decode("run", "w4", "-m", folder, "--runner", runner).refused(name)


@both_runners
def test_tied_output_weights_need_not_be_saved(runner):
    assert "lm_head.weight" not in load_file(tiny.folder("llama-tied") / "model.safetensors")
    assert next(tiny.tiny_bench("llama-tied", runner).generate("w4")).error is None


@both_runners
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_file_is_reported(tmp_path, runner, name):
    path = tiny.copy_of("gpt2", tmp_path) / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    decode("run", "w4", "-m", path.parent, "--runner", runner).refused("damaged", "again")


def test_an_encoder_is_refused(tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=67)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    decode("run", "w4", "-m", tmp_path).refused("encoder-only", "gpt2")


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "t5"])
def test_a_folder_needs_a_tokenizer(tmp_path, family):
    tiny.reference(family).save_pretrained(tmp_path)
    decode("run", "w4", "-m", tmp_path).refused("has no tokenizer files; save the tokenizer into the same folder")


@both_runners
@pytest.mark.parametrize("key", ["eos_token_id", "bos_token_id"])
@pytest.mark.parametrize("value", ["</s>", [2, "</s>"], 2.5])
def test_a_token_id_that_is_no_number_is_refused(tmp_path, runner, key, value):
    folder = tiny.copy_of("llama", tmp_path)
    edit_json(folder / "generation_config.json", **{key: value})
    decode("run", "w4", "-m", folder, "--runner", runner).refused(key, "should be a token id")


@both_runners
@pytest.mark.parametrize(("family", "key"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_layers_that_the_config_leaves_out_get_a_note(tmp_path, runner, family, key):
    folder = tiny.copy_of(family, tmp_path)
    assert decode("run", "w4", "-m", folder, "--runner", runner, "--max-new-tokens", 1).err == ""
    edit_json(folder / "config.json", **{key: 1})
    result = decode("run", "w4", "-m", folder, "--runner", runner, "--max-new-tokens", 1)
    assert (result.status, "names 1 of the 2 layers" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("runner", "stated", "rope"),
    [
        ("fast", 32, {"rope_type": "linear"}),
        ("generic", 32, {"rope_type": "linear"}),
        ("auto", 32, {"rope_type": "yarn"}),
        ("auto", 32, {"rope_type": "yarn", "original_max_position_embeddings": 32}),
        ("auto", 128, {"rope_type": "yarn", "original_max_position_embeddings": 32}),
    ],
)
def test_scaled_positions_widen_the_window(tmp_path, runner, stated, rope):
    folder = tiny.copy_of("llama", tmp_path)
    rope = rope | {"factor": 4.0, "rope_theta": 10000.0}
    edit_json(folder / "config.json", max_position_embeddings=stated, rope_parameters=rope)
    output, refused = Workbench(folder, runner=runner).generate([list(range(4, 55)), [4] * 129], max_new_tokens=4)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = tiny.teacher_forced(reference, output.prompt_ids, output.token_ids)
    assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)
    assert "window holds 128" in refused.error


def test_a_missing_folder_is_not_taken_for_a_hub_name():
    decode("run", "w4", "-m", "./no/such/folder").refused("neither a model's folder nor a Hub name")


def test_a_model_that_is_not_cached_needs_the_network(tmp_path):
    result = process("run", "Hi", "-m", "some/model", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    result.refused("some/model is not cached", "network")


@pytest.mark.parametrize("device", ["cuda:99", "tpu"])
def test_a_missing_device_is_an_error(model, device):
    decode("run", "w4", "-m", model, "--device", device).refused(device, "choose")


def test_only_token_ids_are_inherited_from_the_generation_config(tmp_path):
    folder = tiny.copy_of("gpt2", tmp_path)
    expected = next(Workbench(folder).generate("w4")).token_ids
    hidden = {"num_beams": 4, "do_sample": True, "min_length": 50, "repetition_penalty": 9.0}
    edit_json(folder / "generation_config.json", eos_token_id=[2, expected[3]], **hidden)
    assert next(Workbench(folder).generate("w4")).token_ids == expected[: expected.index(expected[3]) + 1]


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    template = "{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %} w9"
    tiny.save_tokenizer(folder, adds_bos=True, chat_template=template)
    bench = Workbench(folder)
    assert next(bench.generate("w4", system="w5")).prompt_ids == [tiny.BOS, 5, 4, 9]
    assert next(bench.generate("w4", chat=False)).prompt_ids == [tiny.BOS, 4]
    assert next(bench.generate("<s> w4", chat=False)).prompt_ids == [tiny.BOS, 4]
    assert "chat template" in next(bench.generate("w4")).notes[0]


def test_chat_needs_a_template():
    with pytest.raises(DecodeError, match="no chat template"):
        tiny.tiny_bench("gpt2").generate("w4", system="w5")


def test_a_token_that_the_model_lacks_fails_its_prompt(tmp_path):
    folder = tiny.copy_of("gpt2", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(folder)
    bad, good = Workbench(folder).generate(["extra", "w4"])
    assert ("token id 67 is outside" in bad.error, good.error) == (True, None)


@both_runners
def test_the_window_comes_from_the_config(runner):
    full, refused = tiny.tiny_bench("gpt2-16", runner).generate([[4] * 12, [4] * 17], min_new_tokens=10)
    assert (len(full.tokens), full.finish_reason) == (4, "context")
    assert "17 tokens, but the model's window holds 16" in refused.error


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"hidden_act": "gelu"}, "hidden_act"), ({"is_causal": True}, "unrecognised key is_causal")],
)
def test_an_unrecognised_config_goes_to_the_generic_runner(tmp_path, change, reason):
    folder = tiny.copy_of("llama", tmp_path)
    edit_json(folder / "config.json", **change)
    runtime = next(Workbench(folder).generate("w4", max_new_tokens=1)).runtime
    assert runtime["runner"] == "generic"
    assert reason in runtime["runner_reason"]
    with pytest.raises(DecodeError, match=reason):
        Workbench(folder, runner="fast")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_narrow_weights_get_float32_arithmetic_on_a_cpu(tmp_path, stored):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder("qwen2"), dtype=stored)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    tiny.save_tokenizer(tmp_path)
    [output] = Workbench(tmp_path, device="cpu", runner="fast").generate("w4 w5 w6", max_new_tokens=8)
    widened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = tiny.teacher_forced(widened, output.prompt_ids, output.token_ids)
    assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)
    assert output.runtime["dtype"] == "float32"


def test_remote_code_needs_the_flag(tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    decode("run", "w4", "-m", folder).refused("--trust-remote-code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [
        ("config.json", "rms_norm_eps", "1e-5", "expected float"),
        ("config.json", "tie_word_embeddings", "false", "expected bool"),
        ("config.json", "num_hidden_layers", "2", "expected int"),
        ("config.json", "num_hidden_layers", -1, "names no layers"),
        ("config.json", "rope_parameters", {"rope_type": "linear", "factor": "4"}, "cannot load"),
        ("tokenizer_config.json", "bos_token", {"text": "<s>"}, "tokenizer_config.json"),
        ("tokenizer_config.json", "added_tokens_decoder", ["<s>"], "tokenizer_config.json"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_in_a_whole_sentence(tmp_path, file, key, value, named):
    folder = tiny.copy_of("llama", tmp_path)
    edit_json(folder / file, **{key: value})
    decode("run", "w4", "-m", folder).refused(named)
