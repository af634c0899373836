"""Resuming, shards and Ray: each gives the records of one plain run."""

import contextlib
import json
import pickle
import resource
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from decodecli.errors import ModelError, Option, RunError, as_flag
from decodecli.jobs import cluster
from decodecli.models import kernel
from decodecli.profiles.resolve import resolve
from tests.support import tiny
from tests.support.command import decode, process, start

PROFILES = "-p", "top_p,num_return_sequences=2", "-p", "beam,num_return_sequences=2", "-p", "best_of_n,keep=2"

needs_exact_batching = pytest.mark.skipif(not kernel.native, reason=kernel.CPU_BACKEND)


@pytest.fixture
def job(model, write):
    def job(prompts=3, *, seed=("--seed", 1), command="compare", tokens=5):
        write("p.txt", "".join(f"w{4 + number % 60} w{4 + number // 60}\n" for number in range(prompts)))
        return command, "--prompts", "p.txt", "-m", model, *PROFILES, "--max-new-tokens", tokens, *seed

    return job


def ids_and_tokens(text):
    records = map(json.loads, text.splitlines())
    return [(record["id"], record["profile"], record["index"], record["token_ids"]) for record in records]


def plain(command):
    return ids_and_tokens(decode(*command, "--format", "jsonl").out)


def saved():
    return Path("r.jsonl").read_text()


def wait_for_more_than(size, child):
    while child.poll() is None and not (Path("r.jsonl").exists() and Path("r.jsonl").stat().st_size > size):
        time.sleep(0.01)
    assert child.poll() is None, child.stderr.read()


def test_a_file_cut_anywhere_is_finished(job, write):
    command = *job(), "-o", "r.jsonl", "--resume"
    assert decode(*command).status == 0
    whole = saved()
    ends = [at + 1 for at, letter in enumerate(whole) if letter == "\n"]
    for cut in (0, 4, ends[0] - 1, *ends[:7], ends[2] + 100, ends[-1] - 2, ends[-1]):
        write("r.jsonl", whole[:cut])
        assert decode(*command).status == 0
        assert ids_and_tokens(saved()) == ids_and_tokens(whole)
        assert saved().startswith(whole[: whole.rfind("\n", 0, cut) + 1])
        assert cut != ends[0] - 1 or saved().startswith(whole[: ends[0]])  # A whole record needs no newline to be kept.


def test_gaps_are_filled_in_their_places(job, write):
    command = *job(), "-o", "r.jsonl", "--resume"
    decode(*command)
    whole = saved()
    write("r.jsonl", "".join(whole.splitlines(keepends=True)[1::3]))
    assert (decode(*command).status, ids_and_tokens(saved())) == (0, ids_and_tokens(whole))


@pytest.mark.parametrize(("command", "lines"), [("sweep", 1), ("compare", 13)])
def test_seeds_that_were_picked_are_found_again(job, write, command, lines):
    command = *job(seed=(), command=command), "-o", "r.jsonl", "--resume"
    decode(*command)
    whole = saved()
    write("r.jsonl", "".join(whole.splitlines(keepends=True)[:lines]))
    assert (decode(*command).status, ids_and_tokens(saved())) == (0, ids_and_tokens(whole))


def test_a_piped_job_resumes(model, write):
    command = "run", "--prompts", "-", "-m", model, "-o", "r.jsonl", "--resume"
    process(*command, stdin="w4\nw5\n")
    process(*command, stdin="w4\nw6\nw7\n").refused("prompt 2")
    assert process(*command, stdin="w4\nw5\nw7\n").status == 0
    assert [key[0] for key in ids_and_tokens(saved())] == ["1", "2", "3"]


@needs_exact_batching
def test_a_job_killed_twice_equals_a_plain_run(job):
    command, size = job(150, tokens=12), 0
    for _ in range(2):
        with start(*command, "-o", "r.jsonl", "--resume") as child:
            wait_for_more_than(size + 50_000, child)
            decode(*command, "-o", "r.jsonl", "--resume").refused("another process is writing")
            child.kill()
        size = Path("r.jsonl").stat().st_size
    assert saved().count("\n") < 900
    assert decode(*command, "-o", "r.jsonl", "--resume").status == 0
    assert ids_and_tokens(saved()) == plain(command)


@pytest.mark.parametrize(
    ("change", "prompts", "words"),
    [
        (["--seed", 2], None, "seed was 1, and is now 2"),
        (["--top-k", 9], None, "top_k was 0, and is now 9"),
        (["--prefix", "w9"], None, "the prefix of prompt 1 was None, and is now 'w9'"),
        (["-p", "greedy"], None, "the profiles"),
        (["-m", "other/model"], None, "model=other/model"),
        (["--dtype", "bfloat16"], None, "dtype was float32"),
        (["--alternatives", 1], None, "--alternatives was 3"),
        (["--shard", "1/2"], None, "prompt 2"),
        ([], "w4 w4\nw9\nw6 w4\n", "prompt 2"),
        ([], "w4 w4\nw5 w4\nw9\n", "the prompts differ"),
        ([], "w4 w4\n", "prompt 2"),
    ],
)
def test_a_changed_job_is_refused_and_the_file_left_alone(job, write, change, prompts, words):
    command = *job(), "-o", "r.jsonl", "--resume"
    decode(*command)
    torn = "".join(saved().splitlines(keepends=True)[:8])[:-50]
    write("r.jsonl", torn)
    if prompts:
        write("p.txt", prompts)
    decode(*command, *change).refused("cannot resume", words)
    assert saved() == torn


