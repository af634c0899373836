"""The routes, and a request's way from its connection to the engine thread and back."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decodecli import DecodeError, EngineThread, Output
from decodecli.errors import first_line
from decodecli.render.safe import json_line
from decodecli.server.completion import CompletionRequest, Delta
from decodecli.server.profiles import ServedProfiles
from decodecli.server.protocol import MAX_REQUESTS, APIError, ChatBody, CompletionBody
from decodecli.server.responses import ChatFormatter, CompletionFormatter, Formatter, Json
from decodecli.server.security import AccessControl, json_body


class RequestQueue:
    """Admits requests to the engine thread, and ends them if their client leaves or the server shuts down."""

    def __init__(self, engine: EngineThread) -> None:
        self.deadline = math.inf  # At this monotonic time, every unfinished request fails.
        self._engine = engine
        self._slots = threading.Semaphore(MAX_REQUESTS)

    async def run(self, completion: CompletionRequest, request: Request) -> AsyncIterator[list[Delta]]:
        """Yield the request's deltas. The first list, which may be empty, shows that the request was accepted."""
        disconnect = asyncio.ensure_future(request.receive())  # After the body, no other message can arrive.
        try:
            steps = self._steps(completion, has_left=disconnect.done)
            next(steps)  # This takes a slot now, and starts the generator so that closing it frees the slot.
            async for deltas in self._engine.stream(steps):
                yield deltas
        except Exception as error:
            raise _as_api_error(error) from None
        finally:
            disconnect.cancel()

    def _steps(self, completion: CompletionRequest, has_left: Callable[[], bool]) -> Generator[list[Delta] | None]:
        if not self._slots.acquire(blocking=False):
            raise APIError(f"{MAX_REQUESTS} requests are waiting already; try again soon", status=429)
        try:
            yield None
            with closing(completion.steps(self._engine.bench)) as steps:
                is_first = True
                while not has_left() and time.monotonic() < self.deadline:
                    if (deltas := next(steps, None)) is None:
                        return
                    yield deltas if deltas or is_first else None
                    is_first = False
            raise APIError("the server is shutting down", status=503)
        finally:
            self._slots.release()


def make_app(
    profiles: ServedProfiles, queue: RequestQueue, access: AccessControl, log: Callable[[Output], None]
) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access)], redirect_slashes=False)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (APIError, DecodeError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    started = int(time.time())

    def model_card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "decode"}

    async def complete(request: Request, body: ChatBody | CompletionBody, formatter: type[Formatter]) -> Response:
        completion = CompletionRequest(body, profiles.for_request(body), log)
        return await _respond(completion, formatter(completion), queue.run(completion, request))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": list(map(model_card, profiles.by_name))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        profiles.find(name)
        return _json(model_card(name))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody.parse(await json_body(request)), CompletionFormatter)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody.parse(await json_body(request)), ChatFormatter)

    return app


async def _respond(request: CompletionRequest, formatter: Formatter, updates: AsyncIterator[list[Delta]]) -> Response:
    if not request.body.stream:
        return _json(formatter.response([delta async for deltas in updates for delta in deltas]))
    first = await anext(updates)  # The headers wait for this, so that a refused request still gets its own status.

    async def stream() -> AsyncIterator[str]:
        try:
            yield _server_sent_events(*map(formatter.chunk, first))
            async for deltas in updates:
                yield _server_sent_events(*map(formatter.chunk, deltas))
        except APIError as error:
            yield _server_sent_events(error.to_dict())
            return
        if request.body.stream_options.include_usage:
            yield _server_sent_events(formatter.usage_chunk())
        yield "data: [DONE]\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _server_sent_events(*chunks: Json) -> str:
    return "".join(f"data: {json_line(chunk)}\n\n" for chunk in chunks)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json_line(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        message = f"{request.method} {request.scope['path']!r:.80} is not served; the routes are {routes}"
        error = APIError(message, status=error.status_code)
    error = _as_api_error(error)
    return _json(error.to_dict(), error.status)


def _as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, DecodeError):
        return APIError.from_error(error)
    if isinstance(error, ClientDisconnect):
        return APIError("the body was cut short")
    logging.getLogger("decodecli").error("a request failed: %s: %s", type(error).__name__, first_line(error))
    return APIError("the server failed on this request; its standard error says why", status=500)
