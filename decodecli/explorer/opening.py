"""A session to start with: from a prompt and profiles, or from saved records."""

from collections.abc import Sequence
from dataclasses import replace

from decodecli import Output
from decodecli.explorer import turning
from decodecli.explorer.changes import seeded
from decodecli.explorer.line import Line
from decodecli.explorer.recipes import Maker, Question, Start
from decodecli.explorer.session import EXPLAINED, Session, unused
from decodecli.profiles.profile import Profile


def from_prompt(maker: Maker, text: str, profiles: Sequence[Profile], seed: int) -> Session:
    """Several profiles are all pinned. Those that draw, and have no seed, get `seed`."""
    question = Question("1", text)
    recipes = [Start(profile.name, seeded(turning.in_effect(profile), seed), question) for profile in profiles]
    lines = [Line(maker.try_out(recipe), recipe) for recipe in recipes]
    return Session(maker, lines, lines[0], lines if len(lines) > 1 else ())


def from_records(maker: Maker, outputs: Sequence[Output], first: Output, step: int) -> Session:
    """`first` is among the outputs, and opens at that step."""
    names: dict[tuple[str, int], list[str]] = {}
    lines = []
    for output in outputs:
        taken = names.setdefault((output.id, output.index), [])
        taken.append(unused(output.profile, taken))  # Files that were joined may repeat a key.
        lines.append(Line(replace(output, profile=taken[-1])))
        if output is first:
            current = lines[-1]
    current.cursor = step
    if first.tokens:
        current.explanations[step] = maker.bench.explain(current.output, step, alternatives=EXPLAINED)
    return Session(maker, lines, current)
