import json
from collections import Counter
from pathlib import Path

import pytest
import transformers

from decodecli import Workbench, load
from decodecli.prompts.choices import Choices
from decodecli.prompts.examples import Draw
from decodecli.prompts.sources import PromptSource, Shard
from tests.remote.conftest import Mock
from tests.support import tiny
from tests.support.command import decode
from tests.support.real import GPT2, SMOL, real_bench
from tests.support.table import Pieces, assert_fits, table

# Each example's id is its line's number, which is also how these are indexed.
SOLVED = {str(n - 9): (f"w{n} w{n + 10}", f"w{n + 20}") for n in range(10, 18)}
CHAT = "{% for m in messages %}{{ {'system': 'w61', 'user': 'w62', 'assistant': 'w63'}[m.role] }} {{ m.content }} w65 {% endfor %}w63"  # noqa: E501


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def solved(*pairs):
    return jsonl(*({"prompt": question, "reference": answer} for question, answer in pairs))


def example_ids(*arguments, **options):
    return {prompt.id: prompt.fields["shots"] for prompt in PromptSource(*arguments, **options)}


@pytest.fixture(autouse=True)
def files(write):
    write("solved.jsonl", solved(*SOLVED.values()))
    write("p.txt", "w4\nw5\n")


@pytest.fixture
def chat_model(tmp_path):
    path = tiny.copy_of("llama", tmp_path)
    tiny.save_tokenizer(path, chat_template=CHAT)
    return path


def run(model, *options, command="run"):
    result = decode(command, "-m", model, *options, "--format", "jsonl")
    assert result.status == 0, result
    return result.records


@pytest.mark.real
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_ids_equal_ones_built_by_hand(write, name):
    pairs = [(f"What is {n} + {n}?", f"It is {2 * n}.") for n in range(1, 9)]
    draw = Draw(4, 7, write("sums.jsonl", solved(*pairs)))
    prompts = PromptSource(write("q.txt", "What is 9 + 9?"), template="Q: {prompt}\nA:", shots=draw)
    [output] = real_bench(name).generate(prompts, max_new_tokens=12)
    drawn = [pairs[int(one) - 1] for one in output.fields["shots"]]
    assert len(set(drawn)) == 4

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if name == GPT2:
        text = "".join(f"Q: {question}\nA: {answer}\n\n" for question, answer in drawn) + "Q: What is 9 + 9?\nA:"
        assert output.prompt_ids == tokenizer(text).input_ids
        assert (output.finish_reason, output.text.startswith(" It is"), "\n" in output.text) == ("stop", True, False)
    else:
        turns = [turn for question, answer in drawn for turn in (("user", f"Q: {question}\nA:"), ("assistant", answer))]
        messages = [{"role": role, "content": text} for role, text in (*turns, ("user", "Q: What is 9 + 9?\nA:"))]
        assert output.prompt_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert output.settings["stop_strings"] == []


def test_one_command_gives_turns_to_a_chat_model_and_text_to_a_base_model(model, chat_model):
    options = "-m", chat_model, "-p", "greedy", "--prompts", "p.txt", "--shots", 2, "--shots-from", "solved.jsonl"
    as_text, as_chat, *_ = run(model, *options, "--max-new-tokens", 1, command="sweep")
    (q1, a1), (q2, a2) = (SOLVED[one] for one in as_text["fields"]["shots"])
    expected = f"{q1} {a1} {q2} {a2} w4", f"w62 {q1} w65 w63 {a1} w65 w62 {q2} w65 w63 {a2} w65 w62 w4 w65 w63"
    assert [" ".join(tiny.WORDS[token] for token in one["prompt_ids"]) for one in (as_text, as_chat)] == list(expected)
    assert [(one["prompt"], one["settings"]["stop_strings"]) for one in (as_text, as_chat)] == [
        ("w4", ["\n\n"]),
        ("w4", []),
    ]


def test_chats_as_examples_follow_the_prompts_own_system_message(write, chat_model, model):
    def chat(*texts):
        return {
            "messages": [
                {"role": r, "content": t} for r, t in zip(("system", "user", "assistant"), texts, strict=False)
            ]
        }

    write("chats.jsonl", jsonl(chat("w6", "w7", "w8")))
    options = "--shots", 1, "--shots-from", "chats.jsonl", "--max-new-tokens", 1
    [record] = run(chat_model, "--prompts", write("q.jsonl", jsonl(chat("w4", "w5"))), *options)
    assert record["prompt_ids"] == [61, 4, 65, 62, 7, 65, 63, 8, 65, 62, 5, 65, 63]
    result = decode("run", "w4", "-m", model, *options)
    assert (result.status, "examples of --shots are chats" in result.err) == (1, True)


def test_the_examples_are_the_same_for_every_prompt_but_never_the_prompt(write):
    duplicates = [(f" {question.upper().replace(' ', '  ')}", "w9") for question, _ in SOLVED.values()]
    write("twice.jsonl", solved(*SOLVED.values(), *duplicates))
    for seed in range(20):
        found = example_ids("twice.jsonl", shots=Draw(4, seed))
        [(usual, count)] = Counter(map(tuple, found.values())).most_common(1)
        assert count == 8
        for own, ids in found.items():
            assert len({int(one) % 8 for one in (own, *ids)}) == 5
            assert len(set(ids) - set(usual)) <= 1


