"""Starting a Ray that talks to nobody else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """A Ray started in here uses loopback only, and has neither dashboard nor usage reporting.

    `include_dashboard=False` is not enough: Ray still starts the dashboard's process for its usage
    module, which asks cloud metadata services who they are even when reporting is off. It has no
    switch for that. The caller's environment variables, which Ray changes, are put back.
    """
    from unittest import mock

    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield
