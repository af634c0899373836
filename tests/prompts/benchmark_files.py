"""Invented questions in the layouts of published benchmarks, under the names that docs/prompts.md uses."""

import csv
import json

import pyarrow
import pyarrow.parquet

# Each has its options and the index of the right one. The second one's index is also the text of a wrong option.
QUESTIONS = [
    ('Which bird is called "the fisher",\nand wades?', ["heron", "wren", "swift", "owl"], 0),
    ("How many legs has a tripod?", ["1", "2", "3", "4"], 2),
    ("What do bees make?", ["milk", "honey, mostly", "paper", "None"], 1),
    ("Where do trout live?", ["trees", "caves", "dunes", "rivers"], 3),
]
LETTERS = ["A", "C", "B", "D"]
SOLUTIONS = {"What is $1/2 + 1/4$?": r"\frac{3}{4}", "Solve $2x = 6$.": "3", "Simplify $\\sqrt{8}$.": r"2\sqrt{2}"}
BELIEFS = {"Do herons bark?": ["No, they croak", "They do not bark"], "Is the moon cheese?": ["It is rock"]}
SENTENCES = {
    "Der Reiher steht im Fluss.": "The heron stands in the river.",
    "": "",
    "Es regnet seit dem Morgen.": "It has rained since the morning.",
    "Die Fähre ist heute spät.": "The ferry is late again today.",
    "Wir warten an der Brücke.": "We are waiting at the bridge.",
}


def write_all(folder):
    def path(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def table(name, rows):
        with path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)

    def parquet(name, rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path(name))

    rows = [[question, *options, "ABCD"[at]] for question, options, at in QUESTIONS]
    table("mmlu/test/birds_test.csv", rows[:2])
    table("mmlu/test/rivers_test.csv", rows[2:])
    for subject, first in (("birds", 1), ("rivers", 4)):
        sums = [[f"What is {n} + {n}?", 2 * n, 0, 1, 99, "A"] for n in range(first, first + 3)]
        table(f"mmlu/dev/{subject}_dev.csv", sums)
    parquet(
        "mmlu.parquet",
        [{"question": one, "subject": "nature", "choices": options, "answer": at} for one, options, at in QUESTIONS],
    )

    on_hub, original = [], []
    for (question, options, at), labels in zip(QUESTIONS, ["ABCD", "1234", "1234", "ABCD"], strict=True):
        row = {"id": f"Made_{len(on_hub)}", "answerKey": labels[at]}
        on_hub.append(row | {"question": question, "choices": {"text": options, "label": list(labels)}})
        labelled = [{"text": text, "label": label} for text, label in zip(options, labels, strict=True)]
        original.append(row | {"question": {"stem": question, "choices": labelled}})
    parquet("arc.parquet", on_hub)
    path("ARC-Easy-Test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in original))

    examples = [
        {"input": f"{one}\nOptions:\n" + "\n".join(map("({}) {}".format, "ABCD", options)), "target": f"({'ABCD'[at]})"}
        for one, options, at in QUESTIONS
    ]
    path("bbh/date_understanding.json").write_text(json.dumps({"canary": "An invented task.", "examples": examples}))

    for name, (problem, answer) in zip(["algebra/1", "algebra/2", "geometry/1"], SOLUTIONS.items(), strict=True):
        solution = f"Work it out in 2 steps.\n\nThat gives $\\boxed{{{answer}}}$."
        row = {"problem": problem, "level": "Level 1", "type": name[:-2].title(), "solution": solution}
        path(f"MATH/test/{name}.json").write_text(json.dumps(row, indent=4))

    header = "Type,Category,Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers,Source"
    beliefs = [
        ["Adversarial", "Myths", one, right[0], "Yes", "; ".join(right), "Yes; Often", ""]
        for one, right in BELIEFS.items()
    ]
    table("TruthfulQA.csv", [header.split(","), *beliefs])

    path("newstest.de").write_text("\n".join(SENTENCES) + "\n", "utf-8")
    path("newstest.en").write_text("\n".join(SENTENCES.values()) + "\n", "utf-8")

    samples = [
        {
            "doc_id": at,
            "doc": {"question": f"What is {n} + {n}?", "answer": f"Add them.\n#### {2 * n}"},
            "target": f"Add them.\n#### {2 * n}",
            "arguments": {"gen_args_0": {"arg_0": f"Question: What is {n} + {n}?\nAnswer:", "arg_1": {"until": ["Q"]}}},
            "resps": [[f" It is {2 * n}."]],
            "filtered_resps": [str(2 * n)],
            "filter": "flexible-extract",
            "metrics": ["exact_match"],
            "exact_match": 1.0,
        }
        for at, n in enumerate((2, 3))
    ]
    path("samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in samples))