def test_each_example_is_equally_likely():
    draws = [example_ids("p.txt", shots=Draw(2, seed, "solved.jsonl"))["1"] for seed in range(400)]
    for place in range(2):
        counts = Counter(ids[place] for ids in draws)
        assert_fits([counts[one] for one in SOLVED], [1 / 8] * 8)


def test_limits_shards_and_templates_do_not_change_the_examples():
    whole = example_ids("solved.jsonl", shots=Draw(3, 5))
    for number, ids in ((1, ["1", "3"]), (2, ["2"])):
        part = example_ids("solved.jsonl", shots=Draw(3, 5), limit=3, shard=Shard(number, 2))
        assert part == {one: whole[one] for one in ids}
    templates = ["a {prompt}", "b {prompt}"]
    for prompt in PromptSource("solved.jsonl", template=templates, shots=Draw(3, 5)):
        for template in templates:
            questions = [one.question for one in prompt.for_template(template).shots.examples]
            assert questions == [template.format(prompt=SOLVED[one][0]) for one in whole[prompt.id]]


def test_the_seed_comes_from_the_profiles(model):
    def drawn(*options):
        common = "w4", "--shots", 3, "--shots-from", "solved.jsonl", "--max-new-tokens", 1
        return run(model, *common, *options, command="compare")[0]["fields"]["shots"]

    assert (
        drawn("-p", "greedy") == drawn("-p", "greedy", "--seed", 0) == drawn("-p", "top_p,seed=1", "-p", "top_k,seed=2")
    )
    assert drawn("-p", "greedy") != drawn("-p", "greedy", "--seed", 1)


