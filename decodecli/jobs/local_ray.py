"""Connecting to Ray, or starting a local cluster that contacts no other machine. This needs Ray's private API."""

import logging
import os
import secrets
from contextlib import AbstractContextManager
from typing import Any

from decodecli.errors import needs_extra

LOCAL = "local"
NO_TPUS = {"TPU": 0}  # Without this, a node searches for TPUs, which queries a cloud metadata address.


def connect(address: str, cpus: int) -> Any:
    """Return the `ray` module, connected to `address`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    if address == LOCAL:
        # This variable applies on Linux too. Without it, Ray listens on the network even when given 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # A token keeps other local users out. Passing it here stops Ray from leaving a token file in the home folder.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray = needs_extra("ray", "ray")
    ray._private.worker._worker_logs_enabled = False  # Ray would print a worker's death among the results.
    quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    if address != LOCAL:
        ray.init(address, **quiet)
        return ray
    with without_api_server():
        ray.init(
            LOCAL,
            include_dashboard=False,
            num_cpus=cpus,
            resources=NO_TPUS,
            object_store_memory=256 << 20,
            _node_ip_address="127.0.0.1",
            **quiet,
        )
    return ray


def without_api_server() -> AbstractContextManager[object]:
    """Ray starts its API server even with the dashboard and usage reports off, and it queries cloud metadata."""
    from unittest import mock

    def no_server(node: Any, **_: Any) -> None:
        node._webui_url = ""

    return mock.patch("ray._private.node.Node.start_api_server", no_server)
