"""The file's tokenizer, template and stop tokens, which must be the same with libllama and without it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodecli import DecodeError
from decodecli.models.gguf import build
from tests.support.gguf_files import BOS, BYTE_LEVEL, EOS, SENTENCEPIECE, TEMPLATE, TURN, bench, load, write

each_runner = pytest.mark.parametrize("runner", ["llama.cpp", "fast"])
each_vocabulary = pytest.mark.parametrize("tokens", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "SentencePiece"])
texts = st.lists(st.sampled_from(["the", " ", "a", "in", "er", "é", "🦙", "\n", "'s", "12", "<turn>", "\0"])).map(
    "".join
)


@each_vocabulary
def test_both_tokenizers_agree(tokens, tmp_path):
    path = write(tmp_path / "a.gguf", tokens=tokens)
    own, rebuilt = (load(path, runner).tokenizer for runner in ("llama.cpp", "fast"))
    assert own.stop_tokens == rebuilt.stop_tokens == (EOS,)

    @given(texts)
    def check(text):
        ids = own.encode_prompt(text)
        assert ids == rebuilt.encode_prompt(text)
        assert own.decode(ids) == rebuilt.decode(ids)
        starts = own.token_starts(text)
        assert (starts, len(starts)) == (sorted(starts), len(own.encode(text)))
        if "<turn>" not in text and "  " not in text:
            assert own.decode(ids) == text

    check()
    assert own.token_starts("the🦙 a") == ([0, 3, 3, 3, 3, 4])


@each_runner
def test_tokens_are_spelled_as_in_the_original(runner, tmp_path):
    padded = load(write(tmp_path / "a.gguf", tokens=[*BYTE_LEVEL, f"[PAD{len(BYTE_LEVEL)}]"]), runner)
    assert (padded.spellings, padded.vocabulary.unknown_ids) == (tuple(BYTE_LEVEL), (len(BYTE_LEVEL),))
    assert load(write(tmp_path / "b.gguf", tokens=SENTENCEPIECE), runner).spellings[-1] == "▁▁"


@each_runner
@pytest.mark.parametrize(
    ("adds_bos", "opening", "count"), [(True, "", 1), (True, "{{ bos_token }}", 1), (False, "<s>", 1), (False, "", 0)]
)
def test_a_chat_starts_with_bos_at_most_once(runner, adds_bos, opening, count, tmp_path):
    keys = {"tokenizer.chat_template": opening + TEMPLATE, "tokenizer.ggml.add_bos_token": adds_bos}
    workbench = bench(write(tmp_path / "a.gguf", keys=keys), runner)
    ids = next(workbench.generate("the", max_new_tokens=1)).prompt_ids
    assert (ids[: count + 1], ids.count(BOS)) == ([BOS] * count + [TURN], count)
    assert next(workbench.generate("<s>the", chat=False, max_new_tokens=1)).prompt_ids.count(BOS) == 1


def test_the_template_for_tools_and_generation_tags(tmp_path):
    for_tools = "{{ tools[0].function.name }}{%- generation %}!{% endgeneration %}" + TEMPLATE
    keys = {"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.tool_use": for_tools}
    template = load(write(tmp_path / "a.gguf", keys=keys), "fast").tokenizer.chat_template
    chat = [{"role": "user", "content": "a"}]
    assert template.render(chat) == "<turn>user: a</s><turn>assistant:"
    assert template.render(chat, {"tools": [{"type": "function", "function": {"name": "f"}}]}).startswith("f!<turn>")


@each_runner
def test_only_the_files_stop_tokens_end_an_output(runner, tmp_path, caplog):
    keys = {"tokenizer.chat_template": TEMPLATE.replace("</s>", "<turn>")}
    workbench = bench(write(tmp_path / "a.gguf", keys=keys), runner)
    forced = {"logit_bias": {TURN: 100}, "max_new_tokens": 3}
    assert next(workbench.generate("the", **forced)).finish_reason == "length"
    assert "ends a turn with <turn>, which is not one of its stop tokens" in caplog.text
    assert next(workbench.generate("the", **forced, stop_token_ids=[TURN])).token_ids == [TURN]
    listed = bench(write(tmp_path / "b.gguf", keys=keys | {"tokenizer.ggml.eot_token_id": TURN}), runner)
    assert next(listed.generate("the", **forced)).finish_reason == "eos"


@pytest.mark.parametrize(
    "changes",
    [{}, {"tokens": SENTENCEPIECE}, {"keys": {"tokenizer.ggml.pre": "deepseek-llm"}}],
    ids=["byte-level", "SentencePiece", "known only to libllama"],
)
def test_grammars_can_spell_any_character(changes, tmp_path):
    workbench = bench(write(tmp_path / "a.gguf", **changes))
    schema = {"type": "object", "properties": {"é": {"enum": ["🦙", "the ü"]}}, "required": ["é"]}
    schema["additionalProperties"] = False
    for output in workbench.generate("the", "sample", json_schema=schema, num_return_sequences=4, seed=0):
        assert json.loads(output.text)["é"] in ("🦙", "the ü")


def test_a_tokenizer_that_only_libllama_knows_is_not_guessed(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gguf", keys={"tokenizer.ggml.pre": "deepseek-llm"})
    assert load(path, "fast").tokenizer.encode("the") == [BYTE_LEVEL.index("the")]
    monkeypatch.setattr(build, "is_installed", lambda: False)
    with pytest.raises(DecodeError, match=r"only libllama knows the tokenizer .*deepseek-llm.*decodecli\[llama"):
        load(path, "fast")


def test_text_that_would_abort_libllamas_tokenizer_fails_its_prompt(tmp_path):
    tokens = [token for token in SENTENCEPIECE if token != "<0xF0>"]
    bad, good = bench(write(tmp_path / "a.gguf", tokens=tokens)).generate(["a 🦙", "a ü"], max_new_tokens=1)
    assert ("cannot spell '🦙'" in bad.error, good.error) == (True, None)
