"""The commands on a GGUF file."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from decodecli import DecodeError
from tests.support import gguf_files
from tests.support.command import decode
from tests.support.gguf_files import bench, tiny_file

SHORT = ["--max-new-tokens", 6, "--seed", 1]


def records(*arguments):
    done = decode(*arguments, "--format", "jsonl")
    assert done.status == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def test_a_run_imports_no_torch_and_libllama_prints_nothing():
    program = (
        "import sys, decodecli; list(decodecli.Workbench(sys.argv[1]).generate('a')); print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_file()], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("runner", ["llama.cpp", "fast"])
def test_a_record_reopens_its_file_with_its_runner(runner, tmp_path):
    saved = tmp_path / "a.jsonl"
    done = decode(
        "run", "the", "-m", tiny_file("llama", "Q8_0"), "--runner", runner, "-p", "top_p", *SHORT, "-o", saved
    )
    assert done.status == 0
    runtime = json.loads(saved.read_text())["runtime"]
    assert (runtime["runner"], runtime["quantization"]) == (runner, "Q8_0")
    [explanation] = records("explain", saved, "--step", 3)
    assert (explanation["reproduced"], explanation["differences"]) == (True, [])


def test_resuming_notices_a_changed_file(tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf")
    (tmp_path / "prompts.txt").write_text("the\na\n")
    command = ["run", "--prompts", tmp_path / "prompts.txt", "-m", path, *SHORT, "-o", tmp_path / "a.jsonl", "--resume"]
    assert [decode(*command).status for _ in range(2)] == [0, 0]
    gguf_files.write(path, seed=1)
    done = decode(*command)
    assert (done.status, "have changed" in " ".join(done.err.split())) == (2, True)


def test_scoring_two_files_gives_their_kl():
    models = [part for kind in ("F32", "Q8_0", "Q4_0") for part in ("-m", tiny_file("llama", kind))]
    _, eight_bits, four_bits = records("score", "the rain", "--text", " in the river", *models)
    assert 0 < eight_bits["mean_kl"] < four_bits["mean_kl"] < 0.1


@pytest.mark.parametrize("runner", ["llama.cpp", "fast"])
def test_a_gguf_file_drafts_for_another(runner):
    workbench = bench(tiny_file(), runner)
    draft = str(tiny_file("llama", "Q8_0"))
    [plain] = workbench.generate("the rain", max_new_tokens=12)
    [drafted] = workbench.generate("the rain", draft_model=draft, max_new_tokens=12)
    assert drafted.token_ids == plain.token_ids
    assert workbench._auxiliary.loaded[draft].runtime["runner"] == runner


@pytest.mark.parametrize(
    ("profile", "message"),
    [("dola", "dola.* needs"), ("contrastive,hidden_layer=1", "hidden states of earlier layers")],
)
def test_what_libllama_cannot_do_is_refused_by_name(profile, message):
    with pytest.raises(DecodeError, match=f"{message}.*the llama.cpp runner does not support"):
        bench(tiny_file()).check(profile)
    bench(tiny_file(), "fast").check(profile)


def with_token(output, step, **changes):
    tokens = list(output.tokens)
    tokens[step - 1] = replace(tokens[step - 1], **changes)
    return replace(output, tokens=tokens)


def test_explain_and_branch_say_when_the_batch_may_matter(caplog):
    workbench = bench(tiny_file("llama", "Q8_0"))
    [output] = workbench.generate("the rain", max_new_tokens=6)
    assert (workbench.explain(output, 2).differences, workbench.branch(output, 4, None).notes) == ([], [])

    rounded = with_token(output, 2, logprob=output.tokens[1].logprob - 0.2)
    moved = "llama.cpp's rounding depends on the batch, which moved log-probabilities by up to 0.200 from the record's"
    explanation = workbench.explain(rounded, 2)
    assert (explanation.reproduced, explanation.differences, moved in caplog.text) == (True, [moved], True)
    assert workbench.branch(rounded, 4, "a").notes[-1].endswith(moved)

    runner_up = next(one for one in output.tokens[-1].alternatives if one.id != output.token_ids[-1])
    flipped = workbench.branch(output, 6, [runner_up.id])
    flipped = replace(with_token(flipped, 6, forced=False), extra=output.extra)
    explanation = workbench.explain(flipped, 6)
    assert (explanation.reproduced, explanation.differences[1].endswith("can change a close choice")) == (False, True)
    assert workbench.branch(flipped, 4, None).notes[-1].endswith("can change a close choice")

    wrong = workbench.explain(with_token(output, 2, logprob=output.tokens[1].logprob - 1.5), 2)
    assert (wrong.reproduced, len(wrong.differences)) == (False, 1)
