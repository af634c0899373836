"""One part of a job that is split across processes."""

import re
from typing import NamedTuple

from decodecli.errors import DecodeError


class Shard(NamedTuple):
    """Every n-th prompt. Job arrays count from 0 or from 1, so shard 0 is shard n and either way covers all."""

    number: int
    of: int

    @staticmethod
    def parse(text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[2]) < max(int(match[1]), 1):
            raise DecodeError(f"--shard {text}: expected I/N with I at most N, such as 1/4")
        return Shard(int(match[1]), int(match[2]))

    def holds(self, position: int) -> bool:
        return (position - self.number) % self.of == 0


WHOLE = Shard(1, 1)
