"""The notes and errors of records, on standard error."""

from decodecli import Output
from decodecli.cli.terminal import say
from decodecli.render.parts import counted

_MOST_NOTES = 20


class Notes:
    """Each note is said once, however many records have it."""

    def __init__(self, *, names_profiles: bool) -> None:
        self.failures = 0
        self._names_profiles = names_profiles
        self._said: set[str] = set()
        self._unsaid = 0

    def add(self, output: Output) -> None:
        for note in output.notes:
            if note in self._said:
                continue
            if len(self._said) < _MOST_NOTES:
                self._said.add(note)
                say(note)
            else:
                self._unsaid += 1
        if output.error:
            self.failures += 1
            say(f"{output.profile}: {output.error}" if self._names_profiles else output.error, "error")

    def close(self) -> None:
        if self._unsaid:
            say(f"{counted(self._unsaid, 'more note')} not shown; JSON and CSV records hold them all")
