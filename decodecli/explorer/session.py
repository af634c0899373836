"""The background work that generates, explains and compares the branches in view."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from decodecli import Call, DecodeError, EngineThread, Output, Workbench
from decodecli.errors import StepError, as_flag
from decodecli.explorer import view_state
from decodecli.explorer.branch import Branch, ForkRequest, GenerateRequest, PromptInput, Request
from decodecli.explorer.settings import with_seed
from decodecli.explorer.tree import Tree
from decodecli.jobs.model_pair import ModelPair
from decodecli.profiles import files
from decodecli.profiles.common import FIXED_IN_A_BRANCH
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import unique_name
from decodecli.records.output import with_failure
from decodecli.records.thinking import THINKING_FIELDS

T = TypeVar("T")

EXPLAINED_TOKENS = 16  # The number of likeliest tokens that are listed at each step.
_FRAME_SECONDS = 1 / 30
_MAX_FRAME_SHARE = 0.1  # Building the records of long outputs may take this share of the engine thread's time.


class _Work(NamedTuple):
    run: Callable[[Any], Awaitable[None]]
    subject: object


class Session(Tree):
    """A branch that goes out of view unfinished is paused, and continues from the prefix cache when it is needed."""

    def __init__(self, bench: Workbench, seed: int, second: Workbench | None = None, **generate_options: Any) -> None:
        """A profile that samples gets `seed` unless it has its own. `engine` must be running while the app is.

        The `second` model scores what `bench` generates. The engine thread runs both, so they take turns.
        """
        super().__init__()
        self.bench = bench
        self.pair = ModelPair(bench, second) if second else None
        self.engine = EngineThread(bench)
        self.seed = seed
        self.flags: files.Settings = {}  # The command line's overrides.
        self.other_ids: set[str] = set()  # The ids of the opened file's records that were left out.
        self.on_change: Callable[[], None] = lambda: None
        self.idle = asyncio.Event()
        self._generate_options = generate_options
        self._awaited: list[Branch] = []
        self._task: asyncio.Future[None] | None = None
        self._work: _Work | None = None

    def open_prompt(self, text: str, profiles: Sequence[Profile]) -> None:
        """Start one branch for each profile. If there are several, all are pinned."""
        for profile in profiles:
            settings = with_seed(profile.effective_settings, self.seed)
            request = GenerateRequest(profile.name, settings, PromptInput("1", text))
            self.branches.append(Branch(self.preview(request), request))
        self.current = self.branches[0]
        self.pinned = list(self.branches) if len(profiles) > 1 else []
        self.saved.update(self.branches)

    def open_records(self, outputs: Sequence[Output], first: Output, step: int | None) -> None:
        """Load saved outputs, and start on `first`, which is one of them. `step` replaces its saved cursor."""
        view_state.restore(self, outputs)
        branch = self.current = next(one for one, output in zip(self.branches, outputs, strict=True) if output is first)
        branch.cursor = step or branch.cursor
        if first.tokens:  # A record that cannot be replayed is then refused before the screen opens.
            explanation = self.bench.explain(branch.output, branch.step, alternatives=EXPLAINED_TOKENS)
            branch.explanations[branch.step] = explanation

    @property
    def generating(self) -> dict[Branch, Request]:
        """The unfinished branches that are in view or awaited, in order of priority."""
        return {branch: branch.request for branch in (self.current, *self.pinned, *self._awaited) if branch.request}

    def reschedule(self) -> None:
        """Cancel the background work if other work has become more urgent."""
        if self._task and self._next_work() != self._work:
            self.idle.clear()
            self._task.cancel()
        self.on_change()

    async def add(
        self, requests: Sequence[Request], cursor: int, parents: Sequence[Branch] = (), *, is_notch: bool = False
    ) -> list[Branch]:
        """Add a branch for each request, and select the first. If any request is refused, nothing changes.

        The parent is the current branch, unless `parents` has one for each request. A notch replaces the one before it.
        """
        outputs = await self.engine.call(lambda: list(map(self.preview, requests)))
        is_passing = is_notch and self.current in self.notched and self.saved.isdisjoint(self.notched)
        # A parent may have been merged into an equal branch in the meantime.
        parents = [one if one in self.branches else self.current for one in parents] or [self.current] * len(requests)
        added = [Branch(*own, cursor) for own in zip(outputs, requests, parents, strict=True)]
        self.branches += added
        for branch in self.notched if is_passing else ():
            self._remove(branch, branch.parent)
        for at, (branch, request) in enumerate(zip(added, requests, strict=True)):
            name = unique_name(request.name, self.names(request.prompt_id, but=added[at:]))
            branch.output, branch.request = replace(branch.output, profile=name), replace(request, name=name)
        self.notched = list(added) if is_notch else []
        self.current = added[0]
        self.reschedule()
        return added

    def preview(self, request: Request) -> Output:
        """The request's record before the model has run. Raises `DecodeError` if the workbench refuses the request.

        While the app runs, only the engine thread may call this.
        """
        with closing(self._start([request])) as call:
            ended = call.poll()  # A request ends at once if it is refused, or if the prefix cache holds all of it.
            if ended and ended[0].failure and not isinstance(ended[0].failure, StepError):
                raise ended[0].failure
            output = request.label(ended[0] if ended else next(call.partials()).output)
        if isinstance(request, ForkRequest) and len(output.tokens) < request.step:
            extra = {name: value for name, value in output.extra.items() if name not in THINKING_FIELDS}
            return replace(output, tokens=request.base.tokens[: request.step - 1], extra=extra)
        return output

    async def finish(self, branches: Iterable[Branch]) -> None:
        """Wait until these branches are finished, even if they are out of view."""
        unfinished = [branch for branch in branches if branch.request]
        self._awaited += unfinished
        try:
            self.reschedule()
            for branch in unfinished:
                await branch.finished.wait()
        finally:
            for branch in unfinished:
                self._awaited.remove(branch)

    async def run(self) -> None:
        """Do the background work, one task at a time, for as long as the app runs."""
        while True:
            self._work = self._next_work()
            self._task = asyncio.ensure_future(self._work.run(self._work.subject))
            try:
                await asyncio.wait([self._task])
            finally:
                self._task.cancel()
            if not self._task.cancelled():
                self._task.result()  # This raises the task's exception, if it had one.
            self.on_change()

    def _next_work(self) -> _Work:
        if generating := self.generating:
            first = next(iter(generating.values()))
            return _Work(self._generate, {one: own for one, own in generating.items() if _share_a_call(first, own)})
        if not self.current.is_explained:
            return _Work(self._explain, self.current)
        if self.pair and (waiting := [one for one in (self.current, *self.pinned) if one.paired is None]):
            return _Work(self._compare, waiting[0])
        return _Work(self._rest, None)

    async def _rest(self, _: None) -> None:
        self.idle.set()
        await asyncio.Future()  # This waits until `reschedule` cancels the task.

    def _start(self, requests: Sequence[Request]) -> Call[Output]:
        first = requests[0]
        if isinstance(first, GenerateRequest):
            profiles = [request.settings | {"name": request.name} for request in requests]
            return self.bench.generate([first.prompt.content], profiles, **self._generate_options)
        # A record spells out every key, so the keys that the fork does not set must be reset.
        settings = dict.fromkeys(first.base.settings) | first.settings
        overrides = {key: value for key, value in settings.items() if key not in FIXED_IN_A_BRANCH}
        return self.bench.start_branch(first.base, first.step, first.force, **overrides)

    async def collect(
        self,
        start: Callable[[], Call[T]],
        show: Callable[[list[Output]], None] = lambda outputs: None,
        longer_than: float = math.inf,
    ) -> list[T]:
        """Run a call on the engine thread. Once a frame, `show` gets the partial outputs that are long enough."""
        results: list[T] = []

        def frames() -> Generator[list[Output] | None]:
            next_frame = 0.0
            with closing(start()) as call:
                while not call.ended:
                    results.extend(call.poll())
                    now = monotonic()
                    partials = call.partials() if now >= next_frame else ()
                    if outputs := [partial.output for partial in partials if partial.length > longer_than]:
                        next_frame = now + max(_FRAME_SECONDS, (monotonic() - now) / _MAX_FRAME_SHARE)
                    yield outputs or None

        async for frame in self.engine.stream(frames()):
            show(frame)
        return results

    async def _generate(self, batch: dict[Branch, Request]) -> None:
        requests = list(batch.values())
        by_name = {request.name: branch for branch, request in batch.items()}

        def show(partials: list[Output]) -> None:
            for output in map(requests[0].label, partials):
                branch = by_name[output.profile]
                # A paused branch is decoded again from its start, and its text must not shrink meanwhile.
                if output.index == branch.output.index and len(output.tokens) >= len(branch.output.tokens):
                    branch.output = output
            self.on_change()

        # A fork's forced token gets no frame of its own, since that would delay the frame with the first new token.
        shown = min(len(branch.output.tokens) + isinstance(request, ForkRequest) for branch, request in batch.items())
        try:
            outputs = list(map(requests[0].label, await self.collect(lambda: self._start(requests), show, shown)))
        except DecodeError as error:
            outputs = [replace(branch.output, failure=error) for branch in batch]
        outputs = [with_failure(one, one.failure, as_flag) if one.failure else one for one in outputs]
        for name, branch in by_name.items():
            self._store(branch, [output for output in outputs if output.profile == name])

    async def _explain(self, branch: Branch) -> None:
        try:
            found = await self.collect(lambda: self.bench.start_explain(branch.output, alternatives=EXPLAINED_TOKENS))
            branch.explanations = {one.step: one for one in found}
            branch.has_candidates = any(one.candidates for one in found)
        except DecodeError as error:
            branch.explain_error = error.describe(as_flag)
        branch.is_explained = True

    async def _compare(self, branch: Branch) -> None:
        assert self.pair is not None
        try:
            branch.paired = [step async for step in self.engine.stream(self.pair.steps(branch.output))]
        except DecodeError as error:
            branch.paired, branch.pair_error = [], error.describe(as_flag)


def _share_a_call(first: Request, other: Request) -> bool:
    """Profiles on the same prompt are generated together. A fork runs alone."""
    if isinstance(first, GenerateRequest) and isinstance(other, GenerateRequest):
        return first.prompt == other.prompt
    return first is other
