"""Each table explains the column names that are not obvious, once."""

import pytest

from tests.support.command import decode


@pytest.fixture
def shown(model, write):
    """Run a command with two prompts and their records at hand, and return its output on one line."""
    write("p.jsonl", '{"prompt": "w4", "reference": "w5 w6"}\n{"prompt": "w5", "reference": "w7"}\n')
    job = f"--prompts p.jsonl -m {model} --max-new-tokens 6 --seed 1"
    decode(*f"compare {job} -p top_p -p contrastive -o r.jsonl".split())

    def shown(command):
        return " ".join(decode(*command.replace("JOB", job).replace("MODEL", str(model)).split()).out.split())

    return shown


@pytest.mark.parametrize(
    ("command", "titles"),
    [
        ("run JOB --full --format table", ["logprob", "rank", "entropy", "kept", "prefill"]),
        ("run JOB -p beam -n 2 --format table", ["index", "score"]),
        ("compare JOB", ["mean logprob", "rep-3"]),
        ("score --prompts p.jsonl -m MODEL -p top_p --full", ["entropy", "perplexity", "could produce"]),
        ("explain r.jsonl --id 1 -p contrastive --step 2", ["rank", "raw", "kept", "conf.", "penalty"]),
        ("show r.jsonl --full", ["entropy", "penalty", "rep-3"]),
        ("show r.jsonl --format html", ["entropy", "rep-3"]),
        ("report r.jsonl --metrics all --baseline top_p", ["95%", "change", "chrF", "rep-3"]),
        ("report r.jsonl --format html", ["95%", "chrF"]),
        ("report r.jsonl --format markdown", ["95%", "chrF"]),
    ],
)
def test_a_column_is_explained_once(shown, command, titles):
    text = shown(command)
    assert {title: text.count(f"{title}: ") for title in titles} == dict.fromkeys(titles, 1)


def test_a_column_that_is_absent_is_not_explained(shown):
    assert "penalty" not in shown("run JOB --full --format table")
    assert "change" not in shown("report r.jsonl")


@pytest.mark.parametrize("command", ["run JOB", "report r.jsonl"])
@pytest.mark.parametrize("output_format", ["json", "csv"])
def test_formats_for_programs_have_no_legend(shown, command, output_format):
    assert " · " not in shown(f"{command} --format {output_format}")
