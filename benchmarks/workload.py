"""The benchmarks' models and prompts. Each round has new prompts, and every engine gets the same ones."""

import json
import random
import re
from pathlib import Path

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

PROMPT_TOKENS = 128
LONG_PROMPT_TOKENS = 1000
NEW_TOKENS = 64
TRANSLATION_TOKENS = 48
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


def translations(seed: int, prompts_file: Path | None) -> list[str]:
    """32 sentences of 8 to 23 words, from the references in a JSON Lines file or else made up."""
    rng = random.Random(seed)
    if prompts_file:
        texts = (json.loads(line)["reference"] for line in prompts_file.read_text("utf-8").splitlines())
        # A text's first and last sentences may be incomplete.
        sentences = [sentence for text in texts for sentence in re.split(r"(?<=[.!?])\s+", text)[1:-1]]
    else:
        sentences = [_sentence(rng, rng.randrange(4)) for _ in range(200)]
    suitable = [sentence for sentence in sentences if 8 <= len(sentence.split()) <= 23]
    return [f"translate English to German: {sentence}" for sentence in rng.sample(suitable, 32)]
