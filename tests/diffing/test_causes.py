"""Each planted fault is named, and is named alone."""

import json

import numpy as np
import pytest

from decodecli import diff
from tests.support import exports
from tests.support.exports import TEMPLATE, export, original
from tests.support.gguf_files import BYTE_LEVEL, INNER, MERGES, WIDTH


def compare(candidate, **options):
    [found] = diff(original(), candidate, **{"tokens": 64} | options)
    return found


def template(old, new):
    assert old in TEMPLATE
    return {"keys": {"tokenizer.chat_template": TEMPLATE.replace(old, new)}}


NOISE = np.random.default_rng(1).normal(0, 0.1, (WIDTH, INNER)).astype(np.float32)
IN_A_FILE = {
    "changed template": (template("assistant:", "assistant: "), "template", "adds ' ', and every chat differs"),
    "lost system message": (template("in messages", "in messages if m.role != 'system'"), "template", "lacks 'system"),
    "lost tools": (template("if tools", "if false"), "template", "for tools"),
    "doubled BOS": (template("{{ bos_token }}", "{{ bos_token * 2 }}"), "tokenizer", "doubles the BOS"),
    "lost BOS": ({"keys": {"tokenizer.ggml.add_bos_token": False}}, "tokenizer", "lacks the BOS"),
    "lost merge": ({"keys": {"tokenizer.ggml.merges": MERGES[:-1]}}, "tokenizer", "'er' is split with ['e', 'r']"),
    "missing stop": ({"keys": {"tokenizer.ggml.eot_token_id": None}}, "stop_tokens", "does not stop at <turn>"),
    "added stop": (
        {"keys": {"tokenizer.ggml.eom_token_id": BYTE_LEVEL.index("e")}},
        "stop_tokens",
        "also stops at 'e'",
    ),
    "damaged layer": ({"tensors": {"blk.1.ffn_down.weight": NOISE}}, "weights", "only layer 1 changed"),
    "wrong rope base": ({"keys": {"llama.rope.freq_base": 1e4}}, "weights", "rope_theta is 10000 in place of 500"),
}


@pytest.mark.parametrize("fault", IN_A_FILE)
def test_a_fault_in_a_gguf_file_is_named_alone(fault, tmp_path):
    changes, cause, words = IN_A_FILE[fault]
    found = compare(export(tmp_path / "a.gguf", **changes))
    check = found.checks[cause]
    assert found.causes == [cause]
    assert words in check.detail and words in found.verdict
    assert check.example and check.fix
    assert bool(found.failures()) == (cause != "weights")
    assert found.checks["arithmetic"].status == "same"


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


IN_A_FOLDER = {
    "template": lambda folder: (folder / "chat_template.jinja").write_text(TEMPLATE.replace(": ", ":\u00a0")),
    "tokenizer": lambda folder: exports.save_tokenizer(folder, "<s> <s>"),
    "stop_tokens": lambda folder: with_config(folder, eos_token_id=1),
    "weights": lambda folder: exports.scale_tensors(folder, "layers.0.mlp.up_proj", 2),
}


@pytest.mark.parametrize("cause", IN_A_FOLDER)
def test_a_fault_in_a_folder_is_named_alone(cause, tmp_path):
    IN_A_FOLDER[cause](exports.copy(tmp_path / "copy"))
    found = compare(tmp_path / "copy")
    assert found.causes == [cause]
    assert (found.kl == 0) == (cause != "weights")


def test_a_copy_has_no_finding_and_a_kl_of_exactly_0(tmp_path):
    for found in diff(
        original(), exports.copy(tmp_path / "copy"), export(tmp_path / "a.gguf"), runner="fast", tokens=64
    ):
        assert (found.causes, found.kl, found.kl_low, found.kl_high, found.same_top) == ([], 0, 0, 0, 1)
        assert found.verdict == "No difference was found (KL 0)."


def test_quantised_weights_are_told_from_the_arithmetic(tmp_path):
    found = compare(export(tmp_path / "a.gguf", kind="Q4_0"))
    weights, arithmetic = (found.checks[name].figures for name in ("weights", "arithmetic"))
    assert (found.causes[0], weights["cause"], found.failures()) == ("weights", "quantization", [])
    assert weights["kl"] == compare(tmp_path / "a.gguf", runner="fast").kl
    assert 0 < arithmetic["kl"] < weights["kl"] / 10


def test_a_damaged_layer_shows_through_quantisation(tmp_path):
    found = compare(export(tmp_path / "a.gguf", kind="Q4_0", tensors={"blk.1.ffn_down.weight": NOISE}))
    assert found.checks["weights"].example["changed"] == ["blk.1.ffn_down.weight"]


def test_weights_that_give_nan_are_a_finding(tmp_path):
    found = compare(export(tmp_path / "a.gguf", tensors={"blk.1.ffn_down.weight": NOISE * np.nan}), runner="fast")
    assert (found.causes, found.kl, found.failures(1)) == (["weights"], None, ["its KL could not be measured"])


def test_the_verdict_leads_with_the_largest_cause(tmp_path):
    keys = {"tokenizer.ggml.merges": MERGES[:-1], "tokenizer.ggml.eot_token_id": None}
    found = compare(export(tmp_path / "a.gguf", keys, kind="Q4_0"))
    assert found.causes[0] == "stop_tokens" and {"tokenizer", "weights"} < set(found.causes)
    assert found.verdict.startswith("The stop tokens differ")


def test_another_vocabulary_has_no_kl_and_says_why(model):
    found = compare(model)
    assert (found.kl, found.checks["tokenizer"].status) == (None, "differs")
    assert "vocabularies differ" in found.checks["arithmetic"].detail


def test_a_narrower_type_is_arithmetic_and_not_weights():
    found = compare(original(), dtype="bfloat16")
    assert found.checks["weights"].figures["kl"] == 0 < found.checks["arithmetic"].figures["kl"] == found.kl


def test_an_adapter_differs_in_its_weights_alone(tmp_path):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(original())
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "lora")
    found = compare(tmp_path / "lora")
    assert (found.causes, found.checks["weights"].figures["cause"]) == (["weights"], "training")


def test_a_gguf_file_may_be_the_reference(tmp_path):
    damaged = export(tmp_path / "b.gguf", tensors={"blk.1.ffn_down.weight": NOISE})
    folder, file = diff(export(tmp_path / "a.gguf"), original(), damaged, tokens=32)
    assert (folder.causes, file.causes, file.checks["weights"].figures["cause"]) == ([], ["weights"], "tensor")
