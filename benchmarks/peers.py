"""Compares decode with other engines. In each round, the engines take turns on the same prompt."""

import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import workload
from benchmarks.engines import CTranslate2, Measures, Ours, Transformers
from benchmarks.llama_cpp import LlamaCpp, convert
from benchmarks.tables import median_of, ratio, table, time_and_ratio
from benchmarks.worker import Worker, whole_process
from benchmarks.workload import MODELS
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.fingerprint import read_header

CASES = {"greedy": "greedy", "beam": "beam 4", "samples": "16 top-p samples", "six": "six strategies"}
SCRIPT = """
import sys, torch, transformers as t
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[1])
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), min_new_tokens=32, max_new_tokens=32)
print(tokenizer.decode(ids[0]))
"""


def decoding(model: str, rounds: int) -> None:
    folder = Checkpoint.find(model).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    workers = {engine.__name__: Worker(engine, model) for engine in (Ours, CTranslate2, Transformers)}

    def prompt(seed: int, length: int = workload.PROMPT_TOKENS) -> list[int]:
        return list(tokenizer.encode(workload.passage(seed, length)).ids[:length])

    for worker in workers.values():
        worker.call("run", "greedy", prompt(-1))
    runs: dict[tuple[str, str], list[Measures]] = {}
    for seed, case in enumerate(list(CASES) * rounds, 2):
        for name, worker in workers.items():
            if (name, case) != ("CTranslate2", "six"):
                result = worker.call("run", case, prompt(seed))
                assert {len(tokens) for tokens in result["tokens"]} == {workload.NEW_TOKENS}, (name, case)
                runs.setdefault((name, case), []).append(result)

    scores = workers["Ours"].call("score_seconds", prompt(0))["seconds_per_token"]
    rows = []
    for case, title in CASES.items():
        ours = runs["Ours", case]
        peers = [time_and_ratio(runs.get((name, case)), ours) for name in ("CTranslate2", "Transformers")]
        outside = 1 - median_of(ours, "forward") / median_of(ours)
        shares = [f"{scores * median_of(ours, 'rows') / median_of(ours, 'step'):.1%}", f"{outside:.0%}"]
        rows.append([title, f"{median_of(ours):.2f} s", *peers, f"{median_of(ours, 'rows'):.1f}", *shares])
    print(f"### {model}\n")
    table(["", "decode", "CTranslate2", "transformers", "rows per step", "cost of scores", "outside the model"], rows)

    pairs = [
        pair for case in ("greedy", "beam") for pair in zip(runs["Ours", case], runs["Transformers", case], strict=True)
    ]
    bandwidth = workers["Transformers"].call("bandwidth")["bytes_per_second"]
    reached = weight_bytes(model) / median_of(runs["Ours", "greedy"], "step")
    memory = ", ".join(f"{name} {runs[name, 'samples'][-1]['memory'] / 1e6:,.0f} MB" for name in workers)
    same = sum(a["tokens"] == b["tokens"] for a, b in pairs)
    speed = f"{reached / 1e9:.1f} GB/s"
    print(f"- Six strategies take {ratio(runs['Ours', 'six'], runs['Ours', 'greedy']):.2f} times as long as greedy.")
    print(f"- Greedy and beam gave transformers' tokens in {same} of {len(pairs)} runs.")
    print(f"- Greedy loads weights at {speed}, {reached / bandwidth:.0%} of torch.sum's {bandwidth / 1e9:.1f} GB/s.")
    print(f"- Peak memory: {memory.replace('Ours', 'decode').replace('Transformers', 'transformers')}.")
    slots = workers["Ours"].call("peak_kv_slots", prompt(1, 900))["slots"]
    print(f"- 16 samples of a 900-token prompt use {slots:,} KV cache slots, or 15,408 without sharing.\n", flush=True)
    for worker in workers.values():
        worker.close()


