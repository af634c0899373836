"""The socket, and uvicorn on it."""

import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from decodecli import DecodeError
from decodecli.server.app import make_app
from decodecli.server.desk import Desk
from decodecli.server.guard import Guard
from decodecli.server.menu import Menu

_GRACE_SECONDS = 5


def bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused, and not left waiting, while the model loads."""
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
    def __init__(self, menu: Menu, desk: Desk, guard: Guard) -> None:
        config = uvicorn.Config(
            make_app(menu, desk, guard),
            log_level="error",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=2 * _GRACE_SECONDS,
        )
        super().__init__(config)
        self._desk = desk
        self.on_start: Callable[[], None] = lambda: None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Requests under way get a little time to finish, and none after a second signal."""
        self._desk.close_within(0 if self.should_exit else _GRACE_SECONDS)
        self.should_exit = True
