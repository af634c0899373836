"""The limits on how far a compressed input may expand, so that a tiny file cannot take unbounded time or memory."""

from typing import NamedTuple

from decodecli.errors import InputError


class Limit(NamedTuple):
    """A limit that grows with the compressed size, so that an ordinary file of any size stays under it."""

    unit: str
    base: int
    per_byte: int

    def check(self, amount: int, compressed: int, name: str, fix: str) -> None:
        if amount > self.base + self.per_byte * compressed:
            limit = f"{self.base:,} {self.unit} plus {self.per_byte:,} for each compressed byte"
            raise InputError(f"{name} expands past the limit of {limit}", f"if it really holds that much, {fix}")


# gzip shrinks a long passage that every line repeats by up to about 200 times, and a run of one byte by 1,000.
GZIP_BYTES = Limit("bytes", 8 << 20, 300)
GZIP_LINES = Limit("lines", 1_000_000, 10)
# Parquet stores a repeated cell only once, so a column of one long system prompt expands much further.
PARQUET_BYTES = Limit("bytes", 256 << 20, 1000)
PARQUET_ROWS = GZIP_LINES._replace(unit="rows")
