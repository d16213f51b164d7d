"""Leaving infos out of a file, by the names that `Paths.save` takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def without(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """`fields` are dicts of infos. A name is "key", "env_infos/key/inner" or "env_infos"."""
    kept = dict(fields)
    for name in names:
        parts = name.split("/")
        routes = [parts] if parts[0] in fields else [[field, *parts] for field in fields]
        found = [route for route in routes if _has(fields, route)]
        if not found:
            known = sorted({str(key) for infos in fields.values() for key in infos})
            raise ValueError(f"drop must name info keys, which are {known}, got {name!r}.")
        for field, *route in found:
            kept[field] = _without(kept[field], route)
    return kept


def _has(tree: Any, route: list[str]) -> bool:
    entries = tree.items() if isinstance(tree, dict) else ()
    return not route or any(str(k) == route[0] and _has(v, route[1:]) for k, v in entries)


def _without(infos: dict[Any, Any], route: list[str]) -> dict[Any, Any]:
    if len(route) > 1:
        return {k: _without(v, route[1:]) if str(k) == route[0] else v for k, v in infos.items()}
    return {k: v for k, v in infos.items() if route and str(k) not in (route[0], f"_{route[0]}")}
