"""Random draws as a pure function of seed, prompt, sample number, step, stream and token id.

Nothing is consumed, so neither batching nor the removal of other tokens can shift a draw.
The construction is part of the record format: changing it would change every seeded output.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from decodecli.decoding.options import Options
from decodecli.models.arrays import Floats, Ints

Stream = str | bytes | Sequence[int]  # A name, or a hypothesis's tokens, which may be spelled already.


class Draws:
    def __init__(self, seed: int, prompt_ids: Sequence[int], sample: int) -> None:
        self._key = hashlib.blake2b(f"{seed};{_spell(prompt_ids)};{sample}".encode(), digest_size=32).digest()

    def uniform(self, step: int, ids: Ints, stream: Stream = "") -> Floats:
        """One number in (0, 1) for each id: the id-th output of SplitMix64, seeded by a hash of all the rest."""
        start = hashlib.blake2b(_label(step, stream), key=self._key, digest_size=8).digest()
        bits = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits += np.uint64(int.from_bytes(start, "little"))
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(multiplier)
        return open_unit_interval(bits ^ (bits >> np.uint64(31)))

    def number(self, step: int, stream: str) -> float:
        """An extra draw, apart from the choice of a token."""
        return float(self.uniform(step, np.zeros(1, np.int64), stream)[0])

    def perturb(self, options: Options, step: int, stream: Stream = "") -> Options:
        """Add Gumbel noise: the largest results are then a draw without replacement from the softmax."""
        options = options.present()
        return options.with_values(options.values - np.log(-np.log(self.uniform(step, options.ids, stream))))

    def choose(self, options: Options, step: int) -> int:
        # Normalised first, or at a tiny temperature the values would swallow the noise.
        return self.perturb(options.normalised(), step).best()


def open_unit_interval(bits: Ints) -> Floats:
    """Midpoints of 2**52 bins. Never 0 or 1, so Gumbel noise is always finite."""
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _label(step: int, stream: Stream) -> bytes:
    if isinstance(stream, str):
        return f"{step};name:{stream}".encode()
    spelled = stream if isinstance(stream, bytes) else _spell(stream).encode()
    return b"%d;tokens:%b" % (step, spelled)


def spell_further(spelled: bytes, token: int) -> bytes:
    """A hypothesis's stream, from its parent's."""
    return b"%b,%d" % (spelled, token) if spelled else b"%d" % token


def _spell(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))
