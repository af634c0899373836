"""Everything that a program may rely on. `python -m tests.surface` prints it."""

import inspect
import re
from pathlib import Path

import typer

import decodecli
import decodecli.plugin
from decodecli.cli.app import app
from decodecli.profiles import catalog, files


def flags(command=None, path="decode"):
    command = command or typer.main.get_command(app)
    for parameter in command.params:
        yield from (f"{path} {name}" for name in (*parameter.opts, *parameter.secondary_opts) if name.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from flags(inner, f"{path} {name}")


def python_names():
    yield from (f"python {name}" for name in decodecli.__all__)
    yield from (
        f"python DecodeError.{name}"
        for name in ("kind", "key", "hint", "describe")
        if hasattr(decodecli.DecodeError(), name)
    )
    for title in ("Workbench", "Output", "Explanation", "Usage", "Partial", "Call", "EngineThread", "Token"):
        owner = getattr(decodecli, title)
        for name in sorted({*vars(owner), *getattr(owner, "__annotations__", ())}):
            if not name.startswith("_") or (owner, name) == (decodecli.Workbench, "__init__"):
                member = getattr(owner, name, None)
                arguments = inspect.signature(member).parameters if inspect.isfunction(member) else ()
                yield f"python {owner.__name__}.{name}"
                yield from (
                    f"python {owner.__name__}.{name}({one})" for one in arguments if one != "self" and one[0] != "_"
                )


def plugin_names():
    for title in decodecli.plugin.__all__:
        yield f"plugin {title}"
    page = (Path(__file__).parents[1] / "docs/plugins.md").read_text("utf-8")
    for title, section in re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL):
        for cell in re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE):
            yield from (f"plugin {title}.{name}" for name in re.findall(r"`(?:Options\.)?(\w+)", cell))


def surface():
    keys = (f"key {key}" for key in catalog.known_keys())
    strategies = (f"strategy {name}" for name in catalog.all_strategies())
    return [
        *flags(),
        *python_names(),
        *plugin_names(),
        *keys,
        *strategies,
        *(f"profile {name}" for name in files.shipped_names()),
    ]


if __name__ == "__main__":
    print("\n".join(surface()))
