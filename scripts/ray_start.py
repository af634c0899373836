"""`ray start` for a test cluster that contacts nothing else: `python -m scripts.ray_start ADDRESS [OPTIONS]`.

ADDRESS is this node's own. Usage reports and cloud metadata look-ups are off, and so is the look-up of a route to a
public DNS server by which Ray would find that address. Ray has no options for the look-ups, so this uses private names.
"""

import json
import os
import sys
from unittest import mock

from decodecli.jobs.local_ray import NO_TPUS, without_api_server


def main(address: str, *options: str) -> None:
    # The node's other processes inherit these variables. The second one turns off their search for an address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray.scripts.scripts import start

    with (
        without_api_server(),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),  # It is Ray's default on Linux.
        mock.patch("ray._private.services.node_ip_address_from_perspective", return_value=address),
    ):
        start(["--disable-usage-stats", f"--resources={json.dumps(NO_TPUS)}", f"--node-ip-address={address}", *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
