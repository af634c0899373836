"""`explain`, branching and trees."""

import json
import math
import re
from pathlib import Path

import pytest

from decodecli.records import saved
from tests.support import tiny
from tests.support.command import decode
from tests.support.table import SHIPPED_FOR_ANY_MODEL

PROFILES = [
    *SHIPPED_FOR_ANY_MODEL,
    "beam,do_sample=true,top_k=9,num_return_sequences=2",
    "top_p,top_k=20,temperature=0.7,repetition_penalty=1.3,no_repeat_ngram_size=2,prefix=w9,num_return_sequences=2",
]


@pytest.fixture
def save(model, write):
    def save(*arguments, command="run", model=model):
        flags = "-m", model, "--max-new-tokens", 6, "--seed", 4, "-o", "r.jsonl", "--overwrite"
        assert decode(command, "w4 w5 w4", *flags, *arguments).status == 0
        return [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]

    return save


def explained(step, *arguments):
    return json.loads(decode("explain", "r.jsonl", "--step", step, "--format", "json", *arguments).out)


def branched(step, text, *arguments):
    [record] = decode(
        "run", "--from", "r.jsonl", "--step", step, "--force", text, "--format", "jsonl", *arguments
    ).records
    return record


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.slow
def test_explain_and_an_unchanged_branch_agree_with_the_record_at_every_step(save, profile):
    record = save("-p", profile)[-1]
    which = "--index", record["index"]
    for step, token in enumerate(record["tokens"], 1):
        found = explained(step, *which)
        raw, final = (
            next(one["probability"] for one in stage["tokens"] if one["id"] == token["id"])
            for stage in (found["stages"][0], found["stages"][-1])
        )
        assert (found["reproduced"], found["differences"], found["stages"][0]["name"]) == (True, [], "raw")
        assert (found["token"]["id"], found["stages"][-1]["kept"]) == (token["id"], token["kept"])
        assert (math.log(raw), math.log(final)) == pytest.approx((token["logprob"], token["final_logprob"]), abs=1e-4)
        again = branched(step, token["label"], *which)
        assert (again["token_ids"], again["finish_reason"]) == (record["token_ids"], record["finish_reason"])
        assert again["logprob"] == pytest.approx(record["logprob"], abs=1e-4)


def test_stages_are_listed_in_order_with_what_each_removed(save):
    save("-p", "top_p,top_k=20,top_p=0.5,temperature=0.7,no_repeat_ngram_size=2")
    found = explained(1, "--token", "w5")
    assert [stage["name"] for stage in found["stages"]] == [
        "raw",
        "no_repeat_ngram_size",
        "temperature",
        "top_k",
        "top_p",
    ]
    assert [stage["kept"] for stage in found["stages"][:4]] == [67, 66, 66, 20]
    assert {token["removed_by"] for token in found["tokens"]} == {None, "no_repeat_ngram_size", "top_k", "top_p"}
    assert [(one["id"], one["removed_by"]) for one in found["tokens"] if one["followed"]] == [
        (5, "no_repeat_ngram_size")
    ]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ("contrastive", ["conf.", "penalty", "most like", "pruned"]),
        ("beam", ["hypothesis", "kept", "pruned"]),
        ("beam,max_new_tokens=2", ["finished", "score"]),
        ("stratified", ["special_before", "special_after", "first_temperature", "█"]),
    ],
)
def test_each_strategy_shows_its_own_reasons(save, profile, words):
    save("-p", profile)
    shown = decode("explain", "r.jsonl", "--step", 2, columns=80).out
    assert [word for word in words if word not in shown] == []
    assert max(map(len, shown.splitlines())) <= 80


def test_an_encoder_decoder_replays(save):
    [record] = save("-p", "contrastive", model=tiny.folder("t5"))
    assert explained(2)["token"] == record["tokens"][1]


def test_scored_text_can_be_explained(save):
    [record] = save("--text", "w7 w8", "-p", "top_k,top_k=1", command="score")
    found = explained(2)
    [chosen] = (token for token in found["tokens"] if token["chosen"])
    assert (found["reproduced"], chosen["id"], chosen["removed_by"]) == (True, 8, record["tokens"][1]["removed_by"])


def test_a_replay_that_differs_says_so_and_still_explains_the_record(save, write):
    [record] = save("-p", "top_p")
    result = decode("explain", "r.jsonl", "--step", 3, "--dtype", "bfloat16", "--runner", "generic")
    assert all(words in result.err for words in ("does not reproduce", "dtype was float32", "runner was fast"))
    record["settings"]["seed"] += 1
    record["runtime"]["revision"] = "abc"
    write("r.jsonl", json.dumps(record))
    found = explained(5)
    assert (found["reproduced"], found["token"]["id"]) == (False, record["token_ids"][4])
    assert "revision was abc" in found["differences"][1]


