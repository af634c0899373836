"""Counter-based random numbers: each is a pure function of the seed, prompt, sample, step, stream and token id.

There is no generator state, so neither batching nor the removal of other tokens can change a draw. Only backtracking
does.
The construction is part of the record format: changing it would change every seeded output.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from decodecli.decoding.options import Options
from decodecli.models.arrays import Floats, Ints

Stream = str | bytes | Sequence[int]  # A stream is named by text, or by a hypothesis's tokens (see `Branch.stream`).


class Draws:
    def __init__(
        self, seed: int, prompt_ids: Sequence[int], sample: int, retries: dict[int, int] | None = None
    ) -> None:
        self.retries = retries or {}  # How often backtracking has returned to each step of the current output.
        self._key = hashlib.blake2b(f"{seed};{_comma_separated(prompt_ids)};{sample}".encode(), digest_size=32).digest()

    def retry(self, step: int) -> None:
        """Give this step and all later ones new numbers, because the old ones are known to lead to a rejected text."""
        earlier = {one: count for one, count in self.retries.items() if one < step}
        self.retries = earlier | {step: self.retries.get(step, 0) + 1}

    def uniform(self, step: int, ids: Ints, stream: Stream = "") -> Floats:
        """For each id, a number in (0, 1): the id-th output of SplitMix64, seeded by a hash of the other inputs."""
        retried = b"".join(b";retry %d:%d" % entry for entry in self.retries.items() if entry[0] <= step)
        start = hashlib.blake2b(_label(step, stream) + retried, key=self._key, digest_size=8).digest()
        bits = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits += np.uint64(int.from_bytes(start, "little"))
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(multiplier)
        return open_unit_interval(bits ^ (bits >> np.uint64(31)))

    def number(self, step: int, stream: str) -> float:
        """One number in (0, 1) from a named stream, which is independent of the numbers that choose tokens."""
        return float(self.uniform(step, np.zeros(1, np.int64), stream)[0])

    def perturb(self, options: Options, step: int, stream: Stream = "") -> Options:
        """Add Gumbel noise to the values. The k largest results are then k samples without replacement."""
        options = options.present()
        return options.with_values(options.values - np.log(-np.log(self.uniform(step, options.ids, stream))))

    def choose(self, options: Options, step: int, stream: Stream = "") -> int:
        """Sample one token from the softmax of the options, by the Gumbel-max trick."""
        # At a tiny temperature the values are huge, and would round the noise away unless normalised first.
        return self.perturb(options.normalised(), step, stream).best()


def open_unit_interval(bits: Ints) -> Floats:
    """Map 64 random bits to the midpoint of one of 2**52 bins. That is never 0 or 1, so Gumbel noise stays finite."""
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _label(step: int, stream: Stream) -> bytes:
    if isinstance(stream, str):
        return f"{step};name:{stream}".encode()
    joined = stream if isinstance(stream, bytes) else _comma_separated(stream).encode()
    return b"%d;tokens:%b" % (step, joined)


def extend_stream(joined: bytes, token: int) -> bytes:
    """The name of a hypothesis's stream, given its parent's and its last token."""
    return b"%b,%d" % (joined, token) if joined else b"%d" % token


def _comma_separated(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))
