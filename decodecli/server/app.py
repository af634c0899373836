"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decodecli.render.safe import json_line
from decodecli.server.bodies import Body, ChatBody, CompletionBody, parsed
from decodecli.server.desk import Desk, News
from decodecli.server.guard import Guard, json_body
from decodecli.server.limits import Refusal
from decodecli.server.menu import Menu
from decodecli.server.orders import Event, Order
from decodecli.server.replies import ChatReply, CompletionReply, Json, Reply
from decodecli.server.settings import profile_for


def make_app(menu: Menu, desk: Desk, guard: Guard) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)], redirect_slashes=False)
    if guard.origins:
        app.add_middleware(CORSMiddleware, allow_origins=guard.origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refused)
    started = int(time.time())

    def listing(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "decode"}

    async def answer(request: Request, kind: type[Body], reply: type[Reply]) -> Response:
        body = parsed(kind, await json_body(request))
        order = Order(body, profile_for(body, menu))
        return await _respond(order, reply(order), _events(order, desk, request))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": list(map(listing, menu.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        menu.find(name)
        return _json(listing(name))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, ChatReply)

    return app


async def _events(order: Order, desk: Desk, request: Request) -> AsyncIterator[list[Event]]:
    """A client that leaves cancels the work, whether or not anything is being sent to it."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[News] = asyncio.Queue()

    def tell(news: News) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(inbox.put_nowait, news)

    claim = desk.take(order, tell)
    leaving = asyncio.ensure_future(request.receive())  # After the body, the only message is that of a disconnection.
    leaving.add_done_callback(lambda _: claim.cancelled.set())
    try:
        while (news := await inbox.get()) is not None:
            if isinstance(news, Refusal):
                raise news
            yield news
    finally:
        leaving.cancel()


async def _respond(order: Order, reply: Reply, events: AsyncIterator[list[Event]]) -> Response:
    if not order.body.stream:
        return _json(reply.whole([event async for some in events for event in some]))
    first = await anext(events)  # Until then, a refusal can still have its own status.

    async def stream() -> AsyncIterator[str]:
        try:
            yield _sent(*map(reply.chunk, first))
            async for some in events:
                yield _sent(*map(reply.chunk, some))
        except Refusal as refusal:
            yield _sent(refusal.to_dict())
            return
        if order.body.stream_options.include_usage:
            yield _sent(reply.usage_chunk())
        yield "data: [DONE]\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _sent(*chunks: Json) -> str:
    return "".join(f"data: {json_line(chunk)}\n\n" for chunk in chunks)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json_line(content), status, media_type="application/json")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        error = Refusal(
            f"{request.method} {request.scope['path']!r:.80} is not served; there are {routes}",
            status=error.status_code,
        )
    refusal = error if isinstance(error, Refusal) else Refusal("the body was cut short")
    return _json(refusal.to_dict(), refusal.status)