def against_llama_cpp(model: str, rounds: int) -> None:
    checkpoint = Checkpoint.find(model)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    with tempfile.TemporaryDirectory() as folder:
        convert(checkpoint, Path(folder, "F16.gguf"))
        ours, theirs = Worker(Ours, model), Worker(LlamaCpp, str(Path(folder, "F16.gguf")))

    def prompts(length: int) -> list[list[int]]:
        return [tokenizer.encode(workload.passage(seed, length)).ids[:length] for seed in range(rounds)]

    def row(title: str, length: int, *call: str) -> list[str]:
        pairs = [(ours.call(*call, prompt), theirs.call(*call, prompt)) for prompt in prompts(length)]
        own, other = zip(*pairs, strict=True)
        same = sum(one["tokens"] == two["tokens"] for one, two in pairs)
        return [title, f"{median_of(own):.2f} s", time_and_ratio(other, own), f"{same} of {rounds}"]

    for worker in (ours, theirs):
        worker.call("prefill", prompts(workload.PROMPT_TOKENS)[0])
    rows = [
        row("greedy", workload.PROMPT_TOKENS, "run", "greedy"),
        row(f"a prefill of {workload.LONG_PROMPT_TOKENS:,} tokens", workload.LONG_PROMPT_TOKENS, "prefill"),
    ]
    six = [ours.call("run", "six", prompt) for prompt in prompts(workload.PROMPT_TOKENS)]
    rows.append([CASES["six"], f"{median_of(six):.2f} s", "", ""])
    print(f"### {model}\n")
    table(["", "decode", "llama.cpp", "rounds with the same tokens"], rows)
    for worker in (ours, theirs):
        worker.close()


def weight_bytes(model: str) -> int:
    """The bytes of weights that one forward pass loads: every tensor but GPT-2's position table and stored masks.

    Both models tie their LM head to the embeddings, so the whole embedding table counts.
    """
    _, entries = read_header(Checkpoint.find(model).folder / "model.safetensors")
    spans = (one["data_offsets"] for name, one in entries.items() if not name.endswith((".attn.bias", "wpe.weight")))
    return sum(end - start for start, end in spans)


def translation(prompts_file: Path | None, rounds: int) -> None:
    workers = [Worker(engine, "google-t5/t5-small") for engine in (Ours, CTranslate2, Transformers)]
    for worker in workers:
        worker.call("translate", workload.translations(-1, prompts_file)[:1])
    rows = []
    for count in (1, 32):
        sentences = [workload.translations(seed, prompts_file)[:count] for seed in range(rounds)]
        results = [[worker.call("translate", some) for worker in workers] for some in sentences]
        ours, ctranslate, transformers = zip(*results, strict=True)
        pairs = zip(ours, transformers, strict=True)
        same = [a == b for one, other in pairs for a, b in zip(one["texts"], other["texts"], strict=True)]
        times = [f"{median_of(ours):.2f} s", time_and_ratio(ctranslate, ours), time_and_ratio(transformers, ours)]
        rows.append([str(count), *times, f"{sum(same)} of {len(same)}"])
    print("### t5-small, beam 4\n")
    table(["sentences", "decode", "CTranslate2", "transformers", "same text as transformers"], rows)
    for worker in workers:
        worker.close()


def start_up(rounds: int) -> None:
    rows = []
    for model in MODELS.values():
        ours = []
        theirs = []
        for text in (workload.passage(seed, 1) for seed in range(rounds)):
            flags = "--no-chat", "--max-new-tokens", "32", "--set", "min_new_tokens=32", "--device", "cpu"
            ours.append(whole_process("-m", "decodecli", "run", text, "-m", model, *flags))
            theirs.append(whole_process("-c", SCRIPT, model, text))
        cells = [f"{median_of(one):.2f} s, {median_of(one, 'memory') / 1e6:,.0f} MB" for one in (ours, theirs)]
        rows.append([model, *cells, f"{ratio(ours, theirs):.2f}"])
    print("### A whole command that generates 32 tokens\n")
    table(["", "decode", "transformers script", "ratio of times"], rows)
