"""The explorer's branches, and the background work that generates and explains the ones in view."""

import asyncio
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any, TypeVar

from decodecli import Call, DecodeError, EngineThread, Output, Workbench
from decodecli.errors import StepError, as_flag
from decodecli.explorer.branch import Branch, ForkRequest, GenerateRequest, PromptInput, Request
from decodecli.explorer.settings import with_seed
from decodecli.profiles.common import FIXED_IN_A_BRANCH
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import unique_name
from decodecli.records.output import with_failure
from decodecli.records.thinking import THINKING_FIELDS

T = TypeVar("T")

_EXPLAINED_TOKENS = 16  # The number of likeliest tokens that are listed at each step.
_FRAME_SECONDS = 1 / 30
_MAX_FRAME_SHARE = 0.1  # Building the records of long outputs may take this share of the engine thread's time.


class Session:
    """A branch that goes out of view unfinished is paused, and continues from the prefix cache when it is needed."""

    current: Branch  # `open_prompt` or `open_records` sets this.

    def __init__(self, bench: Workbench, seed: int, **generate_options: Any) -> None:
        """A profile that samples gets `seed` unless it has its own. `engine` must be running while the app is."""
        self.bench = bench
        self.engine = EngineThread(bench)
        self.seed = seed
        self.branches: list[Branch] = []
        self.pinned: list[Branch] = []
        self.saved: set[Branch] = set()  # The branches that are in a file, or that the same command would generate.
        self.on_change: Callable[[], None] = lambda: None
        self.idle = asyncio.Event()
        self._generate_options = generate_options
        self._awaited: list[Branch] = []
        self._task: asyncio.Task[None] | None = None
        self._task_work: dict[Branch, Request | None] = {}

    def open_prompt(self, text: str, profiles: Sequence[Profile]) -> None:
        """Start one branch for each profile. If there are several, all are pinned."""
        for profile in profiles:
            settings = with_seed(profile.effective_settings, self.seed)
            request = GenerateRequest(profile.name, settings, PromptInput("1", text))
            self.branches.append(Branch(self.preview(request), request))
        self.current = self.branches[0]
        self.pinned = list(self.branches) if len(profiles) > 1 else []
        self.saved.update(self.branches)

    def open_records(self, outputs: Sequence[Output], first: Output, step: int) -> None:
        """Load saved outputs, with the cursor at a step of `first`, which is one of them."""
        names: dict[tuple[str, int], list[str]] = {}
        for output in outputs:
            taken = names.setdefault((output.id, output.index), [])
            taken.append(unique_name(output.profile, taken))  # Concatenated files may repeat a name.
            self.branches.append(Branch(replace(output, profile=taken[-1])))
            if output is first:
                self.current = self.branches[-1]
        self.current.cursor = step
        if first.tokens:  # A record that cannot be replayed is then refused before the screen opens.
            explanation = self.bench.explain(self.current.output, step, alternatives=_EXPLAINED_TOKENS)
            self.current.explanations[step] = explanation
        self.saved.update(self.branches)

    @property
    def in_view(self) -> list[Branch]:
        return list(dict.fromkeys([*self.pinned, self.current]))

    @property
    def unsaved(self) -> list[Branch]:
        return [branch for branch in self.branches if branch not in self.saved]

    @property
    def generating(self) -> dict[Branch, Request]:
        """The unfinished branches that are in view or awaited, in order of priority."""
        return {branch: branch.request for branch in (self.current, *self.pinned, *self._awaited) if branch.request}

    def select(self, branch: Branch) -> None:
        self.current = branch
        self.reschedule()

    def reschedule(self) -> None:
        """Call this after any change. It cancels the background work if other work has become more urgent."""
        if self._task and self._next_work() != self._task_work:
            self.idle.clear()
            self._task.cancel()
        self.on_change()

    async def add(self, requests: Sequence[Request], cursor: int) -> list[Branch]:
        """Add a branch for each request, and select the first. If any request is refused, nothing changes."""
        prompt_id = requests[0].base.id if isinstance(requests[0], ForkRequest) else requests[0].prompt.id
        names = [branch.output.profile for branch in self.branches if branch.output.id == prompt_id]
        named = []
        for request in requests:
            names.append(unique_name(request.name, names))
            named.append(replace(request, name=names[-1]))
        outputs = await self.engine.call(lambda: list(map(self.preview, named)))
        added = [Branch(output, request, self.current, cursor) for output, request in zip(outputs, named, strict=True)]
        self.branches += added
        self.select(added[0])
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

    async def look_up(self, text: str) -> int:
        """Add the token with this text to the explanation of the cursor's step, and return the token's id."""
        await self.finish([self.current])
        branch, step = self.current, self.current.step
        [found] = await self._collect(
            lambda: self.bench.start_explain(branch.output, step, alternatives=_EXPLAINED_TOKENS, tokens=text)
        )
        branch.explanations[step] = found
        return next(token.id for token in found.tokens if token.followed)

    async def run(self) -> None:
        """Do the background work, one task at a time, for as long as the app runs."""
        while True:
            self._task_work = self._next_work()
            self._task = asyncio.create_task(self._do(self._task_work))
            try:
                await asyncio.wait([self._task])
            finally:
                self._task.cancel()
            if not self._task.cancelled():
                self._task.result()  # This raises the task's exception, if it had one.
            self.on_change()

    def _next_work(self) -> dict[Branch, Request | None]:
        """The branches to generate in one call. If there are none, the current branch with None, to be explained."""
        generating = self.generating
        if not generating:
            return {} if self.current.is_explained else {self.current: None}
        first = next(iter(generating.values()))
        return {branch: request for branch, request in generating.items() if _share_a_call(first, request)}

    async def _do(self, work: dict[Branch, Request | None]) -> None:
        if batch := {branch: request for branch, request in work.items() if request}:
            await self._generate(batch)
        elif work:
            await self._explain(*work)
        else:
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

    async def _collect(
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
            outputs = list(map(requests[0].label, await self._collect(lambda: self._start(requests), show, shown)))
        except DecodeError as error:
            outputs = [replace(branch.output, failure=error) for branch in batch]
        outputs = [with_failure(one, one.failure, as_flag) if one.failure else one for one in outputs]
        for name, branch in by_name.items():
            self._store(branch, [output for output in outputs if output.profile == name])

    def _store(self, branch: Branch, outputs: Sequence[Output]) -> None:
        """Finish the branch with the first of its request's outputs. Each further output becomes a sibling."""
        branch.finish(outputs[0])
        siblings = [Branch(output, None, branch.parent, branch.cursor) for output in outputs[1:]]
        self.branches += siblings
        for one in (branch, *siblings):
            if branch.parent and branch is self.current and one.output.index == branch.parent.output.index:
                self.current = one
            if original := next(filter(one.duplicates, self.branches), None):
                self._merge(one, original)
        if branch in self.saved:
            self.saved.update(siblings)

    def _merge(self, duplicate: Branch, original: Branch) -> None:
        """Replace a branch with an equal one that already exists, as happens when a setting is changed back."""
        self.branches.remove(duplicate)
        self.pinned = list(dict.fromkeys(original if one is duplicate else one for one in self.pinned))
        if self.current is duplicate:
            self.current = original
            original.cursor = duplicate.cursor
            if duplicate.parent is not original:
                original.parent = duplicate.parent
        for other in self.branches:
            if other.parent is duplicate:
                other.parent = original

    async def _explain(self, branch: Branch) -> None:
        try:
            found = await self._collect(lambda: self.bench.start_explain(branch.output, alternatives=_EXPLAINED_TOKENS))
            branch.explanations = {one.step: one for one in found} | branch.explanations
        except DecodeError as error:
            branch.explain_error = error.describe(as_flag)
        branch.is_explained = True


def _share_a_call(first: Request, other: Request) -> bool:
    """Profiles on the same prompt are generated together. A fork runs alone."""
    if isinstance(first, GenerateRequest) and isinstance(other, GenerateRequest):
        return first.prompt == other.prompt
    return first is other
