"""Recent models as they are published, and the text side of multimodal models: from files, in memory and adapted."""

import copy
import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from decodecli import DecodeError, Workbench
from decodecli.models.checkpoint import Checkpoint
from tests.models.test_every_family import NEW_TOKENS, PROMPTS, assert_matches, plain_search
from tests.models.test_models import edit_weights
from tests.support import published, shrunk, tiny
from tests.support.adapters import adapted, saved
from tests.support.command import decode

STRATEGIES = ("greedy", "beam", "contrastive", "top_k", "top_p", "stratified,special_token=w9")
WRAPPERS = ("gemma4-e2b", "ministral3", "qwen3.5", "qwen3-vl")


@cache
def loaded(name):
    return tiny.load(published.folder(name))


def copy_of(name, path):
    return shutil.copytree(published.folder(name), path / name)


def assert_greedy_matches(bench, model):
    for output, prompt in zip(bench.generate(PROMPTS, max_new_tokens=NEW_TOKENS), PROMPTS, strict=True):
        assert_matches(output, plain_search(model, prompt, 1))


def plain_contrastive_search(model, prompt, candidates=4, alpha=0.6):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        likeliest = tiny.plain_forward(model, tokens)[0][-1].softmax(-1).topk(candidates)
        scores = {}
        for probability, token in zip(likeliest.values.tolist(), likeliest.indices.tolist(), strict=True):
            states = tiny.plain_forward(model, [*tokens, token])[1][-1]
            scores[token] = (1 - alpha) * probability - alpha * torch.cosine_similarity(states[:-1], states[-1:]).max()
        tokens.append(max(scores, key=scores.get))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", published.CONFIGS)
def test_six_strategies_in_one_batch_match_transformers(name):
    model = published.reference(name)
    outputs = list(Workbench(loaded(name)).generate(PROMPTS[1::2], STRATEGIES, max_new_tokens=NEW_TOKENS, seed=0))
    assert sorted(output.profile for output in outputs) == sorted(STRATEGIES * 2)
    for output in outputs:
        prompt, tokens = output.prompt_ids, output.token_ids
        assert len(tokens) == NEW_TOKENS
        if output.profile == "contrastive":
            tokens = plain_contrastive_search(model, prompt)
        elif output.profile in ("greedy", "beam"):
            tokens, _ = plain_search(model, prompt, 4 if output.profile == "beam" else 1)
        assert_matches(output, (tokens, tiny.teacher_forced(model, prompt, tokens)))


@pytest.mark.parametrize(("name", "floats"), [("gemma4-e2b", 2 * 32 + 64), ("gemma4-26b", 4 * 32 + 2 * 32)])
def test_the_size_of_the_kv_cache_counts_each_layer_as_it_is(name, floats):
    assert loaded(name).runner.shape.token_bytes == 2 * 4 * floats


def tower_tensors(module):
    return [name for name in module.state_dict() if {"visual", "vision_tower", "audio_tower"} & set(name.split("."))]


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_towers_are_not_kept(name):
    assert tower_tensors(published.reference(name))
    assert not tower_tensors(loaded(name).runner.model.module)


def test_a_checkpoint_needs_the_weights_of_its_text_side_only(tmp_path):
    folder = copy_of("qwen3-vl", tmp_path)
    edit_weights(folder, lambda tensors: {key: value for key, value in tensors.items() if "visual" not in key})
    assert_greedy_matches(Workbench(folder), published.reference("qwen3-vl"))
    edit_weights(folder, lambda tensors: {key: value for key, value in tensors.items() if "1.mlp.up" not in key})
    decode("run", "w4", "-m", folder).refused("lacks the weights", "layers.1.mlp.up_proj")


def in_memory(model):
    return tiny.load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny.folder("llama")))


def without_eos(model):
    model.generation_config.eos_token_id = 10**6
    return model


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_in_memory_runs_and_keeps_its_towers(name):
    model = without_eos(copy.deepcopy(published.reference(name)))
    running = in_memory(model)
    assert_greedy_matches(Workbench(running), model)
    assert (bool(tower_tensors(model)), tower_tensors(running.runner.model.module)) == (True, [])


def test_the_positions_of_an_earlier_image_do_not_reach_a_prompt():
    model = without_eos(copy.deepcopy(published.reference("qwen3-vl")))
    model.model.rope_deltas = torch.tensor([[-7]])  # `generate` leaves this offset for M-RoPE behind.
    assert_greedy_matches(Workbench(in_memory(model)), published.reference("qwen3-vl"))


@pytest.mark.parametrize("family", ["blip-2", "qwen2_5_omni"])
def test_a_wrapper_in_memory_that_cannot_take_text_alone_lends_its_language_model(family):
    model = shrunk.build(shrunk.tiny_config(family))
    inner = model.thinker if family == "qwen2_5_omni" else model.language_model
    assert_greedy_matches(Workbench(in_memory(without_eos(model))), inner)


