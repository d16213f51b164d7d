"""Paths in the form of Minari's episodes and their metadata."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vecexec._data import plain
from vecexec._util import trees
from vecexec._util.trees import Array

if TYPE_CHECKING:
    from vecexec.paths import Paths

_MAX_ATTRIBUTE = 60_000  # bytes. HDF5 takes no more in one attribute.


def buffers(paths: Paths) -> Iterator[Any]:
    """One at a time, so that they take little memory."""
    from minari.data_collector import EpisodeBuffer

    def listed(array: Array) -> Any:
        return array.tolist() if array.dtype.hasobject else array

    resets = trees.apply(plain.column, paths.reset_infos)
    for index, (path, seed) in enumerate(zip(paths, paths.seeds.tolist())):
        steps = len(path["rewards"])
        last = np.arange(steps) == steps - 1
        infos = _infos(path["env_infos"], _row(resets, index), steps, "env_infos")
        if path["agent_infos"]:
            infos["agent_infos"] = _infos(path["agent_infos"], {}, steps, "agent_infos")
        observations = trees.apply(
            lambda seen, following: listed(np.concatenate([seen, following[-1:]])),
            path["observations"],
            path["next_observations"],
        )
        yield EpisodeBuffer(
            seed=seed if seed >= 0 else None,
            observations=observations,
            actions=trees.apply(listed, path["actions"]),
            rewards=path["rewards"],
            terminations=last & path["terminated"],
            truncations=last & path["truncated"],
            infos=infos,
        )


def _row(infos: dict[Any, Any], index: int) -> dict[Any, Any]:
    """What one env reported, without masks and the keys that those leave out."""
    masks = {f"_{key}" for key in infos} & infos.keys()
    return {
        key: _row(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if key not in masks and (f"_{key}" not in masks or infos[f"_{key}"][index])
    }


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _infos(of_steps: dict[Any, Any], of_reset: Any, steps: int, name: str) -> dict[str, Any]:
    """A row for the reset, and then one for each step. What either did not report is zero."""
    of_reset = of_reset if isinstance(of_reset, dict) else {}
    result: dict[str, Any] = {}
    for key in {**of_steps, **of_reset}:
        first, rest = of_reset.get(key), plain.column(of_steps.get(key))
        if isinstance(first if rest is None else rest, dict):
            result[str(key)] = _infos(rest or {}, first, steps, f"{name}/{key}")
            continue
        if rest is None and not _is_numeric(first):
            continue
        if rest is None:
            rest = np.zeros((steps, *np.shape(first)), np.result_type(first))
        if not _is_numeric(rest):
            raise TypeError(
                f"Minari takes only numeric infos, but {name}/{key} holds objects. "
                f"Delete that key from paths.{name.split('/')[0]} first."
            )
        if not _is_numeric(first) or np.shape(first) != rest.shape[1:]:
            is_mask = str(key).startswith("_") and str(key)[1:] in of_reset
            first = np.full(rest.shape[1:], is_mask, rest.dtype)
        result[str(key)] = np.concatenate([np.array(first)[None], rest])
    return result


def metadata(paths: Paths, first_id: int) -> Iterator[dict[str, Any]]:
    """`first_id` is the number that the first path gets in the dataset."""
    tasks = {key: _attributes("task", task) for key, task in (paths.tasks or {}).items()}
    for index, task_id in enumerate(paths.task_ids.tolist()):
        yield {
            "export_id": first_id,
            **(_attributes("task_id", task_id) or {"task_id": str(task_id)}),
            "trial_id": int(paths.trial_ids[index]),
            "position": int(paths.positions[index]),
            **(tasks.get(task_id, {}) if tasks else {}),
            **_attributes("reset_infos", _row(paths.reset_infos, index), whole=False),
        }


def _attributes(name: str, value: Any, whole: bool = True) -> dict[str, Any]:
    """Flat, as Minari keeps dicts. Nothing for a `whole` of which some part cannot be kept."""
    value = plain.value(value)
    if isinstance(value, dict):
        parts = [_attributes(f"{name}/{key}", item, whole) for key, item in value.items()]
        if whole and not all(parts):
            return {}
        return {key: item for part in parts for key, item in part.items()}
    if isinstance(value, str):
        return {name: str(value)} if value.isprintable() else {}
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return {}
    fits = array.dtype.kind in "biuf" and 8 * array.size <= _MAX_ATTRIBUTE
    return {name: array.tolist()} if fits else {}
