"""How results appear in a notebook. They do not depend on their renderers, which register here."""

from functools import singledispatch


@singledispatch
def as_html(result: object) -> str | None:
    """None tells the notebook to use the plain `repr`."""
    return None


class Shown:
    def _repr_html_(self) -> str | None:
        return as_html(self)
