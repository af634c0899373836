"""Finding a GGUF file, identifying it, and refusing one that cannot run."""

import hashlib
import json
import random
import shutil

import pytest
from huggingface_hub import constants

from decodecli import DecodeError
from decodecli.models import fingerprint
from decodecli.models.gguf.file import GgufFile
from decodecli.models.load_size import bytes_to_load
from decodecli.models.runners.libllama import library
from decodecli.records.identity import model_changes, recorded_model
from tests.support.gguf_files import BYTE_LEVEL, bench, load, tiny_file, write
from tests.support.hub import COMMIT, hub_in_this_process

each_runner = pytest.mark.parametrize("runner", ["llama.cpp", "fast"])


def greedy(path, runner="auto"):
    return next(bench(path, runner).generate("the", max_new_tokens=6)).token_ids


@each_runner
def test_a_split_file_is_the_same_model(runner, tmp_path):
    write(tmp_path / "a.gguf", split=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert greedy(first, runner) == greedy(tiny_file(), runner)
    with pytest.raises(DecodeError, match=f"not the first part of its model; give {first.name}"):
        load(second, runner)
    third.unlink()
    with pytest.raises(DecodeError, match=f"cannot read the part {third.name} .* No such file"):
        load(first, runner)
    with pytest.raises(DecodeError, match="one of 3 parts"):
        load(first.rename(tmp_path / "renamed.gguf"), runner)


def test_a_file_is_known_by_its_content_and_a_folder_names_its_files(tmp_path):
    assert greedy(shutil.copy(tiny_file(), tmp_path / "no suffix é")) == greedy(tiny_file())
    shutil.copy(tiny_file(), tmp_path / "a.gguf")
    with pytest.raises(DecodeError, match=r"is a folder of GGUF files; give one of them, such as .*a.gguf"):
        load(tmp_path)
    with pytest.raises(DecodeError, match=r"cannot read absent.gguf: No such file"):
        load("absent.gguf")


@pytest.mark.parametrize("small_file_bytes", [1 << 30, 0], ids=["hashed whole", "sampled"])
def test_the_fingerprint_follows_the_content(small_file_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SMALL_FILE_BYTES", small_file_bytes)
    path = tmp_path / "a.gguf"
    before = GgufFile.open(str(write(path))).runtime()
    assert model_changes(before, GgufFile.open(str(tiny_file())).runtime()) == []
    for changes in ({"seed": 1}, {"keys": {"tokenizer.chat_template": "x"}}):
        [change] = model_changes(before, GgufFile.open(str(write(path, **changes))).runtime())
        assert change.endswith("have changed")


def test_the_memory_estimate_depends_on_the_runner():
    path = tiny_file("llama", "Q4_0")
    as_it_is, dequantized = (bytes_to_load(str(path), None, False, runner) for runner in ("auto", "fast"))
    assert path.stat().st_size <= as_it_is < dequantized / 4


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    for name, kind in {
        "t-BF16": "BF16",
        "t-F16": "F16",
        "t-UD-Q4_0": "F32",
        "t.Q4_0": "Q4_0",
        "mmproj-F32": "F32",
    }.items():
        shutil.copy(tiny_file("llama", kind), folder / f"{name}.gguf")
    write(folder / "t-Q8_0.gguf", kind="Q8_0", split=12)
    with hub_in_this_process(folder, tmp_path) as hub:
        yield hub


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("f16", {"t-F16"}),
        ("Q4_0", {"t.Q4_0"}),
        ("Q8_0", {"t-Q8_0-00001-of-00002", "t-Q8_0-00002-of-00002"}),
    ],
)
def test_only_the_named_quantization_is_downloaded_and_only_once(hub, suffix, files, monkeypatch):
    name = f"{hub.name}:{suffix}"
    runtime = load(name, "fast").runtime
    assert (runtime["quantization"], runtime["revision"], recorded_model(runtime)) == (suffix.upper(), COMMIT, name)
    assert {path.rpartition("/")[2].removesuffix(".gguf") for path in hub.requests if "/resolve/" in path} == files
    hub.requests.clear()
    assert load(name, "fast").runtime == load(name, "fast", revision=COMMIT).runtime == runtime
    assert hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DecodeError, match="not cached and could not be downloaded"):
        load(f"{hub.name}:BF16")


@pytest.mark.parametrize("suffix", ["", ":Q6_K", ":F32"])
def test_the_error_lists_the_quantizations(hub, suffix):
    with pytest.raises(DecodeError, match="choose from BF16, F16, Q8_0, UD-Q4_0, Q4_0, as in own/tiny:BF16"):
        load(hub.name + suffix)
    with pytest.raises(DecodeError, match="no model named 'own/other'"):
        load("own/other:Q4_0")


@pytest.fixture
def ollama_create(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def layer(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def create(place, **layers):
        path = tmp_path / "manifests" / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"config": layer("", b"{}"), "layers": [layer(*one) for one in layers.items()]}))
        return path

    return create


def test_a_model_in_ollamas_store(ollama_create, caplog):
    weights = tiny_file().read_bytes()
    ollama_create("registry.ollama.ai/library/tiny/latest", model=weights)
    ollama_create("hf.co/Own/Tiny-GGUF/Q4_0", model=weights, template=b"{{ .Prompt }}", params=b'{"top_k": 20}')
    assert greedy("ollama:tiny") == greedy("ollama:library/tiny:latest") == greedy(tiny_file())
    assert caplog.text == ""
    name = "ollama:hf.co/own/tiny-gguf:q4_0"
    assert recorded_model(load(name).runtime) == name
    assert "with a chat template of its own, top_k 20; only the file's own template" in caplog.text


