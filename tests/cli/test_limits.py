"""Past a limit the refusal is clear, and comes within a small allowance of memory and processor time."""

import json
import resource

import pytest

from decodecli.files.rows import MAX_LINE
from tests.support.command import process


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def refusal(*arguments, **more):
    return process(*arguments, preexec_fn=capped, env={"OMP_NUM_THREADS": "1"}, **more)


LAUGHS = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"  a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 8)}]\n" for level in range(1, 20)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * 300_000, "262,144 bytes"),
        ("stop_token_ids: " + "[" * 100_000, "64 deep"),
        ("json_schema:\n  " + LAUGHS, "200,000 values"),
        ("json_schema: &a {not: *a}", "64 levels"),
        ("num_beams: 5000", "4096"),
        ("do_sample: true\nnum_return_sequences: 1000000", "100000"),
        ("seed: " + "9" * 100_000, "seed"),
    ],
    ids=range(7),
)
def test_profiles(write, text, words):
    refusal("profile", "check", write("p.yaml", f"strategy: beam\n{text}")).refused("p.yaml", words)


def test_extends(write):
    for level in range(40):
        write(f"p{level}.yaml", f"extends: p{level - 1}.yaml" if level else "strategy: greedy")
    assert refusal("profile", "check", "p30.yaml").status == 0
    refusal("profile", "check", "p39.yaml").refused("32 files deep")


def test_a_line_without_end(write):
    refusal("run", "--prompts", write("p.txt", "a" * (MAX_LINE + 1))).refused("p.txt:1", "longer than")
    refusal("run", stdin="a" * (MAX_LINE + 1)).refused("longer than")
    refusal("run", "--prompts", "/dev/zero").refused("longer than")


def test_deep_json(write):
    refusal("run", "--prompts", write("p.json", "[" * 200_000)).refused("nested too deeply")


def test_a_record_may_be_longer_than_a_prompt(write):
    assert refusal("report", write("r.jsonl", json.dumps({"text": "a", "more": "b" * MAX_LINE}))).status == 0
