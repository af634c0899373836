"""Running inputs of different lengths on a model whose recurrent state would be spoilt by padding."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from decodecli.models.runners.contract import ForwardInput, ForwardOutput

Forward = Callable[[Sequence[ForwardInput]], list[ForwardOutput]]


def forward_in_pieces(forward: Forward, inputs: Sequence[ForwardInput], *, one_at_a_time: bool) -> list[ForwardOutput]:
    """Call `forward` in rounds, in each of which all the inputs that extend a state have the same number of tokens.

    `one_at_a_time` is for models that drop their state when they resume with more than one token.
    """
    pieces: dict[ForwardInput, list[ForwardOutput]] = {seq: [] for seq in inputs}
    if new := [seq for seq in inputs if seq.state is None]:
        for seq, output in zip(new, forward(new), strict=True):
            pieces[seq].append(output)
    left = {seq: len(seq.tokens) for seq in inputs if seq.state is not None}
    while left:
        size = 1 if one_at_a_time else _piece_size(set(left.values()))
        batch = [seq for seq, count in left.items() if count >= size]
        outputs = forward([_next_piece(seq, pieces[seq], left[seq], size) for seq in batch])
        for seq, output in zip(batch, outputs, strict=True):
            pieces[seq].append(output)
            left[seq] -= size
        left = {seq: count for seq, count in left.items() if count}
    return [_joined(pieces[seq]) for seq in inputs]


def _piece_size(lengths: Collection[int]) -> int:
    """Each length gets a round of its own, unless cutting all of them into powers of two takes fewer rounds."""
    longest = max(lengths)
    return longest if len(lengths) <= longest.bit_length() else 1 << (longest.bit_length() - 1)


def _next_piece(seq: ForwardInput, done: list[ForwardOutput], left: int, size: int) -> ForwardInput:
    """The first `size` of the input's last `left` tokens."""
    if size == len(seq.tokens):
        return seq
    state = seq.state
    if done:  # Only the latest state is kept, because each one is large.
        state = done[-1].states[-1]
        done[-1] = replace(done[-1], states=[None] * len(done[-1].states))
    after = left - size
    logits_at = tuple(offset + after for offset in seq.logits_at if -left <= offset < -after)
    return replace(seq, tokens=seq.tokens[-left:][:size], state=state, logits_at=logits_at)


def _joined(pieces: Sequence[ForwardOutput]) -> ForwardOutput:
    if len(pieces) == 1:
        return pieces[0]
    return ForwardOutput(
        [state for piece in pieces for state in piece.states],
        [row for piece in pieces for row in piece.logits],
        {layer: np.concatenate([piece.hidden[layer] for piece in pieces]) for layer in pieces[0].hidden},
    )
