"""The benchmarks' models and prompts. Each round has new prompts, and every engine gets the same ones."""

import random

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

PROMPT_TOKENS = 128
NEW_TOKENS = 64
SAMPLES = 16
BEAMS = 4

_WHO = ["The ferry pilot", "My neighbour", "A young engineer", "The town clerk", "Her brother", "An old teacher"]
_DID = ["repaired", "described", "sold", "photographed", "could not find", "finally opened", "asked about"]
_WHAT = ["the northern bridge", "a box of letters", "the harbour clock", "two wooden boats", "the village school"]
_WHEN = [
    "yesterday",
    "after the storm",
    "before anyone else was awake",
    "because the council had asked for it",
    "while the rest of the family waited in the rain",
    "although nobody in the valley believed that it would make any difference",
]


def _sentence(rng: random.Random, clauses: int = 1) -> str:
    parts = [rng.choice(_WHO), rng.choice(_DID), rng.choice(_WHAT)]
    return " ".join([*parts, ", and ".join(rng.sample(_WHEN, clauses))]).strip() + "."


def passage(seed: int, sentences: int = 24) -> str:
    rng = random.Random(seed)
    return " ".join(_sentence(rng) for _ in range(sentences))


def translations(seed: int) -> list[str]:
    rng = random.Random(seed)
    return [f"translate English to German: {_sentence(rng, rng.randrange(4))}" for _ in range(32)]
