"""A private copy of a job's prompts, so that their files may change or go while it runs."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator

from decodecli.errors import RunError
from decodecli.prompts.prompt import Prompt

_IN_MEMORY = 16 << 20  # bytes; more goes to a temporary file that has no name


class Spool:
    """Filled once, and then read any number of times, also in turn."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - it lives as long as the spool
        self._count = 0
        weakref.finalize(self, self._file.close)

    def add(self, prompt: Prompt) -> None:
        try:
            pickle.dump(prompt, self._file)
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot keep a copy of the prompts: {error.strerror}; make room, or set TMPDIR") from None
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)
            prompt = pickle.load(self._file)
            offset = self._file.tell()
            yield prompt
