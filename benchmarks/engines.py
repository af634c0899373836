"""The engines under test. Each runs in its own process, so that they share no memory or threads."""

import os
import tempfile
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from benchmarks.workload import BEAMS, NEW_TOKENS, SAMPLES, TRANSLATION_TOKENS

Measures = dict[str, Any]


class Ours:
    def __init__(self, model: str) -> None:
        from decodecli import Workbench

        # The other engines cache nothing between calls, so the prefix cache is off.
        self.bench = Workbench(model, device="cpu", cache_size=0)
        self.runner: Any = self.bench._model.runner
        self.step_seconds: list[float] = []
        forward = self.runner.forward

        def timed(inputs: Sequence[Any]) -> Any:
            started = perf_counter()
            outputs = forward(inputs)
            self.step_seconds.append(perf_counter() - started)
            return outputs

        vars(self.runner)["forward"] = timed

    def run(self, case: str, ids: list[int]) -> Measures:
        from decodecli.profiles.files import MAIN_SIX

        profiles = {"greedy": ["greedy"], "beam": ["beam"], "samples": [f"top_p,num_return_sequences={SAMPLES}"]}
        self.step_seconds = []
        before = self.bench.usage
        lengths: dict[str, Any] = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        records = [one.to_dict() for one in self.bench.generate([ids], profiles.get(case, MAIN_SIX), seed=0, **lengths)]
        _prefill, *steps = self.step_seconds
        return {
            "tokens": [record["token_ids"] for record in records],
            "rows": (self.bench.usage.since(before).rows - 1) / len(steps),
            "forward": sum(self.step_seconds),
            "step": sum(steps) / len(steps),
        }

    def prefill(self, ids: list[int]) -> Measures:
        return {"tokens": [output.token_ids for output in self.bench.generate([ids], "greedy", max_new_tokens=1)]}

    def translate(self, sentences: list[str]) -> Measures:
        outputs = self.bench.generate(
            sentences, {"strategy": "beam", "num_beams": BEAMS, "max_new_tokens": TRANSLATION_TOKENS}
        )
        return {"texts": [output.to_dict()["text"] for output in outputs]}

    def score_seconds(self, ids: list[int]) -> Measures:
        """The time to compute one token's scores: log-probability, entropy, rank, tokens kept and alternatives."""
        from decodecli.decoding.options import Options
        from decodecli.models.logits import Logits
        from decodecli.models.runners.contract import ForwardInput

        [output] = self.runner.forward([ForwardInput(tuple(ids))])
        started = perf_counter()
        for _ in range(200):
            logits = Logits(output.logits[0].values)
            raw = Options.of(logits)
            _ = logits.likeliest(3), raw.rank(0), raw.kept, raw.remove([0]).logprob(1)
        return {"seconds_per_token": (perf_counter() - started) / 200}

    def peak_kv_slots(self, ids: list[int]) -> Measures:
        """The most KV cache slots in use while several samples of one prompt are generated."""
        in_use: list[int] = []
        profile = {"strategy": "top_p", "top_p": 0.9, "num_return_sequences": SAMPLES, "min_new_tokens": NEW_TOKENS}
        list(self.bench.generate([ids], profile, seed=0, watch=lambda _: in_use.append(self.runner.pool.in_use)))
        return {"slots": max(in_use)}


class Transformers:
    def __init__(self, model: str) -> None:
        import torch
        import transformers

        kind = transformers.AutoModelForSeq2SeqLM if "t5" in model else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def run(self, case: str, ids: list[int]) -> Measures:
        import torch

        top_k = {"do_sample": True, "top_k": 40}
        top_p = {"do_sample": True, "top_k": 0, "top_p": 0.9}
        beam = {"num_beams": BEAMS}
        cases: dict[str, list[dict[str, Any]]] = {
            "greedy": [{}],
            "beam": [beam],
            "samples": [{**top_p, "num_return_sequences": SAMPLES}],
            "six": [{}, top_k, top_p, beam, beam, top_p],  # The last two stand in for contrastive and stratified.
        }
        prompt = torch.tensor([ids])
        tokens = []
        for settings in cases[case]:
            result = self.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
                return_dict_in_generate=True,
                output_scores=True,
                **settings,
            )
            tokens += result.sequences[:, len(ids) :].tolist()
        return {"tokens": tokens}

    def translate(self, sentences: list[str]) -> Measures:
        batch = self.tokenizer(sentences, padding=True, return_tensors="pt")
        result = self.model.generate(
            **batch,
            num_beams=BEAMS,
            max_new_tokens=TRANSLATION_TOKENS,
            return_dict_in_generate=True,
            output_scores=True,
        )
        texts = self.tokenizer.batch_decode(
            result.sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return {"texts": texts}

    def bandwidth(self) -> Measures:
        """The machine's memory bandwidth, from the fastest of several sums over a gigabyte."""
        import torch

        block = torch.ones(1 << 28)
        best = float("inf")
        for _ in range(10):
            started = perf_counter()
            block.sum()
            best = min(best, perf_counter() - started)
        return {"bytes_per_second": block.nbytes / best}


class CTranslate2:
    def __init__(self, model: str) -> None:
        import multiprocessing

        import ctranslate2
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        with tempfile.TemporaryDirectory() as folder:
            converter = multiprocessing.get_context("spawn").Process(target=_convert, args=(model, folder))
            converter.start()
            converter.join()
            threads = int(os.environ["OMP_NUM_THREADS"])
            kind = ctranslate2.Translator if "t5" in model else ctranslate2.Generator
            self.generator = kind(folder, compute_type="float32", intra_threads=threads)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))

    def run(self, case: str, ids: list[int]) -> Measures:
        cases: dict[str, dict[str, Any]] = {
            "greedy": {},
            "beam": {"beam_size": BEAMS},
            "samples": {"sampling_topk": 0, "sampling_topp": 0.9, "num_hypotheses": SAMPLES},
        }
        [result] = self.generator.generate_batch(
            [[self.tokenizer.id_to_token(token) for token in ids]],
            min_length=NEW_TOKENS,
            max_length=NEW_TOKENS,
            include_prompt_in_result=False,  # Otherwise the prompt is prefilled one token at a time.
            return_scores=True,
            **cases[case],
        )
        return {"tokens": result.sequences_ids}

    def translate(self, sentences: list[str]) -> Measures:
        sources = [self.tokenizer.encode(sentence).tokens for sentence in sentences]
        results = self.generator.translate_batch(
            sources, beam_size=BEAMS, max_decoding_length=TRANSLATION_TOKENS, return_scores=True
        )
        vocabulary = self.tokenizer.get_vocab()
        ids = [[vocabulary[token] for token in result.hypotheses[0]] for result in results]
        return {"texts": self.tokenizer.decode_batch(ids)}


def _convert(model: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model).convert(folder, quantization="float32", force=True)
