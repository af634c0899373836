"""`Server`, which generates outputs on a server as `Workbench` does on a local model."""

import asyncio
import json
import math
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import cache
from time import perf_counter
from typing import NamedTuple

from decodecli.errors import DecodeError, ServerGone, log
from decodecli.models.fingerprint import fingerprint
from decodecli.profiles.dialects import translate
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import REMOTE
from decodecli.records.output import Output, with_failure
from decodecli.remote import client, recording
from decodecli.remote.address import DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT, Address, api_key_for
from decodecli.remote.api import Api, Json, Query, Rendered, Reply
from decodecli.remote.client import Client, RequestError
from decodecli.remote.connect import APIS, connect
from decodecli.remote.plan import Plan, Request
from decodecli.version import VERSION

_MAX_BACKLOG = 1024  # The most submissions whose results may wait behind a slow one.
_WATCH_SECONDS = 0.1


class _Submission(NamedTuple):
    """Requests whose outputs are returned together: one sample, or all the candidates that `select` ranks."""

    plan: Plan
    prompt: Prompt
    futures: list[Future[Output]]

    @property
    def ended(self) -> bool:
        return all(future.done() for future in self.futures)

    def outputs(self) -> list[Output]:
        outputs = [future.result() for future in self.futures]
        if self.plan.profile.selection.select:
            outputs = recording.selected(self.plan, outputs)
        return [output for output in outputs if (output.profile, output.index) not in self.prompt.done]