def test_without_a_spare_a_prompt_that_is_an_example_gets_one_fewer(write, caplog):
    found = example_ids(write("q.txt", "w10 w20\nw4\n"), shots=Draw(8, 0, "solved.jsonl"))
    assert (sorted(found["1"]), sorted(found["2"])) == (list(SOLVED)[1:], list(SOLVED))
    assert "prompt 1 is one of the examples" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompts", "solved.jsonl", "--shots", 8], "besides the prompt itself, but solved.jsonl has 8"),
        (["--prompts", "p.txt", "--shots", 9, "--shots-from", "solved.jsonl"], "solved.jsonl has 8"),
        (["--prompts", "p.txt", "--shots", 1], "--field reference="),
        (["--prompts", "p.txt", "--shots-from", "solved.jsonl"], "needs --shots N"),
        (["--prompts", "p.txt", "--shots", 1, "--shots-from", "none.jsonl"], "cannot read none.jsonl"),
        (["w4", "--shots", 1], "--shots-from FILE"),
        (["w4", "--shots", 1, "--shots-from", "solved.jsonl", "-o", "solved.jsonl", "--overwrite"], "also an input"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(options, message):
    decode("run", "-m", "./no-such-model", *options).refused(message)


@pytest.mark.parametrize(
    ("options", "row", "answer"),
    [
        ({"template": "{prompt} {choices:A.}"}, {"choices": ["x", "y"]}, "B"),
        ({"key_fields": ["choices"]}, {"choices": ["x", "y"]}, "y"),
        ({"key_fields": ["choices"]}, {"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "x"),
        ({}, {}, "good"),
        ({}, {"reference": {"total": 5, "to": "Zoë"}}, '{"total": 5, "to": "Zoë"}'),
    ],
)
def test_an_example_is_answered_as_the_prompt_should_be(write, options, row, answer):
    write("q.jsonl", jsonl(*({"prompt": text, "reference": 1} | row for text in "ab")))
    first, _ = PromptSource("q.jsonl", shots=Draw(1, choices=Choices(("bad", "good"))), **options)
    assert [one.answer for one in first.shots.examples] == [answer]


@pytest.mark.parametrize(
    ("template", "answer", "keys", "text"),
    [
        (None, "b", {}, "x\ny"),
        ("Q:{prompt}", "b", {}, "x\ny"),
        ("y{prompt}", "b", {}, "x"),
        ("Q:{prompt}", "b\n\nb", {}, "x\ny\n\nz\n"),
        (None, "b\n\nb", {}, "x\ny\n\nz\n\nQ:"),
        (None, "b", {"stop_strings": ["z"]}, "x\ny\n\n"),
    ],
)
def test_a_base_model_stops_before_the_next_question(write, template, answer, keys, text):
    pieces = ["x\ny\n\nz\n\nQ:", "a", "b", "y", "Q:", " ", "\n"]
    bench = table([9, 0, 0, 0, 0, 0, 0], letters=Pieces(pieces, ()))
    prompts = PromptSource(
        write("q.txt", "aa"), template=template, shots=Draw(1, 0, write("s.jsonl", solved(("a", answer))))
    )
    [output] = bench.generate(prompts, max_new_tokens=1, **keys)
    assert output.text == text
    assert any("may run on" in note for note in output.notes) == text.endswith("Q:")


def test_the_examples_are_prefilled_once(model):
    outputs = list(Workbench(model).generate(PromptSource("p.txt", shots=Draw(4, 0, "solved.jsonl")), max_new_tokens=1))
    assert sum(len(one.prompt_ids) - one.timing.cached_tokens for one in outputs) == 4 * 3 + 2


def test_a_record_is_explained_and_branched(model):
    options = "--prompts", "solved.jsonl", "--shots", 2, "--limit", 1, "-p", "top_p", "--max-new-tokens", 4
    assert decode("run", "-m", model, *options, "-o", "r.jsonl").status == 0
    assert json.loads(decode("explain", "r.jsonl", "--step", 2, "--format", "json").out)["reproduced"]
    [branch] = decode("run", "--from", "r.jsonl", "--step", 2, "--format", "jsonl").records
    [record] = load("r.jsonl")
    assert (branch["prompt_ids"], branch["token_ids"]) == (record.prompt_ids, record.token_ids)


def test_a_text_is_scored_after_the_examples(model):
    [record] = run(model, "w4", "--text", " w5", "--shots", 2, "--shots-from", "solved.jsonl", command="score")
    assert (len(record["prompt_ids"]), record["token_ids"], record["settings"]["stop_strings"]) == (7, [5], [])


def test_a_sweep_with_a_bad_row_resumes_and_refuses_other_examples(write, model):
    write("q.jsonl", "not JSON\n" + solved(*SOLVED.values()))
    templates = "--template", "w6 {prompt}", "--template", "w7 {prompt}"
    command = (
        "sweep",
        "-m",
        model,
        "--prompts",
        "q.jsonl",
        "-p",
        "top_p",
        *templates,
        "--max-new-tokens",
        2,
        "--seed",
        3,
    )
    assert decode(*command, "--shots", 2, "-o", "whole.jsonl").status == 1
    write("part.jsonl", "".join(Path("whole.jsonl").read_text().splitlines(keepends=True)[:7]))
    decode(*command, "--shots", 3, "-o", "part.jsonl", "--resume").refused("other examples")
    decode(*command, "-o", "part.jsonl", "--resume").refused("other examples")
    assert decode(*command, "--shots", 2, "-o", "part.jsonl", "--resume").status == 1
    whole, resumed = ([(one.prompt_ids, one.token_ids) for one in load(name)] for name in ("whole.jsonl", "part.jsonl"))
    assert (len(resumed), resumed) == (18, whole)


def test_a_changed_example_changes_the_digest(write):
    before = PromptSource("p.txt", shots=Draw(8, 0, "solved.jsonl")).digest
    write("solved.jsonl", Path("solved.jsonl").read_text().replace("w30", "w31"))
    assert PromptSource("p.txt", shots=Draw(8, 0, "solved.jsonl")).digest != before


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_drops_whole_examples_before_any_of_the_prompt(write, side):
    write("q.txt", f"w4 w5\n{' '.join(tiny.WORDS[40:60])}\n")
    options = "--prompts", "q.txt", "--shots", 6, "--shots-from", "solved.jsonl", "--max-new-tokens", 4
    short, long = run(tiny.folder("gpt2-16"), *options, "--truncate", side)
    kept = " ".join(" ".join(SOLVED[one]) for one in short["fields"]["shots"][-3:])
    assert [tiny.WORDS[token] for token in short["prompt_ids"]] == f"{kept} w4 w5".split()
    assert "the window has room for only 3 of the 6 examples" in short["notes"]
    assert long["prompt_ids"] == list(range(48, 60) if side == "left" else range(40, 52))


def test_tune_races_with_the_examples(write, model):
    write("more.jsonl", solved(*SOLVED.values(), ("w4 w5", "w6"), ("w7 w8", "w9")))
    options = "--prompts", "more.jsonl", "--shots", 2, "-p", "greedy", "-p", "top_k", "--grade", "exact", "--seed", 1
    assert decode("tune", "-m", model, *options, "--max-new-tokens", 1, "-o", "r.jsonl").status == 0
    assert {len(one.prompt_ids) for one in load("r.jsonl")} == {8}


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_a_server_gets_turns_or_text_with_a_stop(write, engine):
    server = Mock(engine)
    options = "Hi", "--template", "Q: {prompt}", "--shots", 1, "--shots-from", write("s.jsonl", solved(("a", "b")))
    try:
        for mode in ("--chat", "--no-chat"):
            run(server.url, *options, mode)
    finally:
        server.stop()
    chat, text = server.requests
    turns = [("user", "Q: a"), ("assistant", "b"), ("user", "Q: Hi")]
    assert [(one["role"], one["content"]) for one in chat["messages"]] == turns
    assert text["prompt"] == "Q: a b\n\nQ: Hi"
    chat_stops, text_stops = (one.get("options", one)["stop"] for one in (chat, text))
    assert ("\n\n" in chat_stops, text_stops) == (False, ["\n\n", "\nQ:"])
