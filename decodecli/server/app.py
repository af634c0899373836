"""The routes, and a request's way from its connection to the engine thread and back."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from itertools import chain
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decodecli import DecodeError, Output
from decodecli.errors import first_line
from decodecli.errors import log as notes
from decodecli.render.safe import json_line
from decodecli.server.admission import CLIENT_LEFT, RequestQueue, Slot, utc_time
from decodecli.server.completion import CompletionRequest, Delta
from decodecli.server.profiles import ServedProfiles
from decodecli.server.protocol import APIError, ChatBody, CompletionBody, Json
from decodecli.server.responses import ChatFormatter, CompletionFormatter, Formatter
from decodecli.server.security import AccessControl, parse_body


class _CORS(CORSMiddleware):
    """The middleware refuses a browser's preflight request itself, so no exception handler can report that."""

    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(origin := request_headers["origin"]):
            _report(f"OPTIONS from {origin!r:.80}", APIError("this origin is not allowed; add it with --cors ORIGIN"))
        return super().preflight_response(request_headers)


def make_app(
    profiles: ServedProfiles, queue: RequestQueue, access: AccessControl, log: Callable[[Output], None]
) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access)], redirect_slashes=False)
    if access.origins:
        app.add_middleware(_CORS, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (APIError, DecodeError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    started = int(time.time())

    def model_card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "decode"}

    async def take_slot(request: Request) -> AsyncIterator[Slot]:
        """FastAPI leaves a dependency only after the response has been sent."""
        with queue.admit(request) as slot:
            yield slot

    async def complete(slot: Slot, kind: type[ChatBody | CompletionBody], formatter: type[Formatter]) -> Response:
        body = await slot.body()
        try:
            # Validation may compile a grammar, which must not hold up the event loop.
            request = await asyncio.to_thread(
                lambda: CompletionRequest(kind.parse(parse_body(body)), profiles, log, slot.arrival)
            )
        except Exception as error:
            raise _as_api_error(error) from None
        respond = _stream if request.body.stream else _respond
        return await respond(request, formatter(request), _updates(request, slot))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": list(map(model_card, profiles.by_name))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        profiles.find(name)
        return _json(model_card(name))

    @app.post("/v1/completions")
    async def completions(slot: Annotated[Slot, Depends(take_slot)]) -> Response:
        return await complete(slot, CompletionBody, CompletionFormatter)

    @app.post("/v1/chat/completions")
    async def chat_completions(slot: Annotated[Slot, Depends(take_slot)]) -> Response:
        return await complete(slot, ChatBody, ChatFormatter)

    return app


async def _updates(request: CompletionRequest, slot: Slot) -> AsyncIterator[Delta | None]:
    """Yield None once the request has been accepted, and then its deltas."""
    try:
        [[size]] = [results async for results in slot.run(request.measure)]
        await slot.reserve(size)
        is_first = True
        async for results in slot.run(request.steps):
            if is_first:
                yield None
                is_first = False
            for delta in chain.from_iterable(results):
                yield delta
                await asyncio.sleep(0)  # Formatting many deltas in a row would hold up the event loop.
    except Exception as error:
        raise _as_api_error(error, request.settings.fields) from None


async def _respond(_: CompletionRequest, formatter: Formatter, updates: AsyncIterator[Delta | None]) -> Response:
    async for delta in updates:
        if delta:
            formatter.add(delta)
    content = formatter.response().encode()

    async def whole() -> AsyncIterator[bytes]:
        yield content

    # Unlike a plain response, this one does not end while its bytes still wait in memory for a slow client.
    return StreamingResponse(whole(), media_type="application/json", headers={"Content-Length": str(len(content))})


async def _stream(request: CompletionRequest, formatter: Formatter, updates: AsyncIterator[Delta | None]) -> Response:
    await anext(updates)  # The headers wait for this, so that a refused request still gets its own status.

    async def events() -> AsyncIterator[str]:
        try:
            async for delta in updates:
                if delta:
                    yield _event(formatter.chunk(delta))
        except APIError as error:
            _report(f"the stream {request.id}", error)
            yield _event(error.to_dict())
            return
        if request.body.stream_options.include_usage:
            yield _event(formatter.usage_chunk())
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _event(chunk: Json) -> str:
    return f"data: {json_line(chunk)}\n\n"


def _json(content: Json, status: int = 200) -> Response:
    return Response(json_line(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    route = f"{request.method} {request.scope['path']:.80}"
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        message = f"{request.method} {request.scope['path']!r:.80} is not served; the routes are {routes}"
        error = APIError(message, status=error.status_code)
    error = _as_api_error(error)
    _report(route, error)
    return _json(error.to_dict(), error.status)


def _report(what: str, error: APIError) -> None:
    """Show an error on standard error too, since many clients hide its message."""
    if error.status != CLIENT_LEFT:
        verb = "failed" if error.status >= 500 else "was refused"
        notes.warning("%s %s %s with status %d: %.500s", utc_time(), what, verb, error.status, error)


def _as_api_error(error: Exception, fields: Mapping[str, str] = {}) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, DecodeError):
        return APIError.from_error(error, fields)
    if isinstance(error, ClientDisconnect):
        return APIError("the body was cut short")
    notes.error("a request failed: %s: %s", type(error).__name__, first_line(error))
    return APIError("the server failed on this request; its standard error says why", status=500)
