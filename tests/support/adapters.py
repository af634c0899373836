"""Random adapters on the tiny models, as peft builds and saves them."""

import warnings

import peft
import pytest
import torch
import transformers

from tests.support import tiny

PROMPT = [4, 9, 17, 30]


def fresh(family, **more):
    """A new model that the test may modify, loaded as a user would load it."""
    causal = not tiny.reference(family).config.is_encoder_decoder
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    return auto.from_pretrained(tiny.folder(family), **more)


def adapted(family, config=None, *, base=None, seed=0, **keys):
    base = base or fresh(family)
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    config = config or peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": task, **keys})
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, config)
    # A new adapter changes nothing, so without noise a test could not tell if it was ignored.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
    return model.eval()


def saved(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


def assert_same_tokens(bench, model):
    """Check greedy's tokens and log-probabilities against the model's own `generate`, and return the runtime."""
    [output] = bench.generate([PROMPT], max_new_tokens=6)
    ids = torch.tensor([PROMPT])
    own = model.generate(
        input_ids=ids,
        max_new_tokens=6,
        do_sample=False,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.token_ids == own.sequences[0, -len(own.logits) :].tolist()
    expected = [logits[0].log_softmax(-1).max().item() for logits in own.logits]
    assert [token.logprob for token in output.tokens] == pytest.approx(expected, abs=1e-4)
    return output.runtime
