"""Keeping transformers' warnings and progress bars out of our output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers only inside the block, so that a program that imports us keeps its own settings."""
    from transformers.utils import logging as settings

    verbosity, bars = settings.get_verbosity(), settings._tqdm_active
    settings.set_verbosity(logging.CRITICAL)
    settings._tqdm_active = False  # `disable_progress_bar` would switch off the Hub's download bars too.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        settings.set_verbosity(verbosity)
        settings._tqdm_active = bars