def test_what_ollamas_store_cannot_give(ollama_create, tmp_path):
    library_folder = "registry.ollama.ai/library"
    ollama_create(f"{library_folder}/new/1b", model=write(tmp_path / "a.gguf", "newer").read_bytes())
    ollama_create(f"{library_folder}/cloud/latest")
    ollama_create(f"{library_folder}/broken/latest").write_text("{")
    for name, message in {
        "new": "has no model 'new'; choose from new:1b",
        "../x": "has no model '../x'",
        "new:1b": "unknown model architecture: 'newer'; use Ollama's server, with http://localhost:11434/v1#new:1b",
        "cloud": "has no GGUF file for cloud",
        "broken": "is damaged",
    }.items():
        with pytest.raises(DecodeError, match=message):
            load(f"ollama:{name}")


@each_runner
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not start as a GGUF file does"),
        (lambda data: b"<html>" + data, "does not start as a GGUF file does"),
        (lambda data: data[:10], "is truncated or corrupt"),
        (lambda data: data[:2000], "is truncated or corrupt"),
        (lambda data: data[:-100], r"is truncated: it has [\d,]+ bytes"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "only little-endian files of version 2 or 3"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "is truncated or corrupt"),
    ],
)
def test_a_damaged_file(runner, damage, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(damage(tiny_file().read_bytes()))
    with pytest.raises(DecodeError, match=f"{message}.*download or convert it again"):
        load(tmp_path / "a.gguf", runner)


def test_random_damage_to_the_header_loads_or_is_explained(tmp_path):
    data = tiny_file().read_bytes()
    header = GgufFile.open(str(tiny_file())).parts[tiny_file().resolve()].size
    chance = random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[chance.choice([chance.randrange(600), header - 1 - chance.randrange(2500)])] = chance.randrange(256)
        (tmp_path / "a.gguf").write_bytes(damaged)
        try:
            load(tmp_path / "a.gguf", "fast")
        except DecodeError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "newer"}, "unknown model architecture: 'newer'; upgrade llama-cpp-python"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "blk.1.ffn_up.weight"),
        ({"keys": {"llama.embedding_length": 32}}, "wrong shape"),
        # Each of these fails an assertion in libllama.
        ({"tokens": [*BYTE_LEVEL, "the"]}, r"GGML_ASSERT\(id_to_token.size"),
        ({"keys": {"llama.attention.value_length": 32}}, "llama.cpp cannot run"),
        ({"keys": {"llama.expert_used_count": 2}}, "llama.cpp cannot run"),
    ],
)
def test_a_file_that_libllama_refuses_or_aborts_on(changes, message, tmp_path, capfd):
    with pytest.raises(DecodeError, match=message):
        load(write(tmp_path / "a.gguf", **changes))
    assert capfd.readouterr() == ("", "")


def test_weights_that_are_not_numbers_fail_the_prompt(tmp_path):
    (tmp_path / "a.gguf").write_bytes(tiny_file("llama", "Q8_0").read_bytes()[:-4000] + b"\xff" * 4000)
    assert "NaN" in next(bench(tmp_path / "a.gguf").generate("the")).error


def test_an_unknown_architecture_under_float_arithmetic(tmp_path):
    with pytest.raises(DecodeError, match=r"\(newer\) cannot run under float arithmetic"):
        load(write(tmp_path / "a.gguf", "newer"), "generic")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "bert", "keys": {"bert.attention.causal": False}}, "encoder-only"),
        ({"architecture": "t5"}, "encoder-decoder"),
        ({"architecture": "clip"}, "a multimodal projector"),
        ({"keys": {"general.type": "adapter"}}, "a LoRA adapter"),
        ({"keys": {"tokenizer.ggml.tokens": None}}, "has no tokenizer"),
    ],
)
def test_a_file_that_is_no_causal_model(changes, message, tmp_path):
    with pytest.raises(DecodeError, match=message):
        load(write(tmp_path / "a.gguf", **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "cannot use the dtype float16.*runner='fast'"),
        ({"adapter": "own/adapter"}, "an adapter cannot be applied to a GGUF file"),
        ({"revision": "main"}, "has no revisions"),
        ({"device": "cuda:99"}, "device cuda:99 is not available to this build of libllama; choose from cpu"),
    ],
)
def test_an_option_that_does_not_apply(options, message):
    with pytest.raises(DecodeError, match=message):
        load(tiny_file(), **options)


def test_libllama_takes_only_gguf_files():
    with pytest.raises(DecodeError, match="takes only GGUF files, not own/model"):
        load("own/model", "llama.cpp")


def test_devices_are_named_as_in_torch_or_as_in_llama_cpp(monkeypatch):
    monkeypatch.setattr(library, "gpus", lambda: dict.fromkeys(["CUDA0", "CUDA1", "Vulkan0"]))
    chosen = [",".join(library.choose_gpus(name)) for name in ("cpu", "auto", "cuda", "cuda:1", "Vulkan0,CUDA0")]
    assert chosen == ["", "CUDA0,CUDA1,Vulkan0", "CUDA0,CUDA1", "CUDA1", "Vulkan0,CUDA0"]
    with pytest.raises(DecodeError, match="choose from cpu, CUDA0, CUDA1, Vulkan0"):
        library.choose_gpus("mps")
