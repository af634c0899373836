"""Pieces that the views share. Cells are always `Text`, never `str`, which rich would read as markup."""

from decodecli.render.parts.colours import SCALES, has_colour, legend, probability_style, token_style
from decodecli.render.parts.figures import counted, facts, number, percent, seconds
from decodecli.render.parts.heading import prompt_as_text, prompt_of, prompt_text, runtime_line
from decodecli.render.parts.outputs import by_profile, mean_logprob, output_facts, output_names, parting, seed_fact
from decodecli.render.parts.running_text import in_running_text, output_text
from decodecli.render.parts.tables import add_row, table, table_of
from decodecli.render.parts.view import View

__all__ = [
    "SCALES",
    "View",
    "add_row",
    "by_profile",
    "counted",
    "facts",
    "has_colour",
    "in_running_text",
    "legend",
    "mean_logprob",
    "number",
    "output_facts",
    "output_names",
    "output_text",
    "parting",
    "percent",
    "probability_style",
    "prompt_as_text",
    "prompt_of",
    "prompt_text",
    "runtime_line",
    "seconds",
    "seed_fact",
    "table",
    "table_of",
    "token_style",
]
