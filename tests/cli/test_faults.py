"""Downloads, disks and signals that fail part of the way through."""

import os
import signal
from pathlib import Path

import pytest

from decodecli.cli.signals import uninterrupted
from tests.support.command import on_terminal, process, start
from tests.support.hub import COMMIT, local_hub
from tests.support.table import markov, table

RUN = "run", "w4", "-m", "own/tiny", "--format", "jsonl"


@pytest.fixture
def hub(model, tmp_path):
    with local_hub(model, tmp_path) as hub:
        yield hub


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_download_is_finished_next_time(hub, number, status):
    hub.stalls = True
    with start(*RUN, env=os.environ | hub.env) as child:
        assert hub.stalled.wait(60)
        child.send_signal(number)
        assert (child.wait(30), child.stderr.read()) == (status, "")
    hub.stalls = False
    result = process(*RUN, env=hub.env)
    assert (result.status, result.err, result.records[0]["runtime"]["revision"]) == (0, "", COMMIT)


def test_a_cached_model_asks_the_network_nothing(hub):
    first = process(*RUN, env=hub.env)
    hub.requests.clear()
    assert process(*RUN, env=hub.env).records[0]["token_ids"] == first.records[0]["token_ids"]
    assert hub.requests == []


def test_an_unknown_model(hub):
    process("run", "w4", "-m", "own/missing", env=hub.env).refused("no model named 'own/missing'")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
@pytest.mark.parametrize("output_format", ["text", "table"])
def test_a_full_standard_output(model, output_format):
    with (
        Path("/dev/full").open("w") as full,
        start("run", "w4", "-m", model, "--format", output_format, stdout=full) as child,
    ):
        [line] = [line for line in child.communicate()[1].splitlines() if not line.startswith("note")]
    assert (child.returncode, "No space left" in line) == (1, True)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_restores_the_terminal(model, number, status):
    result = on_terminal(
        *("run", "w4", "-m", model, "-p", "top_p,min_new_tokens=64", "-n", 50_000),
        script=[("\x1b[?25l", lambda child: child.send_signal(number))],
    )
    assert (result.status, "Traceback" in result.out) == (status, False)
    assert result.out.rindex("\x1b[?25h") > result.out.rindex("\x1b[?25l")


def test_outputs_waiting_behind_a_slow_one_survive_ctrl_c():
    def interrupt(jobs):
        if next(jobs).length == 10:
            raise KeyboardInterrupt

    kept = []
    call = table(markov(4, 0)).generate("a", ["greedy", "beam,max_new_tokens=2"], watch=interrupt)
    with pytest.raises(KeyboardInterrupt):
        kept.extend(uninterrupted(call))
    assert [output.profile for output in kept] == ["beam,max_new_tokens=2"]