@pytest.mark.parametrize("profile", ["greedy", "top_p", "beam", "contrastive"])
def test_a_branch_goes_on_as_a_prefix_would_and_can_be_replayed(save, write, profile):
    [record] = save("-p", profile)
    fork = branched(3, "w60 w61")
    assert fork["token_ids"][:4] == [*record["token_ids"][:2], 60, 61]
    assert [token["forced"] for token in fork["tokens"][:5]] == [False, False, True, True, False]
    prefix = " ".join(tiny.WORDS[token] for token in fork["token_ids"][:4])
    assert save("-p", profile, "--prefix", prefix)[0]["token_ids"] == fork["token_ids"]
    write("r.jsonl", json.dumps(fork))
    assert [explained(step)["reproduced"] for step in (1, 3, 5)] == [True] * 3


def test_a_branch_is_shown_beside_its_original(save):
    save()
    shown = decode("run", "--from", "r.jsonl", "--step", 2, "--force", "</s>", "--format", "table").out
    assert all(word in shown for word in ("greedy ", "greedy@2", "▸</s>", "eos"))


def test_a_record_is_not_replayed_under_another_tokenizer(save, tmp_path):
    save()
    tokenizer = tiny.copy_of("gpt2", tmp_path) / "tokenizer.json"
    tokenizer.write_text(re.sub(r'"w(\d)', r'"v\1', tokenizer.read_text()))
    decode("explain", "r.jsonl", "--step", 1, "-m", tokenizer.parent).refused("spells")


def test_a_saved_record_reads_back_whole(save):
    records = save("-p", "contrastive", "-p", "stratified", command="compare")
    records += save("--text", "w7", "-p", "top_k,top_k=1", command="score")
    assert [saved.to_output(saved.Saved("", record)).to_dict() for record in records] == records


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [lambda one: f"\n{json.dumps(one)}\n\n", lambda one: json.dumps([one], indent=1)])
def test_records_as_people_save_them(save, write, encoding, layout):
    [record] = save()
    expected = explained(1)
    write("r.jsonl", layout(record).replace("\n", "\r\n").encode(encoding))
    assert explained(1) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain r.jsonl --step 1", ["2 records", "--profile greedy | beam"]),
        ("explain r.jsonl --step 1 --id 7", ["no record", "--id 1", "greedy | beam"]),
        ("explain r.jsonl --step 7 -p beam", ["no step 7", "1 to 6"]),
        ("explain r.jsonl --step 0 -p beam", ["no step 0", "1 to 6"]),
        ("explain r.jsonl -p beam", ["--step"]),
        ("explain r.jsonl --step 1 -p beam -o step.html", ["table or JSON"]),
        ("explain other.jsonl --step 1", ["other.jsonl:1", "not a decode record", "question | answer"]),
        ("explain damaged.jsonl --step 1", ["damaged record"]),
        ("explain later.jsonl --step 1", ["schema 1", "upgrade"]),
        ("explain notes.txt --step 1", ["notes.txt:1", "JSON"]),
        ("explain missing.jsonl --step 1", ["cannot read"]),
        ("run --from r.jsonl --step 1 -p greedy -n 2", ["every output would be the same"]),
        ("run --from r.jsonl --step 1 -p beam --force w5 --prefix w9", ["--prefix", "cannot change a branch"]),
        ("run w4 --force w5", ["--from"]),
        ("run w4 --tree --format json", ["--tree"]),
    ],
)
def test_errors_list_what_is_there(save, write, arguments, words):
    record, _ = save("-p", "greedy", "-p", "beam", command="compare")
    write("other.jsonl", '{"question": 1, "answer": 2}')
    write("damaged.jsonl", json.dumps(record | {"tokens": [3]}))
    write("later.jsonl", json.dumps(record | {"schema": 2}))
    write("notes.txt", "hello")
    decode(*arguments.split()).refused(*words)


def test_a_tree_has_every_output_and_every_dropped_beam(model):
    shown = decode("compare", "w4", "-m", model, "--tree", "--seed", 0, "--max-new-tokens", 30, columns=80).out
    assert (shown.count("●"), max(map(len, shown.splitlines())) <= 80) == (6, True)
    assert "beam pruned at step" in " ".join(shown.split())


def test_dead_ends_are_the_hypotheses_that_lived():
    from tests.support.table import log, table

    bench = table(log([[0.5, 0.4, 0.1], [0.34, 0.33, 0.33], [0.9, 0.05, 0.05]]))
    [output] = bench.generate("a", "beam", num_beams=2, max_new_tokens=2, dead_ends=True)
    dead = [("".join(token.text for token in one.tokens), one.score) for one in output.dead_ends]
    assert (output.text, dead) == ("aa", [("b", None), ("ab", pytest.approx(math.log(0.2) / 2))])
