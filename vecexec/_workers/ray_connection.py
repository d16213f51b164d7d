"""Connecting to Ray for a `RayPool`, and disconnecting when the last pool closes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from vecexec import _os

# These keys of a `runtime_env` may name local files. Ray uploads those only when it connects.
_UPLOADED = ("working_dir", "py_modules")


@dataclasses.dataclass
class _Connection:
    """A connection to Ray that we made, and not the user. The last pool that uses it ends it."""

    address: str | None  # None for a private Ray that we started on this machine
    uploads: dict[str, Any]
    pools: set[int]


_ours: list[_Connection] = []


def import_ray() -> Any:
    if sys.platform == "win32":
        raise ValueError("RayPool does not run on Windows. Pass a number of workers instead.")
    try:
        import ray
    except ImportError as error:
        raise ImportError("RayPool needs Ray: install vecexec's `ray` extra.") from error
    return ray


def join(
    ray: Any, pool_id: int, address: str | None, cores: int, options: dict[str, Any]
) -> dict[str, Any]:
    """Connect to Ray if necessary, and return the options for the pool's actors."""
    if address is not None and not isinstance(address, str):
        raise TypeError(f"address must be a string or None, got {address!r}.")
    if address == "auto" and not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or address  # Ray itself does the same
    _refuse_client(ray, address)
    runtime_env = dict(options.get("runtime_env") or {})
    uploads = {key: runtime_env.pop(key) for key in _UPLOADED if _is_local(runtime_env.get(key))}
    if not ray.is_initialized():
        with _os.keeping_sigterm():
            _ours[:] = [_connect(ray, address, cores, uploads)]
    else:
        _check_address(ray, address)
        if uploads and not (_ours and uploads.items() <= _ours[0].uploads.items()):
            raise ValueError(
                f"runtime_env must not name local files once Ray is up, got {uploads}. Pass those "
                "to ray.init(runtime_env=...), or to the first pool."
            )
    options = {**options, "runtime_env": runtime_env}
    for connection in _ours:
        connection.pools.add(pool_id)
        # A private Ray has only as many CPUs as its first pool asked for. Actors reserve none of
        # them, so that later pools fit too.
        if connection.address is None:
            options["num_cpus"] = 0
    return options


def leave(ray: Any, pool_id: int) -> None:
    if _ours and pool_id in _ours[0].pools:
        _ours[0].pools.remove(pool_id)
        if not _ours[0].pools:
            _ours.clear()
            with _os.keeping_sigterm():
                ray.shutdown()


def _connect(ray: Any, address: str | None, cores: int, uploads: dict[str, Any]) -> _Connection:
    settings = {"runtime_env": dict(uploads) or None}
    if address not in (None, "local"):
        ray.init(address, **settings)
        return _Connection(address, uploads, set())
    with confined():
        ray.init(
            "local", num_cpus=cores, include_dashboard=False, logging_level="warning", **settings
        )
    return _Connection(None, uploads, set())


def _is_local(entries: Any) -> bool:
    entries = entries if isinstance(entries, list | tuple) else [entries] if entries else []
    return any("://" not in str(entry) or isinstance(entry, os.PathLike) for entry in entries)


def _refuse_client(ray: Any, address: str | None) -> None:
    if "://" in (address or "") or ray.util.client.ray.is_connected():
        got = repr(address) if address else "a connection through Ray Client"
        raise ValueError(
            f'address must be "host:port" of the cluster\'s head, or "auto", got {got}. Run the '
            "script on one of the cluster's nodes, for example with `ray job submit`."
        )


def _check_address(ray: Any, address: str | None) -> None:
    if address in (None, "auto") or (_ours and address == (_ours[0].address or "local")):
        return
    current = ray.get_runtime_context().gcs_address
    name, _, port = str(address).rpartition(":")
    host, _, current_port = current.rpartition(":")
    if port != current_port or not _os.same_host(name.strip("[]"), host.strip("[]")):
        raise ValueError(
            f"address must be None or {current!r}, as this process is connected to that Ray "
            f"already, got {address!r}."
        )


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """Keep a Ray that starts inside this block on loopback, without dashboard or usage reporting.

    `include_dashboard=False` is not enough. Ray still starts the dashboard's process for its usage
    module, which contacts cloud metadata services even when reporting is off, and Ray has no switch
    for that. Ray also changes the caller's environment variables, so they are restored afterwards.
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