class Server:
    """One model on one server. Creating this contacts the server."""

    def __init__(
        self,
        url: str,
        *,
        engine: str | None = None,
        concurrency: int | None = None,
        lossy: bool = False,
        request_timeout: float | None = None,
        api_key: str | None = None,
    ) -> None:
        started = perf_counter()
        if engine is not None and engine not in APIS:
            raise DecodeError(f"unknown engine {engine!r}", f"choose from {', '.join(APIS)}")
        timeout = DEFAULT_TIMEOUT if request_timeout is None else request_timeout
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise DecodeError(f"the request timeout should be a number of seconds above 0, got {timeout!r}")
        address = Address.parse(url)
        key = api_key_for(address, api_key)
        if not address.is_loopback:
            _say_prompts_leave(address.origin, has_key=key is not None)
        self.api = api = client.run(connect(Client(address, key, timeout), engine))
        if engine is None:
            log.warning("%s is taken to be %s (engine %s)", address.base, api.title, api.engine)
        for note in api.notes:
            log.warning(note)
        self._lossy = lossy
        self._concurrency = concurrency or DEFAULT_CONCURRENCY
        self._slots = asyncio.Semaphore(self._concurrency)
        identity = json.dumps([address.base, api.engine, api.model, api.identity]).encode()
        self.runtime: Json = {
            "model": url,
            "revision": None,
            "fingerprint": fingerprint([identity]),
            "served_model": api.model,
            "quantization": api.quantization,
            "device": None,
            "dtype": None,
            "runner": REMOTE,
            "backend": api.engine,
            "runner_reason": None,
            "versions": {"decodecli": VERSION, api.engine: api.version if isinstance(api.version, str) else None},
        }
        self.connect_seconds = perf_counter() - started

    def plans(self, profiles: Sequence[Profile]) -> list[Plan]:
        """Raises `DecodeError` for a setting that the server cannot honour. This makes no request."""
        return [Plan.make(self.api, profile, lossy=self._lossy) for profile in profiles]

    def generate(
        self,
        prompts: Iterator[Prompt],
        has_next: Callable[[], bool],
        plans: Sequence[Plan],
        *,
        alternatives: int,
        isolate: bool,
        truncate: bool,
        watch: Callable[[], None],
    ) -> Generator[Output]:
        """Yield outputs by prompt, then profile, then index. `isolate` makes one request at a time.

        After Ctrl-C, or if the server is gone, the outputs that have finished are yielded before the error is raised.
        """
        notes = ["prompts are not truncated for a server, so one that is too long for it fails"] if truncate else []
        if alternatives > self.api.max_alternatives:
            alternatives = self.api.max_alternatives
            notes.append(f"{self.api.title} lists at most {alternatives} alternatives")
        plans = [replace(plan, notes=plan.notes + notes) for plan in plans]
        limit = 1 if isolate else self._concurrency
        submitted: deque[_Submission] = deque()
        running: set[Future[Output]] = set()
        ready: deque[Output] = deque()
        group: Iterator[_Submission] = iter(())
        is_exhausted = False
        input_error: Exception | None = None
        try:
            while submitted or ready or not is_exhausted:
                for future in [future for future in running if future.done()]:
                    running.remove(future)
                    future.result()  # A server that is gone ends the call without waiting for earlier requests.
                has_room = len(running) < limit and len(submitted) < _MAX_BACKLOG
                if ready:
                    yield ready.popleft()
                elif has_room and (submission := next(group, None)):
                    submitted.append(submission)
                    running.update(submission.futures)
                elif submitted and submitted[0].ended:
                    ready.extend(submitted[0].outputs())
                    submitted.popleft()
                elif has_room and not is_exhausted and (not submitted or has_next()):  # A pipe must not block results.
                    try:
                        prompt = next(prompts, None)
                    except Exception as error:  # The caller's iterator broke. Its earlier prompts are still finished.
                        prompt, input_error = None, error
                    is_exhausted = prompt is None
                    group = iter(()) if prompt is None else self._submissions(prompt, plans, alternatives)
                else:
                    wait(running, _WATCH_SECONDS, FIRST_COMPLETED)
                    watch()
        except (KeyboardInterrupt, ServerGone):
            finished = [one for one in submitted if one.ended and not any(map(Future.exception, one.futures))]
            _cancel(running)
            yield from (*ready, *(output for submission in finished for output in submission.outputs()))
            raise
        finally:
            _cancel(running)
        if input_error:
            raise input_error

    def _submissions(self, prompt: Prompt, plans: Sequence[Plan], alternatives: int) -> Iterator[_Submission]:
        """Each submission's requests start when it is taken, since a prompt may have thousands of samples."""
        fresh_seed = secrets.randbits(32) if prompt.seed is None else prompt.seed
        for plan in plans:
            profile = plan.profile
            own = prompt.for_template(profile.about.template)
            seed = fresh_seed if profile.common.seed is None and profile.strategy.samples else profile.common.seed
            missing = [index for index in range(profile.outputs) if (profile.name, index) not in prompt.done]
            groups: list[Sequence[int]] = [[index] for index in missing]
            if missing and profile.selection.select:
                groups = [range(profile.common.num_return_sequences)]
            for samples in groups:
                outputs = (self._output(plan, own, seed, sample, alternatives) for sample in samples)
                yield _Submission(plan, own, list(map(client.start, outputs)))

    async def _output(self, plan: Plan, prompt: Prompt, seed: int | None, sample: int, alternatives: int) -> Output:
        """A failure goes into the record, unless the server is gone."""
        record = recording.empty_record(plan, prompt, seed, sample, self.runtime)
        try:
            request = plan.request(prompt)
            if seed is not None and plan.profile.strategy.samples:
                request = plan.with_seed(request, prompt, seed, sample)
            record = recording.with_request(record, plan, request)
            async with self._slots:
                rendered, reply, seconds = await self._ask(plan.api, request, alternatives)
        except ServerGone:
            raise
        except DecodeError as error:
            if plan.needs_chat(prompt) or not record.settings["chat"] or not _is_about_chat_template(error):
                return with_failure(record, error)
            plan.api.has_chat_template = False  # With `chat: auto`, plain prompts now go as raw text.
            return await self._output(plan, prompt, seed, sample, alternatives)
        return recording.with_reply(record, plan, request, rendered, reply, seconds, alternatives)

    async def _ask(self, api: Api, request: Request, alternatives: int) -> tuple[Rendered, Reply, float]:
        """Raises `RequestError` if this request fails, and `ServerGone` if a trivial one fails as well."""

        async def attempt(*, retries: bool) -> tuple[Rendered, Reply, float]:
            rendered = await api.render(request.query)
            started = perf_counter()
            reply = await api.complete(request.query, request.fields, alternatives, retries=retries)
            return rendered, reply, perf_counter() - started

        try:
            return await attempt(retries=True)
        except RequestError as error:
            if error.is_the_requests_fault:
                raise
            await self._check_alive(request.query)
            if not error.can_retry:
                raise
        return await attempt(retries=False)  # The server may have come back only after the last retry.

    async def _check_alive(self, like: Query) -> None:
        """Ask for one token, because a server whose model has crashed may still answer on its other routes."""
        [profile] = resolve({"strategy": "greedy", "max_new_tokens": 1})
        query = Query([{"role": "user", "content": "Hi"}]) if like.is_chat else Query(raw="Hi")
        fields = translate.to_request_fields(profile, self.api.engine).result
        try:
            await self.api.complete(query, fields, None, retries=False)
        except RequestError as error:
            if not error.is_the_requests_fault:
                base = self.api.client.address.base
                raise ServerGone(f"{base} has stopped answering requests: {error.cause}", *error.fixes) from None


def _is_about_chat_template(error: DecodeError) -> bool:
    """vLLM and decode's server say that a model has no chat template only by refusing a chat."""
    return isinstance(error, RequestError) and error.status == 400 and "chat template" in error.cause


def _cancel(futures: set[Future[Output]]) -> None:
    for future in futures:
        future.cancel()


@cache
def _say_prompts_leave(origin: tuple[str, str, int], *, has_key: bool) -> None:
    """Cached, so that several models on one server give one note."""
    scheme, host, _ = origin
    exposed = f", and plain http encrypts {'neither them nor the API key' if has_key else 'nothing'}"
    log.warning("prompts are leaving this machine for %s%s", host, exposed if scheme == "http" else "")
