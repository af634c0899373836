"""Binds the socket, and runs the app on it with uvicorn."""

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from decodecli import DecodeError, EngineThread, Output
from decodecli.server.admission import POLL_SECONDS, RequestQueue
from decodecli.server.app import make_app
from decodecli.server.profiles import ServedProfiles
from decodecli.server.protocol import MAX_STALL_SECONDS
from decodecli.server.security import AccessControl

_GRACE_SECONDS = 5


def bind(host: str, port: int) -> socket.socket:
    """The socket does not listen yet, so that clients are refused while the model loads, instead of hanging."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise DecodeError(f"cannot listen on {host}, port {port}: {error}", "choose another --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(
        self, engine: EngineThread, profiles: ServedProfiles, access: AccessControl, log: Callable[[Output], None]
    ) -> None:
        self._queue = RequestQueue(engine)
        config = uvicorn.Config(
            make_app(profiles, self._queue, access, log),
            log_level="error",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            ws="none",
        )
        super().__init__(config)
        self.on_start: Callable[[], None] = lambda: None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._watcher = asyncio.create_task(self._drop_stalled_readers())
        self.on_start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Give running requests a grace period. A second signal ends them at once."""
        self._queue.deadline = 0 if self.should_exit else time.monotonic() + _GRACE_SECONDS
        self.should_exit = True

    async def _drop_stalled_readers(self) -> None:
        """Close each connection whose client has stopped reading, since it holds a reply and would delay shutdown."""
        stalled_since: dict[tuple[asyncio.Transport, int], float] = {}  # By transport and number of unsent bytes.
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = time.monotonic()
            transports = (connection.transport for connection in self.server_state.connections)
            unsent = [(transport, size) for transport in transports if (size := transport.get_write_buffer_size())]
            stalled_since = {state: stalled_since.get(state, now) for state in unsent}
            for (transport, _), since in stalled_since.items():
                if now >= min(since + MAX_STALL_SECONDS, self._queue.deadline):
                    transport.abort()
