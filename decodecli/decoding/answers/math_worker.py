"""A process that asks math-verify whether two formulas are equal. Each line of input is one question.

The process is run as a script, so it imports nothing from decodecli.
"""

import contextlib
import json
import logging
import math
import os
import re
import signal
import sys
from functools import lru_cache
from typing import Any

import math_verify

# Without braces around them, math-verify would drop the last letters of 2ab and of a + c as units.
_LAST_VARIABLES = re.compile(r"(?:(?<=[\d}])|(?<=[-+=/] ))(?![cmk]m|[km]g|ml|ft|lb|oz)([a-z]{1,2})\Z")


@lru_cache(maxsize=256)
def _parsed(formula: str) -> Any:
    formula = _LAST_VARIABLES.sub(r"{\1}", formula)
    # The box makes math-verify read the whole formula. It would otherwise fall back on some number inside it.
    whole = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(rf"\boxed{{{formula}}}", whole, extraction_mode="first_match", parsing_timeout=None)


def _equal(answer: str, expected: str) -> bool:
    gold = _parsed(expected)
    # math-verify rounds decimals to six places, at which all very small numbers would be equal.
    places = 6
    with contextlib.suppress(Exception):  # The reference need not be a number.
        places = max(places, 3 - math.floor(math.log10(abs(float(gold[0])))))
    return bool(math_verify.verify(gold, _parsed(answer), float_rounding=places, timeout_seconds=None))


def main() -> None:
    logging.disable()
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    _equal("x + 1", r"\frac{1}{2}")  # The first call is slow.
    replies.write("ready\n")
    for line in sys.stdin:
        answer, expected, seconds = json.loads(line)
        # The timer's signal has no handler, so it ends the process even in the middle of one huge multiplication.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        equal = _equal(answer, expected)
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(f"{json.dumps(equal)}\n")


if __name__ == "__main__":
    main()
