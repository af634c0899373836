"""The order in which a forward pass returns rows of logits, and the early exits that belong to them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.contract import ForwardInput


def whole_rows(inputs: Sequence[ForwardInput]) -> list[bool]:
    """For each row of logits, whether all of it is wanted on the host."""
    return [seq.spec.whole_row for seq in inputs for _ in seq.logits_at]


def wanted_exits(inputs: Sequence[ForwardInput]) -> Iterator[tuple[int, int]]:
    """The row of logits and the layer of each early exit."""
    specs = (seq.spec for seq in inputs for _ in seq.logits_at)
    return ((row, layer) for row, spec in enumerate(specs) for layer in spec.exits)


def logits_by_input(inputs: Sequence[ForwardInput], rows: Sequence[Logits], exits: Floats | None) -> list[list[Logits]]:
    """Group the rows by input, and give each its early exits. `exits` is [wanted exits, vocabulary]."""
    if exits is not None:
        for (row, layer), values in zip(wanted_exits(inputs), exits, strict=True):
            # The values are copied, because a view would keep the whole pass's array in memory.
            rows[row].exits = {**rows[row].exits, layer: values.copy()}
    remaining = iter(rows)
    return [list(islice(remaining, len(seq.logits_at))) for seq in inputs]
