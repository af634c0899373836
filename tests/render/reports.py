"""Records for the tests of figures, pages and LaTeX."""

import json
import random

LONG = "careful_chain_of_thought_sampler"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
BASELINE = f"{LONG},top_p=0.5,temperature=0.7,model=SmolLM2-135M-Instruct"


def cell(name, words=5, logprob=-2.0, **more):
    """Three records with about this many words, and this mean log-probability. The name gives the settings."""
    profile, *overrides = name.split(",")
    settings = {"strategy": profile} | {key: json.loads(value) for key, value in (one.split("=") for one in overrides)}
    return [
        {"id": at, "profile": name, "text": " ".join(f"w{n}" for n in range(words + at)), "settings": settings}
        | {"token_ids": [1, 2], "logprob": 2 * (logprob + at / 10), **more}
        for at in (-1, 0, 1)
    ]


def samplers(**more):
    """Three swept samplers, not in the order of their keys, and a lone cell. Words grow with each key."""
    names = {"top_p,top_p=0.9": 9, "greedy": 2, "top_p,top_p=0.5": 5, "top_p,top_p=0.95": 11}
    names |= {
        "top_k,top_k=20": 8,
        "top_k,top_k=0": 12,
        "top_k,top_k=5": 4,
        "min_p,min_p=0.1": 6,
        "min_p,min_p=0.02": 10,
    }
    return [record for name, words in names.items() for record in cell(name, words, -words / 3, **more)]


def crowded(prompt="Sum?"):
    """A graded study with long names, two models, two swept keys, long prompts and long values of `topic`."""
    rng = random.Random(0)
    return [
        {
            "id": f"question-{at}",
            "profile": f"{LONG},top_p={top_p},temperature={temperature}",
            "model": model,
            "settings": {"top_p": top_p, "temperature": temperature},
            "prompt": f"{prompt} {'and so on ' * at}https://example.org/{'x' * 60}",
            "text": f"{'we think ' * rng.randint(1, 9)}the answer is {rng.choice([7, 7, -3])}",
            "reference": 7,
            "token_ids": [7] * rng.randint(5, 200),
            "logprob": -30 * rng.random(),
            "finish_reason": rng.choice(["eos", "eos", "length"]),
            "timing": {"rows": rng.randint(5, 200), "decode_seconds": 0.1 + rng.random()},
            "fields": {"topic": f"high_school_government_and_politics_{at % 6}"},
        }
        for model in MODELS
        for top_p in (0.5, 0.95)
        for temperature in (0.7, 1.3)
        for at in range(12)
    ]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
