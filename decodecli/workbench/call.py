"""What `generate` and `score` return."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any

from decodecli.records.output import Output
from decodecli.workbench.partial import Partial
from decodecli.workbench.stream import Stream


class Call(Generator[Output, None, None]):
    """A generator of outputs, which runs the model as it is read.

    A program that serves many at once can instead `poll` each, and call `Workbench.step` itself.
    """

    def __init__(self, stream: Stream) -> None:
        # The generator alone owns the stream, so a call that is over keeps no model in memory.
        self._stream = weakref.ref(stream)
        self._outputs = stream.outputs()

    def send(self, value: None) -> Output:
        return self._outputs.send(value)

    def throw(self, *error: Any) -> Output:
        return self._outputs.throw(*error)

    def close(self) -> None:
        """Cancel what is left of it. Other calls go on."""
        stream = self._stream()
        self._outputs.close()
        if stream is not None:
            stream.cancel()

    def poll(self) -> list[Output]:
        """The outputs that have become ready, in order. It never runs the model."""
        stream = self._stream()
        return [] if stream is None else stream.poll()

    def partials(self) -> Iterator[Partial]:
        """The outputs that have been begun, and not yet given out."""
        stream = self._stream()
        return iter(()) if stream is None else stream.partials()

    @property
    def ended(self) -> bool:
        """Whether `poll` has given out everything."""
        stream = self._stream()
        return stream is None or stream.ended
