"""A call feeds its jobs to the engine as there is room for them, and returns their results in the order asked."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from decodecli.decoding.job import Job
from decodecli.engine.engine import Engine
from decodecli.errors import StepError
from decodecli.workbench.partial import Partial, Watcher
from decodecli.workbench.request import Request

T = TypeVar("T")

MAX_BACKLOG = 1024  # The most submissions whose results may wait behind a slow one.


class Submission(NamedTuple, Generic[T]):
    """Jobs whose results are returned together: usually one job, or all the candidates that `select` ranks."""

    request: Request
    jobs: Sequence[Job]
    results: Callable[[], Iterable[T]]  # This is called once all the jobs have ended.

    @property
    def ended(self) -> bool:
        return all(job.ended for job in reversed(self.jobs))  # The last job is the likeliest to be running still.

    @property
    def exception(self) -> Exception | None:
        """An unexpected exception, such as a bug in a plug-in. A `StepError` goes into the job's record instead."""
        return next((job.error for job in self.jobs if not isinstance(job.error, StepError | None)), None)


class Call(Generator[T, None, None]):
    """A generator of results, which runs the model as it is read.

    Calls on one workbench share the batch equally, so reading any of them advances all of them. A program that serves
    many calls at once can instead `poll` each one, and call `Workbench.step` itself. A dropped call is cancelled.
    """

    def __init__(
        self,
        engine: Engine,
        groups: Iterable[Iterable[Submission[T]]],
        has_next_group: Callable[[], bool],
        watch: Watcher | None = None,
    ) -> None:
        """Each group holds one prompt's submissions.

        The next group is taken while earlier ones are still running only if `has_next_group` says that it is available
        now. That keeps a pipe which is waiting for input from blocking the engine.
        """
        self._submitted: deque[Submission[T]] = deque()
        self._engine: Engine | None = engine  # This becomes None at the end, so that the model can be freed.
        self._groups: Iterator[Iterable[Submission[T]]] | None = iter(groups)
        self._group: Iterator[Submission[T]] = iter(())
        self._has_next_group = has_next_group
        self._watch = watch
        self._owner = object()  # This is not the call itself, so that a call which is dropped can be collected.
        self._has_started = False
        self._ready: deque[T] = deque()
        self._exception: Exception | None = None  # This is raised after the results that came before it.
        engine.budget.measure()

    def __next__(self) -> T:
        try:
            while not self._ready and (engine := self._engine) and self._submit_more(engine):
                if not self._has_started:
                    self._has_started = True
                elif self._submitted[0].ended:
                    self._collect()
                    continue
                else:
                    engine.step()
                if self._watch:
                    self._watch(self.partials())
        except BaseException as error:
            self.throw(error)
        if self._ready:
            return self._ready.popleft()
        self._finish()
        raise StopIteration

    def send(self, value: None) -> T:
        return next(self)

    def poll(self, enough: float = math.inf) -> list[T]:
        """The results that have become ready, in order. This submits work, but never runs the model.

        Building a long record takes time, so a server can ask this to return once it has `enough` results.
        """
        while self._engine and self._submit_more(self._engine) and self._submitted[0].ended:
            self._collect()
            if len(self._ready) >= enough:
                break
        if not self._ready and not self._submitted:
            self._finish()
        ready = list(self._ready)
        self._ready.clear()
        return ready

    def partials(self) -> Iterator[Partial]:
        """The outputs that have been started, and not yet returned."""
        return (Partial(submission.request, job) for submission in self._submitted for job in submission.jobs)

    @property
    def ended(self) -> bool:
        """Whether `poll` has returned everything."""
        return self._groups is None and not (self._submitted or self._ready or self._exception)

    def close(self) -> None:
        """Cancel the rest of the call. Other calls continue."""
        self._cancel_jobs()
        self._ready.clear()
        self._exception = None

    def throw(self, *error: Any) -> T:
        """Cancel the call, and raise the error. After Ctrl-C, `poll` still returns the outputs that had finished."""
        try:
            return super().throw(*error)
        except KeyboardInterrupt:
            finished = [one for one in self._submitted if one.ended and not one.exception]
            self._cancel_jobs()
            self._ready.extend(result for submission in finished for result in submission.results())
            raise
        except BaseException:
            self.close()
            raise

    def __del__(self) -> None:
        self._cancel_jobs()

    def _submit_more(self, engine: Engine) -> bool:
        """Submit jobs while the engine has room. Returns whether any submission is outstanding."""
        # A job that the prefix cache can answer ends at once and takes no room, so a ready result also stops this loop.
        while not self._submitted or not (
            self._submitted[0].ended or engine.has_queue(self._owner) or len(self._submitted) >= MAX_BACKLOG
        ):
            if (submission := next(self._group, None)) is not None:
                self._submitted.append(submission)
                for job in submission.jobs:
                    job.owner = self._owner
                    engine.submit(job)
            elif not self._take_group(engine):
                break
        return bool(self._submitted)

    def _take_group(self, engine: Engine) -> bool:
        if self._groups is None or (self._submitted and not (engine.has_room(self._owner) and self._has_next_group())):
            return False
        try:
            self._group = iter(next(self._groups))
        except StopIteration:
            self._groups = None
        except Exception as error:  # The caller's iterator of prompts broke. Its earlier prompts are still finished.
            self._groups = None
            self._exception = error
        return self._groups is not None

    def _collect(self) -> None:
        """Move the results of the first submission, which has ended, to the ready queue."""
        if exception := self._submitted[0].exception:
            self._cancel_jobs()
            self._exception = exception
        else:
            self._ready.extend(self._submitted[0].results())
            self._submitted.popleft()

    def _finish(self) -> None:
        exception = self._exception
        self.close()
        if exception:
            raise exception

    def _cancel_jobs(self) -> None:
        if self._engine:
            self._engine.cancel([job for submission in self._submitted for job in submission.jobs])
        self._submitted.clear()
        self._engine = self._groups = self._watch = None
        self._group = iter(())


def call_in_sequence(
    engine: Engine, request: Request, procedure: Generator[Job, None, list[T]], watch: Watcher | None = None
) -> Call[T]:
    """A call for work in which each job depends on the one before it.

    `procedure` yields a job, and is resumed when that job has ended. Its return value is the call's results.
    """

    def groups() -> Iterator[list[Submission[T]]]:
        try:
            while True:
                yield [Submission(request, [next(procedure)], list)]
        except StopIteration as finished:
            yield [Submission(request, [], finished.value.copy)]

    return Call(engine, groups(), lambda: False, watch)
