import shutil

import pytest

from decodecli import Workbench
from tests.support import tiny


@pytest.fixture
def bench(model):
    return Workbench(model)


@pytest.fixture
def chat_bench(tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "chat")
    tiny.save_tokenizer(folder, chat_template="{% for one in messages %}w9 {{ one.content }} {% endfor %}w9")
    return Workbench(folder)
