"""What every command has: help, `--quiet`, and flags given twice."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer

from decodecli.cli.app import app
from tests.support.command import decode


def walk(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*path, name))


COMMANDS = dict(walk(typer.main.get_command(app)))
LEAVES = [path for path, command in COMMANDS.items() if not hasattr(command, "commands")]


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_ends_with_an_example_and_gives_switches_no_type(path):
    shown = decode(*path, "--help", columns=80).out
    assert "<bool>" not in shown
    before, examples = shown.split("\n Examples:\n")
    assert "Example" not in before
    assert shlex.split(examples.splitlines()[-1])[0] == "decode"
    assert " ".join(["decode", *path]) in examples


@pytest.mark.parametrize("path", LEAVES, ids=" ".join)
def test_examples_use_real_flags(path):
    examples = decode(*path, "--help").out.split("\n Examples:\n")[1]
    known = {name for option in COMMANDS[path].params for name in (*option.opts, *option.secondary_opts)}
    own = [line for line in examples.splitlines() if line.strip().startswith(" ".join(["decode", *path]))]
    assert {word for line in own for word in shlex.split(line) if word.startswith("--")} <= known
    assert {"-q", "--quiet"} <= known


@pytest.mark.parametrize("path", [path for path in COMMANDS if len(path) < 2 and path != ("doctor",)], ids=" ".join)
def test_the_short_help_fits_on_one_screen(path):
    lines = decode(*path, "-h", columns=80).out.splitlines()
    assert len(lines) <= 23
    assert max(map(len, lines)) <= 80


def test_the_short_help_has_a_dozen_options_with_sampling_first_and_the_long_one_has_all():
    flags = re.findall(r"^ {3}(?:-\w, )?(-[-\w]+)", decode("run", "-h").out, re.MULTILINE)
    assert (len(flags), flags[:4]) == (12, ["--profile", "--temperature", "--top-p", "--top-k"])
    whole = decode("run", "--help", columns=200).out
    assert [flag for one in COMMANDS["run",].params for flag in one.opts if flag[0] == "-" and flag not in whole] == []
    assert whole.index("--temperature") < whole.index("--prompts") < whole.index("--pool-size")


def test_the_commands_are_grouped_with_the_main_three_first():
    assert re.findall(r"^ {3}(\w+) ", decode("-h").out, re.MULTILINE)[:4] == ["run", "compare", "explore", "explain"]


def test_the_help_says_truly_what_reads_an_escape(model):
    texts = {option.opts[0]: option.help for option in COMMANDS["run",].params}
    assert all(r"\n means a newline" in texts[flag] for flag in ("--stop", "--force", "--set"))
    assert all("backslash is kept as typed" in texts[flag] for flag in ("--prefix", "--template", "--system"))

    def record(*flags):
        return decode("run", "w4", "-m", model, "--format", "jsonl", *flags).records[0]

    assert record("--set", r'stop_strings="\n"')["settings"]["stop_strings"] == ["\n"]
    assert record("--set", r"stop_strings=\n")["settings"]["stop_strings"] == [r"\n"]
    assert record("--stop", r"\n\\n\t")["settings"]["stop_strings"] == ["\n\\n\t"]
    assert record("--prefix", r"\n")["settings"]["prefix"] == r"\n"
    assert record("--template", r"{prompt}\n")["prompt"] == r"w4\n"


@pytest.mark.parametrize(
    ("flags", "note", "key", "value"),
    [
        ("--seed 1 --seed=2", "--seed is given 2 times; only the last, '2', is used", "seed", 2),
        ("--chat --no-chat", "--chat or --no-chat is given 2 times; only the last, --no-chat, is used", "chat", False),
        ("-n 3 -n2 -n 1", "-n is given 3 times; only the last, '1', is used", "num_return_sequences", 1),
    ],
)
def test_of_a_repeated_flag_the_last_wins_with_a_note(model, flags, note, key, value):
    result = decode("run", "w4", "-m", model, "-p", "top_p", "--format", "jsonl", *flags.split())
    assert (result.err, result.records[0]["settings"][key]) == (f"note: {note}\n", value)


def test_commands_without_a_model_note_it_too():
    result = decode("profile", "show", "beam", "--format", "yaml", "--format", "json")
    assert (json.loads(result.out)["name"], "--format is given 2 times" in result.err) == ("beam", True)


def test_flags_that_lose_nothing_get_no_note(model):
    assert decode("run", "w4", "-m", model, "--strict", "--strict", "--stop", "a", "--stop", "b").err == ""


def test_each_force_makes_a_branch(model, write):
    decode("run", "w4", "-m", model, "--set", "min_new_tokens=4", "-o", "r.jsonl")
    command = "run", "--from", "r.jsonl", "--step", 2, "--force", " w9", "--force", " w10"
    found = [(one["profile"], one["token_ids"][1]) for one in decode(*command, "--format", "jsonl").records]
    assert found == [("greedy@2", 9), ("greedy@2-2", 10)]
    assert len(decode(*command).out.splitlines()) == 2
    assert "greedy@2-2" in decode(*command, "--format", "table").out


def test_quiet_drops_notes_and_keeps_errors(model, write):
    write("p.txt", "unknown\n" + "w5 " * 200)
    command = "run", "--prompts", "p.txt", "-m", model, "--seed", 1, "--seed", 2
    quiet = decode(*command, "-q")
    usual = decode(*command)
    assert (quiet.status, quiet.out) == (usual.status, usual.out)
    assert [line.split(":")[0] for line in usual.err.splitlines()] == ["note", "note", "error"]
    assert quiet.err.splitlines() == usual.err.splitlines()[2:]


_INTERRUPT_AT_THE_FIRST_LIBRARY = """
import os, signal, sys

def interrupt(event, details):
    if event == "import" and details[0].partition(".")[0] not in {*sys.stdlib_module_names, "decodecli"}:
        os.kill(os.getpid(), signal.SIGINT)

sys.addaudithook(interrupt)
from decodecli.cli.main import main
main()
"""


def test_ctrl_c_during_the_imports_is_quiet():
    done = subprocess.run([sys.executable, "-c", _INTERRUPT_AT_THE_FIRST_LIBRARY, "--help"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")
