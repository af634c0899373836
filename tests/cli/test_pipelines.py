"""`decode` as a real process: standard input, closed pipes, signals and what it imports."""

import json
import signal
import subprocess
import sys
import time

import pytest

from decodecli.models import kernel
from tests.support import tiny
from tests.support.command import process, start

SLOW = "--set", "min_new_tokens=100", "--max-new-tokens", 100, "--batch-size", 2


def prompt_of(result):
    return result.records[0]["prompt"]


def test_a_pipe_is_one_prompt_less_its_last_newline(model):
    assert prompt_of(process("run", "-m", model, "--format", "jsonl", stdin=" w4\nw5\n\n")) == " w4\nw5\n"


def test_an_empty_pipe_is_an_error(model):
    process("run", "-m", model, stdin="").refused("standard input is empty")


def test_the_null_device_means_the_profiles_prompt(model):
    result = process("run", "-m", model, "--format", "jsonl")
    assert prompt_of(result) == "Why do cats purr?"
    assert "profile's own" in result.err


def test_an_argument_leaves_the_pipe_unread(model):
    script = '"$0" -m decodecli run w4 -m "$1" --format table >/dev/null; cat'
    done = subprocess.run(["sh", "-c", script, sys.executable, model], input="notes\n", capture_output=True, text=True)
    assert done.stdout == "notes\n"
    assert "--template" in done.stderr


def test_results_come_while_input_is_still_open(model):
    with start("run", "-m", model, "--prompts", "-", "--format", "jsonl") as child:
        for prompt in ("w4", "w5"):
            print(prompt, file=child.stdin, flush=True)
            assert json.loads(child.stdout.readline())["prompt"] == prompt
        assert (*child.communicate(), child.returncode) == ("", "", 0)


def test_bad_bytes_in_a_pipe_fail_their_own_line(model):
    result = process("run", "-m", model, "--prompts", "-", "--format", "jsonl", stdin=b"w4\n\xff\nw5\n")
    assert (result.status, [bool(record["error"]) for record in result.records]) == (1, [False, True, False])


def test_a_closed_pipe_stops_decoding_quietly(model, write):
    write("p.txt", "w4\n" * 100_000)
    with start("run", "-m", model, "--prompts", "p.txt", *SLOW) as child:
        assert child.stdout.readline()
        child.stdout.close()
        assert (child.wait(60), child.stderr.read()) == (141, "")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_every_finished_record(model, write, tmp_path, number, status):
    out = tmp_path / "out.json"
    with start("run", "-m", model, "--prompts", write("p.txt", "w4\n" * 100_000), "-o", out, *SLOW) as child:
        while child.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.02)
        child.send_signal(number)
        assert (child.wait(60), child.stderr.read()) == (status, "")
    records = json.loads(out.read_text())
    assert records
    assert {len(record["tokens"]) for record in records} == {100}


def test_no_library_warning_leaks():
    result = process("run", "w4", "-m", tiny.folder("mamba"), "--max-new-tokens", 2)
    assert (result.status, result.err) == (0, "")


def test_output_is_utf8_in_any_locale(model):
    settings = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    assert prompt_of(process("run", "-m", model, "--format", "jsonl", stdin="é🙂", env=settings)) == "é🙂"


def imported_by(*arguments):
    result = process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.status == 0
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.err.splitlines()}


@pytest.mark.parametrize(
    "command", ["--help", "run --help", "profile list", "profile show beam", "profile check top_p", "profile schema"]
)
def test_commands_without_a_model_import_no_torch(command):
    found = imported_by(*command.split())
    assert "decodecli" in found
    assert not found & {"torch", "transformers"}


@pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)
def test_the_kernel_path_imports_neither_torch_nor_transformers(model):
    assert not imported_by("run", "w4", "-m", model, "--device", "cpu") & {"torch", "transformers"}


def test_completion_offers_profile_names():
    result = process(env={"_DECODE_COMPLETE": "complete_bash", "COMP_WORDS": "decode run -p top_", "COMP_CWORD": "3"})
    assert result.out.split()[:2] == ["top_k", "top_p"]
