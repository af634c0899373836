import json
from pathlib import Path

import pytest

import decodecli
from decodecli.profiles.resolve import resolve
from tests.support.command import decode

pytestmark = pytest.mark.slow

BEST = "sample,temperature=0.001"


@pytest.fixture
def prompts(model):
    """Prompts whose references come from greedy decoding, so that the lowest temperature is best."""
    outputs = decodecli.Workbench(model).generate([f"w{n}" for n in range(4, 64)], max_new_tokens=2)
    return [{"prompt": output.prompt, "reference": output.text} for output in outputs if output.text.strip()]


@pytest.fixture
def job(model, prompts, save):
    cells = ["-p", "sample", "--grid", "temperature=9,8,7,6,0.001,5,4,3", "--max-new-tokens", 2]
    return ["--prompts", save(prompts, "p.jsonl"), "-m", model, *cells]


def tokens_in(path):
    return {(output.id, output.profile): output.token_ids for output in decodecli.load(path)}


def test_it_finds_the_winner_with_some_of_a_sweeps_own_records(job, model):
    result = decode("tune", *job, "--grade", "exact", "--seed", 1, "-o", "t.jsonl", "--save", "best.yaml")
    assert result.status == 0
    assert result.out.startswith(f"{BEST} won the race, and its gain is real")
    [best] = resolve("best.yaml")
    assert (best.settings["temperature"], best.common.seed, best.about.model) == (0.001, None, str(model))
    assert "its gain is real" in Path("best.yaml").read_text()

    assert decode("sweep", *job, "--seed", 1, "-o", "s.jsonl").status == 0
    made, swept = tokens_in("t.jsonl"), tokens_in("s.jsonl")
    assert made.items() <= swept.items()
    assert len(made) <= 0.4 * len(swept)
    assert f"{len(made)} outputs in all" in result.out


@pytest.mark.parametrize("kept", [0.3, 0.9, 1])
def test_it_resumes_to_the_same_records_and_verdict(job, kept):
    command = ["tune", *job, "--grade", "exact", "-o", "t.jsonl", "--save", "best.yaml", "--resume"]
    whole = decode(*command)
    records, content = tokens_in("t.jsonl"), Path("t.jsonl").read_bytes()
    Path("t.jsonl").write_bytes(content[: int(kept * len(content))])
    resumed = decode(*command)
    assert (resumed.status, resumed.out.splitlines()[0]) == (0, whole.out.splitlines()[0])
    assert tokens_in("t.jsonl") == records
    assert len(Path("t.jsonl").read_text().splitlines()) == len(records)


def test_resuming_does_not_replace_a_profile_of_the_users_own(job, write):
    own = write("own.yaml", "strategy: greedy")
    decode("tune", *job, "--grade", "exact", "-o", "t.jsonl", "--save", own, "--resume").refused("own.yaml exists")


def test_there_is_no_winner_when_all_tie(job):
    result = decode("tune", *job, "--grade", "regex:never", "--save", "best.yaml")
    assert (result.status, Path("best.yaml").exists()) == (1, False)
    assert result.out.startswith("No cell wins: all 8 tie")


def test_the_baseline_may_win_on_another_metric(job):
    result = decode("tune", *job, "--metric", "exact_match", "--baseline", BEST, "--seed", 1)
    assert result.out.startswith(f"No cell beat the baseline {BEST}, whose exact match")


def test_a_saved_winner_says_what_else_its_score_depended_on(job, prompts, save):
    save([prompt | {"prefix": f"w{4 + at % 2}"} for at, prompt in enumerate(prompts)], "p.jsonl")
    result = decode("tune", *job, "--metric", "mean_logprob", "--template", "w9 w9: {prompt}", "--save", "best.yaml")
    assert result.status == 0
    assert all(words in Path("best.yaml").read_text() for words in ("template", "w9 w9: ", "the prefix of each prompt"))


def test_text_that_all_prompts_share_is_not_called_a_template(job, prompts, save):
    save([prompt | {"prompt": f"w9: {prompt['prompt']}"} for prompt in prompts], "p.jsonl")
    result = decode("tune", *job, "--metric", "mean_logprob", "--save", "best.yaml")
    assert "also depended on the text that every prompt starts with, 'w9: w'" in result.err


def test_a_grader_that_fails_loses_no_record(job):
    for name in ("t.jsonl", "t.json"):
        decode("tune", *job, "--grade", "command:exit 3", "-o", name).refused("status 3", status=1)
        assert len(tokens_in(name)) == 8 * 12
    assert decode("tune", *job, "--grade", "exact", "-o", "t.jsonl", "--resume").status == 0


def test_prompts_that_cannot_be_scored_are_named(job, prompts, save):
    save([*prompts, {"id": "bare", "prompt": "w4"}, {"id": "broken", "prompt": 4.5, "messages": 1}], "p.jsonl")
    result = decode("tune", *job, "--grade", "exact", "-o", "t.jsonl")
    assert (result.status, "left out: bare" in result.err, "won the race" in result.out) == (1, True, True)
    assert [output.id for output in decodecli.load("t.jsonl") if output.error] == ["broken"]


def test_a_shard_is_tuned_on_its_own_prompts(job):
    assert decode("tune", *job, "--grade", "exact", "--shard", "2/2", "-o", "t.jsonl").status == 0
    assert {int(prompt_id) % 2 for prompt_id, _ in tokens_in("t.jsonl")} == {0}


def test_its_page_leads_with_the_verdict(job):
    assert decode("tune", *job, "--grade", "exact", "--seed", 1, "--wrong", "-o", "t.html").status == 0
    page = Path("t.html").read_text()
    assert page.index("won the race") < page.index("worse on 0") < page.index("<h2>Prompt")


def test_records_on_standard_output_leave_the_verdict_to_standard_error(job):
    result = decode("tune", *job, "--grade", "exact", "--format", "json")
    assert (len(json.loads(result.out)) > 96, "won the race" in result.err) == (True, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["--grade RULE", "--metric"]),
        (["--metric", "accuracy"], ["needs --grade"]),
        (["--metric", "chfr"], ["did you mean chrf"]),
        (["--metric", "words"], ["neither more nor less"]),
        (["--metric", "chrf", "--sort", "bleu"], ["keep one"]),
        (["--grade", "exact", "--baseline", "greedy"], ["no profile is named"]),
        (["--grade", "exact", "--holdout", "1"], ["below 1"]),
        (["--grade", "exact", "--holdout", "0.99"], ["lower --holdout"]),
        (["--grade", "exact", "--shard", "1/9"], ["give it more"]),
        (["--grade", "exact", "--field", "reference="], ["no prompt has a reference"]),
        (["--grade", "exact", "--format", "text"], ["FILE.jsonl"]),
        (["--grade", "exact", "--save", "p.jsonl", "--overwrite"], ["input"]),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(job, flags, words):
    job[3] = "./missing"
    decode("tune", *job, *flags).refused(*words)


def test_a_metric_that_no_cell_has_is_refused_after_one_round(job):
    decode("tune", *job, "--grade", "exact", "--metric", "pass@8").refused("no cell has", "accuracy")


def test_one_cell_or_one_prompt_is_no_race():
    decode("tune", "a", "-p", "greedy", "--metric", "diversity").refused("several cells")
    decode("tune", "a", "--metric", "diversity").refused("one prompt")