def lora(model, targets):
    return adapted(None, peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM"), base=model)


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_adapter_for_a_whole_wrapper_applies_to_its_text_side(tmp_path, name):
    model = lora(without_eos(copy.deepcopy(published.reference(name))), "all-linear")
    assert any("lora" in tensor for tensor in tower_tensors(model))
    assert plain_search(model, PROMPTS[0], 1) != plain_search(published.reference(name), PROMPTS[0], 1)
    assert_greedy_matches(Workbench(published.folder(name), adapter=saved(model, tmp_path)), model)
    assert_greedy_matches(Workbench(in_memory(model)), model)


def test_an_adapter_for_a_wrappers_text_class_applies_too(tmp_path):
    folder = published.folder("qwen3.5")
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), "all-linear")
    assert_greedy_matches(Workbench(folder, adapter=saved(model, tmp_path)), model)


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5"])
def test_an_adapter_for_the_tower_alone_is_refused(tmp_path, name):
    model = lora(copy.deepcopy(published.reference(name)), ["qkv"])
    with pytest.raises(DecodeError, match="changes only how the model reads images or sound"):
        Workbench(published.folder(name), adapter=saved(model, tmp_path))


@pytest.mark.parametrize("name", ["gpt-oss", "ministral3", "qwen3-vl"])
def test_transformers_is_asked_for_nothing_that_needs_a_kernel_from_the_hub(monkeypatch, tmp_path, name):
    """On a CPU transformers fetches no kernel anyway, so this looks at what it is asked for."""
    folder = copy_of(name, tmp_path)
    tiny.edit_json(folder / "config.json", attn_implementation="kernels-community/flash-attn2")
    load = transformers.PreTrainedModel.from_pretrained.__func__
    asked = []

    def spy(cls, *args, config, **options):
        quantisation = getattr(config, "quantization_config", {"dequantize": True})
        asked.append((options["use_kernels"], quantisation.get("dequantize")))
        with pytest.raises(OSError, match="kernels are not downloaded"):
            transformers.integrations.hub_kernels.get_kernel("no/such-kernel")
        return load(cls, *args, config=config, **options)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(spy))
    assert tiny.load(folder).runner.model.config._attn_implementation in ("sdpa", "eager")
    assert asked == [(False, True)]


@pytest.mark.parametrize("name", ["gemma4-e2b", "qwen3-vl", "gpt-oss"])
def test_the_dtype_may_be_in_the_config_in_the_text_config_or_only_in_the_weights(name):
    assert Checkpoint.find(str(published.folder(name))).dtype == "bfloat16"


def test_a_stated_dtype_comes_before_that_of_the_weights(tmp_path):
    folder = copy_of("qwen3-vl", tmp_path)
    text_config = published.CONFIGS["qwen3-vl"]["text_config"]
    tiny.edit_json(folder / "config.json", text_config=text_config | {"dtype": None, "torch_dtype": "float16"})
    assert Checkpoint.find(str(folder)).dtype == "float16"


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_unstated_dtype_is_that_of_most_of_the_weights(tmp_path, file, dtype):
    (tmp_path / "config.json").write_text("{}")
    tensors = {"a": torch.ones(4), "b": torch.ones(4), "c": torch.ones(3, 3, dtype=getattr(torch, dtype))}
    tensors["packed"] = torch.ones(99, dtype=torch.uint8)
    (save_file if file.endswith("safetensors") else torch.save)(tensors, tmp_path / file)
    assert Checkpoint.find(str(tmp_path)).dtype == dtype


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_a_checkpoint_that_is_quantised_for_mlx_is_named(tmp_path, runner):
    folder = tiny.copy_of("llama", tmp_path)
    quantisation = {"group_size": 64, "bits": 4}
    tiny.edit_json(folder / "config.json", quantization=quantisation, quantization_config=quantisation)
    decode("run", "w4", "-m", folder, "--runner", runner).refused("quantised for Apple's MLX", "converted from")


def save_as_mlx(folder, change):
    tensors = {key: change(key, value) for key, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})


def test_an_unquantised_mlx_checkpoint_runs_unless_its_layout_differs(tmp_path):
    folder = copy_of("lfm2", tmp_path)
    save_as_mlx(folder, lambda key, value: value)
    assert_greedy_matches(Workbench(folder), published.reference("lfm2"))
    save_as_mlx(folder, lambda key, value: value.mT.contiguous() if "conv.conv" in key else value)
    decode("run", "w4", "-m", folder).refused("converted for Apple's MLX", "conv.weight", "converted from")


def test_an_mlx_adapter_is_named(tmp_path, model):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 8}, "num_layers": 2}))
    save_file({"lora_a": torch.ones(1)}, tmp_path / "adapters.safetensors")
    decode("run", "w4", "-m", model, "--adapter", tmp_path).refused("an adapter for Apple's MLX", "mlx_lm.fuse")


def test_a_decoder_whose_config_makes_it_bidirectional_is_refused(tmp_path):
    folder = tiny.copy_of("gemma3", tmp_path)
    tiny.edit_json(folder / "config.json", use_bidirectional_attention=True)
    decode("run", "w4", "-m", folder).refused("its attention is bidirectional")
