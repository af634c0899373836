"""A few tokens through a model, to prove that a quicker form of it is the same model."""

from typing import Any

import numpy as np
import torch

from decodecli.models.arrays import Floats


def probe_tokens(model: Any) -> tuple[int, ...]:
    """Spread over the vocabulary, with the last token, which is the likeliest to be new."""
    size = model.get_input_embeddings().weight.shape[0]
    return tuple((size - 1) * sixths // 6 for sixths in (1, 4, 6, 2, 5, 3))


def probe_logits(model: Any, tokens: tuple[int, ...]) -> Floats:
    """[tokens, vocabulary]"""
    ids = torch.tensor([tokens], device=model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        output = model(input_ids=ids, **decoder, use_cache=False, return_dict=True)
    logits: Floats = output.logits[0].float().cpu().numpy()
    return logits


def agree(logits: Floats, expected: Floats, dtype: str) -> bool:
    tolerance = 1e-4 if dtype == "float32" else 0.05
    return logits.shape == expected.shape and bool(
        np.abs(logits - expected).max() <= tolerance * np.abs(expected).max()
    )
