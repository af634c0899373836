"""`decode diff` against generating its tokens in one batch, and its peak memory as `--tokens` grows."""

import json
import math
import tempfile
from pathlib import Path

from benchmarks.llama_cpp import convert, quantized
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import whole_process
from benchmarks.workload import MODELS, NEW_TOKENS
from decodecli.diffing.compare import DEFAULT_TOKENS
from decodecli.diffing.prompts import CHATS
from decodecli.models.checkpoint import Checkpoint

QUANTIZATIONS = ("Q8_0", "Q4_K_M")


def against_generating(rounds: int) -> None:
    """Both are whole commands. `run` gets the built-in prompts, and writes as many tokens as `diff` compares."""
    model = MODELS["smollm2"]
    print(f"### decode diff of {model}, on {DEFAULT_TOKENS:,} tokens\n")
    with tempfile.TemporaryDirectory() as folder:
        original, prompts = Path(folder, "F16.gguf"), Path(folder, "prompts.jsonl")
        convert(Checkpoint.find(model), original)
        chats = list(CHATS.values())[: math.ceil(DEFAULT_TOKENS / NEW_TOKENS)]
        prompts.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
        length = DEFAULT_TOKENS // len(chats)
        run = ["-m", "decodecli", "run", "-m", model, "--prompts", str(prompts), "-p", "top_p", "--seed", "0"]
        run += ["--max-new-tokens", str(length), "--set", f"min_new_tokens={length}"]
        rows = []
        for kind in QUANTIZATIONS:
            diff = ["-m", "decodecli", "diff", model, str(quantized(original, kind))]
            runs, diffs = zip(*((whole_process(*run), whole_process(*diff)) for _ in range(rounds)), strict=True)
            longer = whole_process(*diff, "--tokens", str(4 * DEFAULT_TOKENS))
            times = f"{median_of(runs):.1f} s", f"{median_of(diffs):.1f} s", f"{ratio(diffs, runs):.2f}"
            rows.append([kind, *times, *(f"{median_of(one, 'memory') / 1e6:,.0f} MB" for one in (diffs, [longer]))])
    table(["", "generating in one batch", "diff", "ratio", "peak memory", "with 4 times the tokens"], rows)
