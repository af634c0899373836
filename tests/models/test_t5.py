"""T5 on the fast runner, in the forms in which it is published."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.t5.modeling_t5 import T5Attention

from decodecli.models import kernel
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.fast.t5 import relative_buckets
from tests.support import tiny

TOKENS = (0, 9, 30, 7)


def assert_as_in_transformers(folder, runner, source=(5, 6, 7), tokens=TOKENS):
    loaded = tiny.load(folder).runner
    assert loaded.name == runner
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    outputs = loaded.forward([ForwardInput(tokens, source=source), ForwardInput(tokens, source=source[:2])])
    for output, own in zip(outputs, (source, source[:2]), strict=True):
        np.testing.assert_allclose(output.logits[0].values, tiny.plain_forward(theirs, tokens, own)[0][-1], atol=5e-4)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_buckets(bidirectional):
    expected = T5Attention._relative_position_bucket(torch.arange(-300, 301), bidirectional=bidirectional)
    buckets = relative_buckets(bidirectional=bidirectional)
    assert buckets[np.arange(-300, 301).clip(-128, 128) + 128].tolist() == expected.tolist()


@pytest.mark.parametrize("native", [kernel.native, None], ids=["kernel", "torch"])
def test_a_source_and_an_output_longer_than_a_prefill_chunk(monkeypatch, native):
    monkeypatch.setattr(kernel, "native", native)
    source, tokens = (tuple(row) for row in np.random.default_rng(0).integers(4, 67, (2, 400)).tolist())
    assert_as_in_transformers(tiny.folder("t5"), "fast", source, tokens)


@pytest.mark.parametrize(
    ("extra", "runner"),
    [
        ("lm_head.weight", "fast"),
        ("encoder.embed_tokens.weight", "generic"),
        ("decoder.embed_tokens.weight", "generic"),
    ],
)
def test_an_older_checkpoint_with_an_untied_table(tmp_path, extra, runner):
    folder = tiny.copy_of("t5-gated", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    newer = {"scale_decoder_outputs", "dense_act_fn", "is_gated_act"}
    older = {key: config[key] for key in config.keys() - newer} | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(older))
    tensors = load_file(folder / "model.safetensors")
    tables = ("lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    tensors |= {name: tensors["shared.weight"].clone() for name in tables}
    tensors[extra] = tensors[extra].flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_as_in_transformers(folder, runner)


@pytest.mark.parametrize("change", [{"dense_act_fn": "gelu"}, {"relative_attention_max_distance": 64}])
def test_any_other_form_goes_to_the_generic_runner(tmp_path, change):
    folder = tiny.copy_of("t5", tmp_path)
    tiny.edit_json(folder / "config.json", **change)
    assert_as_in_transformers(folder, "generic")


def test_an_untied_config_with_no_head_of_its_own(tmp_path):
    folder = tiny.copy_of("t5-gated", tmp_path)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=False)
    assert_as_in_transformers(folder, "fast")


def test_float16_is_left_to_transformers():
    assert "overflows in float16" in tiny.load(tiny.folder("t5"), dtype="float16").runtime["runner_reason"]
