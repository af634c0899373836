"""Starting Ray on this machine, such that it talks to no other."""

import logging
import os
import secrets
from typing import Any

from decodecli.errors import needs_extra

LOCAL = "local"


def connect(address: str, cpus: int) -> Any:
    """The `ray` module, connected."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    if address == LOCAL:
        # Despite its name, this holds on Linux too. Without it Ray listens on the network, even if given 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Keeps this machine's other users out, without the token file that Ray would leave in the home folder.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray = needs_extra("ray", "ray")
    ray._private.worker._worker_logs_enabled = False  # or news of a dead worker would land among the results
    quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    if address != LOCAL:
        ray.init(address, **quiet)
        return ray
    from unittest import mock

    # With the dashboard and usage reports both off, Ray still starts this server, and it asks the cloud metadata
    # addresses where it is running. So does the search for TPUs.
    with mock.patch("ray._private.node.Node.start_api_server", _no_server):
        ray.init(
            LOCAL,
            include_dashboard=False,
            num_cpus=cpus,
            resources={"TPU": 0},
            object_store_memory=256 << 20,
            _node_ip_address="127.0.0.1",
            **quiet,
        )
    return ray


def _no_server(node: Any, **_: Any) -> None:
    node._webui_url = ""
