"""The fast runner ignores a config key only if transformers ignores it too."""

import re

import pytest
import transformers

from decodecli import Workbench
from decodecli.models.runners.fast.idle_keys import is_idle
from tests.support import tiny
from tests.support.adapters import fresh


@pytest.mark.parametrize(("family", "key"), [("granite", "init_method"), ("gemma3", "notes"), ("t5", "trained_by")])
def test_an_idle_key_keeps_the_fast_runner(tmp_path, family, key):
    folder = tiny.copy_of(family, tmp_path)
    tiny.edit_json(folder / "config.json", **{key: "mup"})
    [output] = Workbench(folder).generate("w4 w5", max_new_tokens=4)
    expected = tiny.teacher_forced(tiny.reference(family), output.prompt_ids, output.token_ids)
    assert output.runtime["runner"] == "fast"
    assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAST)
def test_no_key_that_transformers_looks_up_is_idle(monkeypatch, family):
    config_class = type(tiny.reference(family).config)
    folder = tiny.folder(family)
    look_up = config_class.__getattribute__
    names = set()
    monkeypatch.setattr(config_class, "__getattribute__", lambda self, name: names.add(name) or look_up(self, name))
    model = fresh(family)
    model.generate(model.dummy_inputs["input_ids"][:1], max_new_tokens=2)
    monkeypatch.undo()
    assert {"vocab_size", "is_causal"} <= names
    # Generation settings, token ids and the choice of outputs are looked up too, but they cannot change any logits.
    settings = vars(transformers.GenerationConfig.from_pretrained(folder))
    looked_up = [name for name in names - set(settings) if not re.search("^_|^output_|_token_id$", name)]
    assert [name for name in looked_up if is_idle(config_class.model_type, name)] == []


def test_no_key_is_idle_if_the_familys_source_is_not_found():
    assert (is_idle("llama", "init_method"), is_idle("absent", "init_method")) == (True, False)
