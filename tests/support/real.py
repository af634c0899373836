from functools import cache

from decodecli import Workbench
from decodecli.models.loading import LoadOptions, load_model

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
BART = "facebook/bart-large-cnn"


@cache
def real_model(name, runner):
    return load_model(name, LoadOptions(device="cpu", dtype="auto", runner=runner))


def real_bench(name, runner="auto", batch_size=None):
    return Workbench(real_model(name, runner), batch_size=batch_size, runner=runner)
