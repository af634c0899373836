"""Faults that only real tokenizers and checkpoints show."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from decodecli.decoding.detokenize import Detokenizer
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.tokenizer import FileTokenizer, TransformersTokenizer
from decodecli.profiles.files import MAIN_SIX
from tests.support.command import decode, process
from tests.support.real import BART, DISTILGPT2, GPT2, SMOL, T5, real_bench, real_model
from tests.support.tiny import teacher_forced

pytestmark = pytest.mark.real

FOX = [383, 2068, 7586, 21831]


def stream(name, ids):
    cursor, pieces = Detokenizer(real_model(name, "auto").tokenizer), []
    for token in ids:
        piece, cursor = cursor.advance(token)
        pieces.append(piece)
    return pieces, cursor.flush()


def saying(ids, **keys):
    """GPT-2's tokenizer on a model that says `ids`. Returns the output, and the text shown at each step."""
    from dataclasses import replace

    import numpy as np

    from decodecli import Workbench
    from tests.support.table import TableRunner

    runner = TableRunner(lambda tokens: np.arange(50257) == ids[len(tokens) - 1], 50257, None)
    bench, shown = Workbench(replace(real_model(GPT2, "auto"), runner=runner)), []
    [output] = bench.generate(
        "A", max_new_tokens=len(ids), watch=lambda partials: shown.append(next(partials).text), **keys
    )
    return output, shown


@pytest.mark.parametrize("name", [DISTILGPT2, T5])
def test_a_long_neighbour_changes_nothing(name):
    bench, keys = real_bench(name, "generic"), {"max_new_tokens": 6, "seed": 0}
    alone = [output.token_ids for output in bench.generate("Hi", MAIN_SIX, **keys)]
    beside = [output.token_ids for output in bench.generate(["Hi", "the old dog slept " * 10], MAIN_SIX, **keys)]
    assert beside[:6] == alone


@pytest.mark.parametrize("runner", ["fast", "generic"])
def test_a_pad_id_inside_the_prompt_is_attended_to(runner):
    output, _ = real_bench(SMOL, runner).generate(["Hi", "Say a little more than that"], max_new_tokens=4)
    assert 2 in output.prompt_ids
    expected = teacher_forced(real_model(SMOL, "generic").runner.model.module, output.prompt_ids, output.token_ids)
    assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-3)


def test_every_beam_scores_as_teacher_forcing_does():
    prompts = [f"translate English to German: {text}" for text in ("Hello.", "The house is small.", "We ran home")]
    found = list(real_bench(T5).generate(prompts, "beam", num_return_sequences=4))
    assert len(found) == 12
    for output in found:
        expected = teacher_forced(real_model(T5, "generic").runner.model.module, output.prompt_ids, output.token_ids)
        assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-3)


def test_bart_inherits_its_forced_bos_but_not_its_beams_or_minimum():
    [output] = real_bench(BART, "generic").generate("The cat sat on the mat.", max_new_tokens=50)
    assert (output.token_ids[0], output.tokens[0].forced, output.finish_reason) == (0, True, "eos")
    assert {token.rank for token in output.tokens[1:]} == {1}


def test_outputs_without_a_token_are_never_chosen():
    [output] = real_bench(T5).generate("Hi", "top_k,top_k=0,temperature=1000", max_new_tokens=2, alternatives=1000)
    assert output.tokens[0].kept == 32100
    from decodecli.decoding.detokenize import label

    assert label(real_model(T5, "auto").tokenizer, 32127) == "<id 32127>"


def test_an_empty_prompt_starts_from_bos():
    assert next(real_bench(DISTILGPT2).generate("", max_new_tokens=1)).prompt_ids == [50256]


def test_a_stop_inside_a_token_cuts_it_and_is_never_streamed():
    output, shown = saying(FOX, stop_strings=["ck bro"])
    assert (output.text, output.token_ids) == (" The qui", FOX[:3])
    assert " The" in shown
    assert all(" The qui".startswith(text) for text in shown)
    assert saying(FOX, stop_strings=["fox!"])[0].text == " The quick brown fox"


def test_characters_that_span_tokens():
    assert stream(GPT2, [8582, 25081]) == (["", "🙂"], "")
    assert saying([8582])[0].text == "\ufffd"
    assert stream(GPT2, [4210]) == (["\ufffd"], "")


def test_a_continuation_gains_no_space():
    from decodecli.decoding.detokenize import encode_continuation

    tokenizer = real_model(T5, "auto").tokenizer
    texts = [tokenizer.decode([644, *encode_continuation(tokenizer, text)]) for text in ("boot", " Boot", ".")]
    assert texts == ["Dasboot", "Das Boot", "Das."]


def test_text_that_the_tokenizer_cannot_spell_is_reported():
    [output] = real_bench(T5).score({"prompt": "I like 日本", "reference": "Ich mag 日本"})
    assert ["cannot spell" in note for note in output.notes] == [True, True]


def test_a_tree_joins_the_parts_of_a_character():
    shown = decode("run", "A", "-m", GPT2, "--prefix", "🙂", "--max-new-tokens", 2, "--tree").out
    assert ("🙂" in shown, "\ufffd" in shown) == (True, False)


def test_spaces_are_neither_lost_nor_cleaned_up():
    assert "".join(stream(T5, [644, 4598, 229, 19250, 5])[0]) == "Das Haus ist wunderbar."
    assert saying(real_model(GPT2, "auto").tokenizer.encode("a != b , c ."))[0].text == "a != b , c ."


@pytest.mark.parametrize("name", [GPT2, SMOL, T5])
@given(ids=st.lists(st.one_of(st.integers(0, 300), st.integers(0, 32000)), max_size=12))
def test_pieces_join_to_the_whole_text(name, ids):
    pieces, rest = stream(name, ids)
    assert "".join(pieces) + rest == real_model(name, "auto").tokenizer.decode(ids)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_file_tokenizer_equals_transformers(name):
    light, full = FileTokenizer.load(Checkpoint.find(name)), TransformersTokenizer.load(Checkpoint.find(name))
    for text in ("", " a  b\n\n", "Héllo 🙂 12345 it's", "<|endoftext|>x<|im_end|>", "Total:  42"):
        assert light.encode_prompt(text) == full.encode_prompt(text)
        assert light.decode(light.encode(text)) == full.decode(full.encode(text))
    if name == SMOL:
        messages = [{"role": "user", "content": "Hi"}]
        assert light.chat_template.render(messages) == full.chat_template.render(messages)
    assert isinstance(full._inner, transformers.PreTrainedTokenizerBase)


def test_the_shipped_stratified_profile_shortens_outputs():
    def mean_length(profile):
        found = real_bench(SMOL).generate("Why do cats purr?", profile, num_return_sequences=8, seed=0)
        return sum(len(output.tokens) for output in found) / 8

    assert 8 < mean_length("stratified") < 0.7 * mean_length("stratified,first_temperature=1")


def test_the_first_command_works_from_any_folder_without_a_network(tmp_path):
    Checkpoint.find(SMOL)
    result = process("run", "--profile", "top_p.yaml", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert (result.status, bool(result.out.strip())) == (0, True)
    assert [line[:5] for line in result.err.splitlines()] == ["note:"] * 2


def test_translating_in_a_pipeline():
    result = process("run", "-m", T5, "-p", "beam", stdin="translate English to German: Good morning\n")
    assert result == (0, "Guten Morgen\n", "")


def test_control_characters_from_the_model_are_shown_as_text():
    shown = decode("run", "A", "-m", GPT2, "--prefix", "\x1b[2J", "--format", "table").out
    assert ("[2J" in shown, "\x1b" in shown) == (True, False)
