"""A checkpoint gives the model that it describes, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from decodecli import DecodeError, Workbench
from tests.support import tiny
from tests.support.adapters import adapted, saved

both_runners = pytest.mark.parametrize("runner", ["auto", "generic"])

LAYER = "model.layers.1."
UP = LAYER + "mlp.up_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def stored(family):
    return {name: tensor.clone() for name, tensor in load_file(tiny.folder(family) / "model.safetensors").items()}


def checkpoint(path, tensors, family="llama", form="file", **config):
    folder = tiny.copy_of(family, path)
    (folder / "model.safetensors").unlink()
    tiny.edit_json(folder / "config.json", **config)
    if form == "pickle":
        torch.save(tensors, folder / "pytorch_model.bin")
    elif form == "file":
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:  # Each weight lies in another shard than its scale.
        shard_of = {name: f"{name.endswith('.weight'):d}.safetensors" for name in tensors}
        for shard in set(shard_of.values()):
            save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder


def logprobs(folder, runner="auto"):
    [output] = Workbench(folder, runner=runner).score({"prompt_ids": [4, 5], "reference_ids": [6, 7, 8]})
    return [token.logprob for token in output.tokens]


def quantised(dtype, scale_name):
    """The tensors of a checkpoint with one quantised matrix, and the same tensors after dequantising."""
    tensors = stored("llama")
    scale = tensors[f"{UP}.weight"].abs().max().reshape(1, 1) / 120
    narrow = (tensors[f"{UP}.weight"] / scale).to(dtype)
    scales = {f"{UP}.{scale_name}": scale} if scale_name else {}
    return tensors | {f"{UP}.weight": narrow} | scales, tensors | {f"{UP}.weight": narrow.float() * scale}


@both_runners
@pytest.mark.parametrize(
    ("dtype", "scale", "config", "form"),
    [
        (torch.float8_e4m3fn, "weight_scale", None, "file"),
        (torch.float8_e4m3fn, "weight_scale", FP8, "file"),
        (torch.float8_e4m3fn, "weight_scale", {"quant_method": "modelopt"}, "shards"),
        (torch.float8_e4m3fn, "weight_scale_inv", None, "shards"),
        (torch.bfloat16, "weight_scale", None, "shards"),
        (torch.int8, "SCB", None, "pickle"),
    ],
)
def test_a_scale_that_would_be_ignored_is_refused(tmp_path, runner, dtype, scale, config, form):
    folder = checkpoint(tmp_path, quantised(dtype, scale)[0], form=form, quantization_config=config)
    with pytest.raises(DecodeError, match=rf"is quantised .*up_proj\.{scale} would be ignored; use an unquantised"):
        tiny.load(folder, runner)


@pytest.mark.parametrize("form", ["file", "shards"])
def test_scales_that_transformers_applies_give_the_right_weights(tmp_path, form):
    tensors, plain = quantised(torch.float8_e4m3fn, "weight_scale_inv")
    folder = checkpoint(tmp_path / "fp8", tensors, form=form, quantization_config=FP8)
    assert logprobs(folder) == pytest.approx(logprobs(checkpoint(tmp_path, plain)), abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "config", "form"),
    [(torch.int8, None, "file"), (torch.uint8, None, "pickle"), (torch.float8_e4m3fn, FP8, "file")],
)
def test_quantised_weights_without_their_scales_are_refused(tmp_path, dtype, config, form):
    tensors = quantised(dtype, None)[0] | {f"{UP}.input_scale": torch.ones(1)}
    with pytest.raises(DecodeError, match=r"up_proj\.weight as \w+, with no scale"):
        tiny.load(checkpoint(tmp_path, tensors, form=form, quantization_config=config))


def test_weights_that_were_only_cast_to_fp8_load_with_a_note(tmp_path, caplog):
    narrow = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in stored("llama").items()}
    expected = logprobs(checkpoint(tmp_path, {name: tensor.float() for name, tensor in narrow.items()}))
    assert logprobs(checkpoint(tmp_path / "fp8", narrow)) == pytest.approx(expected, abs=1e-4)
    assert caplog.text.count("used as they are") == 1


@both_runners
@pytest.mark.parametrize(
    ("family", "name", "words"),
    [
        ("llama", f"{UP}.weight_zero_point", "is quantised"),
        ("llama", f"{UP}.pre_quant_scale", "is quantised"),
        ("llama", "model.embed_tokens.weight_scale", "is quantised"),
        ("gpt2", "h.0.attn.c_attn.scales", "is quantised"),
        ("t5", "decoder.block.0.layer.2.DenseReluDense.wo.weight_scale", "is quantised"),
        ("mamba", "layers.0.mixer.in_proj.weight_scale", "is quantised"),
        ("llama", f"{UP}.bias", "has no place"),
        ("llama", "model.norm.bias", "has no place"),
        ("llama-tied", "lm_head.bias", "has no place"),
        ("llama", f"{LAYER}self_attn.q_norm.weight", "has no place"),
        ("llama", f"{LAYER}self_attn.sinks", "has no place"),
        ("llama", f"{UP}.lora_A.default.weight", "unmerged adapter"),
        ("llama", f"base_model.model.{UP}.lora_B.weight", "unmerged adapter"),
    ],
)
def test_any_unused_tensor_in_a_layer_that_runs_is_refused(tmp_path, runner, family, name, words):
    with pytest.raises(DecodeError, match=words) as caught:
        tiny.load(checkpoint(tmp_path, stored(family) | {name: torch.ones(4)}, family), runner)
    assert (name.removeprefix("model.") in caught.value.cause, caught.value.kind) == (True, "model")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["qweight", "qzeros"], "is quantised"),
        (["weight", "scales", "biases"], "is quantised"),
        (["base_layer.weight", "lora_A.weight"], "unmerged adapter"),
    ],
)
def test_a_packed_or_wrapped_weight_is_not_called_missing(tmp_path, names, words):
    tensors = stored("llama")
    del tensors[f"{UP}.weight"]
    with pytest.raises(DecodeError, match=words):
        tiny.load(checkpoint(tmp_path, tensors | {f"{UP}.{name}": torch.ones(70, 6) for name in names}))


def test_the_scales_of_experts_are_not_lost_when_transformers_stacks_them(tmp_path):
    config = transformers.AutoConfig.for_model("mixtral", **tiny.FAMILIES["llama"][1], vocab_size=67)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    scales = {f"{name}_scale": torch.ones(1) for name in tensors if ".experts." in name}
    save_file(tensors | scales, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(DecodeError, match="is quantised"):
        tiny.load(tmp_path)


LEFTOVERS = {
    "gpt2": ["transformer.h.0.attn.bias", "h.1.attn.masked_bias", "multiple_choice_head.summary.weight"],
    "gpt_neox": [f"gpt_neox.layers.0.attention.{name}" for name in ("bias", "masked_bias", "rotary_emb.inv_freq")],
    "t5": ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    "llama": [
        *(f"{LAYER}self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached")),
        *(f"{LAYER}self_attn.{name}" for name in ("kv_scale", "k_scale", "v_proj.v_scale", "k_proj.output_scale")),
        *("v_head.summary.weight", "score.weight", "model.mm_projector.0.weight", f"{UP}._extra_state"),
        *("model.vision_tower.encoder.layers.0.mlp.fc1.weight", "visual.blocks.0.attn.qkv.weight_scale"),
        *("mtp.layers.0.mlp.up_proj.weight", "model.mtp_layers.0.input_proj.weight"),
        *("model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"),
    ],
}


@both_runners
@pytest.mark.parametrize("family", LEFTOVERS)
def test_harmless_leftovers_change_nothing(tmp_path, caplog, runner, family):
    tensors = stored(family) | {name: torch.ones(4) for name in LEFTOVERS[family]}
    folder = checkpoint(tmp_path, tensors, family)
    assert (logprobs(folder, runner), caplog.text) == (logprobs(tiny.folder(family), runner), "")


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_a_bias_of_zeros_that_the_config_leaves_out_changes_nothing(tmp_path, runner):
    folder = checkpoint(tmp_path, stored("llama") | {f"{UP}.bias": -torch.zeros(70, dtype=torch.bfloat16)})
    assert logprobs(folder, runner) == logprobs(tiny.folder("llama"), runner)


def test_layers_that_the_config_counts_for_multi_token_prediction_get_no_note(tmp_path, caplog):
    model = tiny.load(checkpoint(tmp_path, stored("llama"), num_hidden_layers=1, num_nextn_predict_layers=1))
    assert (model.runner.shape.layers, caplog.text) == (1, "")


@both_runners
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.norm.weight"),
        ("llama-tied", "model.embed_tokens.weight"),
        ("llama-tied", f"{UP}.bias"),
        ("t5", "shared.weight"),
    ],
)
def test_no_missing_tensor_gets_made_up_values(tmp_path, runner, family, name):
    tensors = stored(family)
    del tensors[name]
    with pytest.raises(DecodeError, match="lacks the weights"):
        tiny.load(checkpoint(tmp_path, tensors, family), runner)


@both_runners
def test_a_t5_that_borrows_its_embeddings_for_an_untied_head_gets_a_note(tmp_path, caplog, runner):
    tiny.load(checkpoint(tmp_path, stored("t5-gated"), "t5-gated", tie_word_embeddings=False), runner)
    assert "LM head is not tied, but the weights hold none" in caplog.text


def adapter_with(path, name, tensor):
    file = saved(adapted("llama"), path) / "adapter_model.safetensors"
    save_file(load_file(file) | {name: tensor}, file)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        ("lm_head.modules_to_save.weight", torch.float32, "has no place .*; correct adapter_config.json"),
        (f"{UP}.lora_magnitude_vector", torch.float32, "has no place .*; correct adapter_config.json"),
        (f"{UP}.lora_A.weight_scale", torch.float32, "has no place .*; correct adapter_config.json"),
        (f"{UP}.lora_A.weight", torch.int8, "as int8, with no scale"),
        ("model.layers.5.mlp.up_proj.lora_A.weight", torch.float32, "use the base it was trained on"),
    ],
)
def test_an_adapter_with_a_tensor_that_would_not_take_effect_is_refused(tmp_path, name, dtype, words):
    with pytest.raises(DecodeError, match=words):
        tiny.load(adapter_with(tmp_path, f"base_model.model.{name}", torch.ones(2, 48, dtype=dtype)))


def test_an_adapter_may_hold_a_value_head(tmp_path):
    folder = adapter_with(tmp_path / "with", "v_head.summary.weight", torch.ones(1, 48))
    assert logprobs(folder) == logprobs(saved(adapted("llama"), tmp_path / "without"))
