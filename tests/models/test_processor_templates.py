"""Chat templates that were written for a multimodal model's processor, and not for its tokenizer."""

import json

import pytest

from decodecli import Workbench
from tests.support import tiny

PARTS_ONLY = {
    "skips-text": "{% for part in m.content %}{% if part.type == 'text' %} {{ part.text }}{% endif %}{% endfor %}",
    "fails-on-text": "{{ ' ' + m.content[0].text }}",
}


@pytest.mark.parametrize("message", PARTS_ONLY.values(), ids=PARTS_ONLY)
@pytest.mark.parametrize("tokenizer_options", [{}, {"split_special_tokens": True}], ids=["file", "transformers"])
def test_a_processors_template_gets_text_as_a_list_of_parts(tmp_path, message, tokenizer_options):
    folder = tiny.copy_of("llama", tmp_path)
    tiny.edit_json(folder / "tokenizer_config.json", **tokenizer_options)
    template = f"w7{{% for m in messages %}}{message}{{% endfor %}} w9"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    [output] = Workbench(folder).generate("w4", system="w5", max_new_tokens=1)
    assert output.prompt_ids == [7, 5, 4, 9]


def test_the_tokenizers_own_template_comes_first(tmp_path):
    folder = tiny.copy_of("llama", tmp_path)
    tiny.save_tokenizer(folder, chat_template="w8 {{ messages[0].content }}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "w7 {{ messages[0].content }}"}))
    assert next(Workbench(folder).generate("w4", max_new_tokens=1)).prompt_ids == [8, 4]