def test_a_job_does_not_resume_on_another_model(job, model):
    command = *job(), "-o", "r.jsonl", "--resume"
    decode(*command)
    decode(*("other/model" if word == model else word for word in command)).refused("and is now other/model")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda lines: [lines[0], lines[1][:99] + "\n", lines[2]], "r.jsonl:2"),
        (lambda lines: [lines[0], lines[0]], "duplicate"),
        (lambda lines: ["my notes"], "r.jsonl:1"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(job, write, spoil, words):
    command = *job(), "-o", "r.jsonl", "--resume"
    decode(*command)
    text = "".join(spoil(saved().splitlines(keepends=True)))
    write("r.jsonl", text)
    decode(*command).refused(words)
    assert saved() == text


def test_resume_needs_json_lines(job):
    decode(*job(), "--resume", "-o", "r.csv").refused("--out FILE.jsonl")


def test_a_full_disk_leaves_whole_records_and_the_job_resumes(job):
    command = *job(), "-o", "r.jsonl", "--resume"
    result = process(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    result.refused("cannot write to r.jsonl", status=1)
    assert 0 < len(ids_and_tokens(saved())) < 18
    assert (decode(*command).status, ids_and_tokens(saved())) == (0, plain(job()))


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1, 2)])
def test_shards_join_to_a_plain_run(job, numbers):
    command = job(7)
    joined = [key for number in numbers for key in plain([*command, "--shard", f"{number}/3"])]
    assert len(joined) == 7 * 6
    assert sorted(joined, key=lambda key: key[0]) == plain(command)


@pytest.mark.parametrize("shard", ["4/3", "1/0", "1", "a/b"])
def test_bad_shards(job, shard):
    decode(*job(), "--shard", shard).refused("I/N")


@needs_exact_batching
def test_ray_stays_on_loopback_and_outlives_a_worker(job):
    command = job(300, tokens=12)
    with start(*command, "-o", "r.jsonl", "--ray", "--workers", 2) as child:
        wait_for_more_than(300_000, child)
        family = psutil.Process(child.pid).children(recursive=True)
        addresses, commands, workers = set(), "", []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):  # Some of Ray's helper processes are short-lived.
                addresses |= {end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end}
                commands += " ".join(member.cmdline())
                workers += [member] * ("_Worker" in " ".join(member.cmdline()[:1]))
        assert saved().count("\n") < 1500
        workers[0].kill()
        assert (*child.communicate(timeout=240), child.returncode) == ("", "", 0)
    assert set() < addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "dashboard/dashboard.py" not in commands
    assert not psutil.wait_procs(family, timeout=30)[1]
    assert ids_and_tokens(saved()) == plain(command)


def test_a_workers_error_keeps_its_parts_when_it_is_sent_back(monkeypatch):
    def refuse(*_, **__):
        raise ModelError("no room", Option("raise {}", "pool_size"), "wait", key="top_k", kind="memory").at("m")

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The worker sets this variable, and the fixture restores it.
    monkeypatch.setattr(cluster, "ModelPool", lambda _: SimpleNamespace(usage=None, generate=refuse))
    error = pickle.loads(pickle.dumps(cluster._Worker({}, 1, {}).decode(["a"], resolve("greedy"))))
    assert (type(error), error.kind, error.key) == (ModelError, "memory", "top_k")
    assert error.describe(as_flag) == "m: no room; raise --pool-size, or wait"


def test_a_workers_error_is_one_line():
    process("run", "w4", "-m", tiny.folder("gpt2"), "--system", "w5", "--ray").refused("no chat template")


@pytest.mark.parametrize(("failures", "is_finished"), [(3, True), (cluster._UNREACHABLE_RETRIES, False)])
def test_a_chunk_waits_for_a_worker_whose_node_has_died(monkeypatch, failures, is_finished):
    from ray import exceptions

    def get(attempt):
        if attempt < failures:
            raise exceptions.ActorUnavailableError("the node is gone", None)
        return "decoded"

    monkeypatch.setattr(cluster, "_RETRY_SECONDS", 0)
    waiting = object.__new__(cluster.Cluster)
    waiting._ray = SimpleNamespace(get=get, exceptions=exceptions)
    with contextlib.nullcontext() if is_finished else pytest.raises(RunError, match="kept failing"):
        assert waiting._result(0, iter(range(1, 99)).__next__) == "decoded"
