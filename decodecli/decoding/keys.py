"""How a stage or a strategy declares its profile keys, and the values that it records."""

from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict


class Column(NamedTuple):
    """How tables and reports present a recorded value: a token's term, or a field from `Method.summary`."""

    title: str | None  # None keeps the value out of tables.
    meaning: str = ""  # A few words for the table's legend.
    better: Literal["higher", "lower"] | None = None  # A field needs a direction before `tune` can rank by it.
    percent_of: str | None = None  # Another field. This one is then shown as a percentage of that one.
    bold: bool = False  # Tokens for which this term is true are printed in bold.
    varies: bool = False  # The term can differ between equal runs, so `explain` takes it from the record.


class Keys(BaseModel):
    """A group of profile keys. Validation, the JSON Schema, `--help` and the docs all come from its fields."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    record_columns: ClassVar[Mapping[str, Column]] = {}  # By the name of the term or field. An entry is optional.
