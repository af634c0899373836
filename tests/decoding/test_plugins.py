import re
from pathlib import Path

import pytest

from tests.support.command import process

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text(), re.DOTALL)[1]
RELEASED_EXAMPLE = (Path(__file__).parents[1] / "released/plugin_1.py").read_text()


@pytest.fixture
def install(write, tmp_path):
    def install(source):
        write("decode_example.py", source)
        write("example-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1\n")
        write("example-1.dist-info/entry_points.txt", "[decodecli.plugins]\nexample = decode_example\n")
        return {"PYTHONPATH": str(tmp_path)}

    return install


@pytest.mark.parametrize("source", sorted({EXAMPLE, RELEASED_EXAMPLE}), ids=len)
def test_the_example_in_the_docs_and_in_those_of_the_first_release(install, model, source):
    env = install(source)
    profiles = "-p", "sample,margin=0.5", "-p", "greedy,strategy=runner_up,every=3"
    result = process("compare", "w4", "-m", model, *profiles, "--set", "max_new_tokens=6", "--format", "jsonl", env=env)
    margin, runner_up = result.records
    assert all(token["logprob"] >= token["alternatives"][0]["logprob"] - 0.5 for token in margin["tokens"])
    assert [token["rank"] for token in runner_up["tokens"]] == [1, 1, 2, 1, 1, 2]
    assert "margin" in process("explain", "-", "--step", 1, stdin=result.out.splitlines()[0], env=env).out


@pytest.mark.parametrize(
    ("source", "cause"), [("import missing_module", "missing_module"), (EXAMPLE.replace("runner_up", "beam"), "beam")]
)
def test_a_broken_plug_in_is_left_out(install, source, cause):
    result = process("profile", "check", "beam", env=install(source))
    assert (result.status, result.out) == (0, "beam: ok\n")
    assert re.fullmatch(f".*plug-in example is left out.*{cause}.*\n", result.err)
