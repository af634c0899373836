"""A file under float arithmetic. llama.cpp is the reference for what its weights and metadata mean."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from decodecli import DecodeError
from decodecli.models.gguf.config import FAMILIES
from decodecli.models.runners.contract import ForwardInput
from tests.support.gguf_files import HEAD_WIDTH, load, tiny_file, write

TOKENS = tuple(range(20, 200, 5))


def logits(model):
    [output] = model.runner.forward([ForwardInput(TOKENS, logits_at=tuple(range(-len(TOKENS), 0)))])
    return np.stack([row.values for row in output.logits])


def assert_matches_llama_cpp(path, runners=("fast", "generic"), tolerance=0.01):
    expected = logits(load(path, "llama.cpp"))
    for runner in runners:
        model = load(path, runner)
        assert model.runtime["runner"] == runner
        assert np.abs(logits(model) - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_family_gives_llama_cpps_logits(architecture, caplog):
    assert_matches_llama_cpp(tiny_file(architecture))
    assert caplog.text == ""


@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 0.01), ("BF16", 0.03), ("Q8_0", 0.05), ("Q4_0", 0.05)])
def test_each_type_of_weights(kind, tolerance):
    assert_matches_llama_cpp(tiny_file("llama", kind), tolerance=tolerance)
    runtime = load(tiny_file("llama", kind), "fast").runtime
    assert (runtime["quantization"], runtime["dtype"]) == (kind, "float32")


def test_llama_3s_rope_scaling(tmp_path):
    wavelengths = 2 * np.pi * 500 ** (np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    kept = np.clip((64 / wavelengths - 1) / 3, 0, 1)
    divisors = (1 / ((1 - kept) / 8 + kept)).astype(np.float32)
    assert_matches_llama_cpp(write(tmp_path / "a.gguf", tensors={"rope_freqs.weight": divisors}))
    with pytest.raises(DecodeError, match="scaled in an unrecognised way"):
        load(write(tmp_path / "b.gguf", tensors={"rope_freqs.weight": divisors[::-1].copy()}), "generic")


def test_yarn_needs_the_generic_runner(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 32}
    path = write(tmp_path / "a.gguf", "qwen3", keys={f"qwen3.rope.scaling.{key}": one for key, one in scaling.items()})
    assert_matches_llama_cpp(path, ["generic"])
    with pytest.raises(DecodeError, match=r"yarn.*runner='generic'"):
        load(path, "fast")


def test_longrope_keeps_its_factors_as_libllamas_cache_grows(tmp_path):
    factors = {f"rope_factors_{one}.weight": np.arange(1, 5, dtype=np.float32) for one in ("long", "short")}
    keys = {"context_length": 8192, "rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.2}
    path = write(tmp_path / "a.gguf", "phi3", keys={f"phi3.{key}": one for key, one in keys.items()}, tensors=factors)
    assert_matches_llama_cpp(path, ["generic"])
    assert load(path).runner.context.cells > 4096


@pytest.mark.parametrize("architecture", ["lfm2", "mamba"])
def test_transformers_loads_the_other_families(architecture):
    assert_matches_llama_cpp(tiny_file(architecture), ["generic"])


def test_a_tensor_or_key_that_would_be_ignored_is_named(tmp_path, caplog):
    path = write(tmp_path / "a.gguf", tensors={"blk.0.attn_sinks.weight": np.ones(4, np.float32)})
    for runner in ("fast", "generic"):
        with pytest.raises(DecodeError, match=r"unrecognised tensors blk.0.attn_sinks.weight"):
            load(path, runner)
    load(write(tmp_path / "b.gguf", keys={"llama.attention.scale": 0.1}), "fast")
    assert "sets attention.scale, which only llama.cpp applies" in caplog.text


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_the_memory_is_checked_first(runner, monkeypatch):
    path = tiny_file("llama", "Q4_0")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * path.stat().st_size))
    with pytest.raises(DecodeError, match=r"once it is dequantised.*runner='llama.cpp'") as caught:
        load(path, runner)
    assert caught.value.kind == "memory"


def test_without_libllama_auto_dequantizes_with_a_note():
    program = """
import sys
sys.modules["llama_cpp"] = None
from decodecli import DecodeError, Workbench
print(next(Workbench(sys.argv[1]).generate("the", max_new_tokens=2)).runtime["runner"])
try:
    Workbench(sys.argv[1], runner="llama.cpp")
except DecodeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program, tiny_file()], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["fast", "this needs llama_cpp; run pip install 'decodecli[llama]'"]
    assert "libllama is not installed" in done.stderr
