"""The releases of other packages under which our tests have shown the twins' bits to be right."""

import sys

ESTABLISHED = {
    "gymnasium": ("1.1", "1.2", "1.3", "1.4"),
    "mujoco": ("3.17", "4.0", "4.1", "4.2"),
    "numpy": ("2.0", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6"),
}


def version(package: str) -> str:
    """Of one that has been imported."""
    return str(sys.modules[package].__version__)


def is_established(package: str) -> bool:
    major, minor, *_ = version(package).split(".")
    return f"{major}.{minor}" in ESTABLISHED[package]
