"""Tiny models whose vocabularies differ only by added tokens."""

from functools import cache

import torch
import transformers

from tests.support import tiny
from tests.support.adapters import fresh

ADDED = range(67, 70)  # The ids of new0 to new2.


@cache
def larger(family, *, spare_only=False):
    """The folder of a family's model with three more ids. With `spare_only`, its tokenizer has no tokens for them."""
    folder = tiny.folder(family).with_name(f"{family}-{'padded' if spare_only else 'larger'}")
    model = fresh(family)
    model.resize_token_embeddings(ADDED.stop, mean_resizing=False)
    for seed, table in enumerate((model.get_input_embeddings(), model.get_output_embeddings())):
        noise = torch.randn(table.weight[ADDED].shape, generator=torch.Generator().manual_seed(seed))
        table.weight.data[ADDED] = noise * table.weight.data.std()
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.folder(family))
    tokenizer.add_tokens([] if spare_only else [f"new{number}" for number in range(len(ADDED))])
    tokenizer.save_pretrained(folder)
    return str(folder)
