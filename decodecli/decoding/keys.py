"""How a stage or a strategy declares its profile keys."""

from pydantic import BaseModel, ConfigDict


class Keys(BaseModel):
    """Validation, the JSON Schema, `--help` and the docs' key table all come from these fields."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
