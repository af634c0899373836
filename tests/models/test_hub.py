"""The Hub's cache as other programs leave it, and tokenizers that depend on how they are loaded."""

import errno
from unittest import mock

import pytest
import tokenizers
import transformers
from huggingface_hub import constants, hf_hub_download

from decodecli import Workbench
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.tokenizer import FileTokenizer, TransformersTokenizer, load_tokenizer
from tests.support import tiny
from tests.support.hub import hub_in_this_process

TEMPLATE = "w10 {% for m in messages %}{{ m.content }} {% endfor %}w11"


@pytest.fixture
def partly_cached(tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    tiny.save_tokenizer(folder, chat_template=TEMPLATE)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    with hub_in_this_process(folder, tmp_path) as hub:
        for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            hf_hub_download(hub.name, name)
        yield hub


def test_files_that_another_program_left_out_are_fetched_once(partly_cached, caplog):
    model = tiny.load(partly_cached.name)
    assert next(Workbench(model).generate("w4")).prompt_ids == [10, 4, 11]
    assert model.vocabulary.eos_ids == (2, 7)
    partly_cached.requests.clear()
    tiny.load(partly_cached.name)
    assert (partly_cached.requests, caplog.text) == ([], "")


def test_offline_a_note_names_the_missing_files(partly_cached, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert next(Workbench(partly_cached.name).generate("w4")).prompt_ids == [4]
    assert "lacks chat_template.jinja, generation_config.json" in caplog.text


def save_byte_level_tokenizer(folder, declared, **config):
    """Like SmolLM2's, this tokenizer splits off digits before anything else."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: at for at, piece in enumerate([*alphabet, "ĠĠ", "Ġ4"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "Ġ"), ("Ġ", "4")]))
    rules = [tokenizers.pre_tokenizers.Digits(True), tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(rules)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class=declared, **config)
    return backend


@pytest.mark.parametrize(
    ("config", "kind"), [({}, FileTokenizer), ({"split_special_tokens": True}, TransformersTokenizer)]
)
def test_text_is_split_as_tokenizer_json_says_on_both_paths(tmp_path, config, kind):
    folder = tiny.copy_of("llama", tmp_path)
    backend = save_byte_level_tokenizer(folder, "GPT2Tokenizer", **config)
    tokenizer = load_tokenizer(Checkpoint.find(str(folder)))
    assert (type(tokenizer), tokenizer.encode_prompt("Total:  42")) == (kind, backend.encode("Total:  42").ids)


@pytest.mark.parametrize("name", ["deepseek-ai/deepseek-coder-tiny", "google/umt5-small"])
def test_a_tokenizer_is_the_one_that_its_hub_name_gives(tmp_path, name):
    folder = tiny.copy_of("llama", tmp_path)
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert transformers.AutoTokenizer.from_pretrained(folder)("w4 w5").input_ids != [4, 5]
    with hub_in_this_process(folder, tmp_path, name):
        assert load_tokenizer(Checkpoint.find(name)).encode_prompt("w4 w5") == [4, 5]


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(partly_cached, caplog):
    with mock.patch("decodecli.models.hub._fetch", side_effect=OSError(errno.EROFS, "Read-only file system")):
        tiny.load(partly_cached.name)
    assert "and the cache cannot be written (Read-only file system)" in caplog.text
