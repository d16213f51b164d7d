"""Comparing host names, to check an address against the Ray that is already connected."""

from __future__ import annotations

import socket


def same_host(name: str, address: str) -> bool:
    """Return whether the host `name` may refer to the machine with this IP `address`."""
    if name in (address, "localhost", "127.0.0.1"):
        return True
    try:
        return address in {entry[4][0] for entry in socket.getaddrinfo(name, None)}
    except OSError:
        return False
