"""Write paths to a Minari dataset, so that it gets either all of them or none.

Minari is an optional dependency, so each function imports it only when it is called.
"""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecexec import _os
from vecexec._data.flat_space import FlatSpace
from vecexec._data.storage import how_to_drop, plain_column, plain_value
from vecexec._util import checks, trees
from vecexec._util.trees import Array

_EPISODES, _METADATA = "main_data.hdf5", "metadata.json"  # Minari's files
# This file marks a dataset that is being created. If the process is killed, it stays behind, and
# the next export removes the dataset.
_UNFINISHED = ".unfinished"
_MAX_ATTRIBUTE = 60_000  # HDF5 takes no more bytes than this in one attribute.
_BATCH_BYTES = 2**24  # Episodes go to Minari in batches that need about this much room.


def export(paths: Any, dataset_id: str, env: Any, append: bool, metadata: dict[str, Any]) -> Any:
    """Do the work of `Paths.to_minari`, under a lock that keeps other exports to it waiting."""
    import filelock
    import minari
    from minari.storage import get_dataset_path

    if not isinstance(dataset_id, str) or not re.fullmatch(r"[-\w/]+-v\d+", dataset_id):
        raise ValueError(
            'dataset_id must be a name and a version, such as "cartpole/random-v0", '
            f"got {checks.shown(dataset_id)}."
        )
    folder = get_dataset_path(dataset_id)
    with filelock.FileLock(get_dataset_path() / f".{dataset_id.replace('/', '.')}.lock"):
        if (folder / _UNFINISHED).exists():
            shutil.rmtree(folder)
        if not folder.exists():
            _create(paths, dataset_id, folder, {**_source_of_spaces(env), **metadata})
        elif append:
            _append(minari.load_dataset(dataset_id).storage, paths)
        else:
            raise ValueError(
                f"dataset_id must be new, got {dataset_id!r}, which already exists. "
                "Pass append=True to add to it."
            )
        return minari.load_dataset(dataset_id)


def _create(paths: Any, dataset_id: str, folder: Path, settings: dict[str, Any]) -> None:
    """Create a dataset with these paths, and remove it again if anything fails."""
    import minari

    remove = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        with _os.before_termination(remove):
            settings = {"jpeg_encoding": False, **settings}  # JPEG would change the pixels
            dataset = minari.create_dataset_from_buffers(dataset_id, [], **settings)
            (folder / _UNFINISHED).touch()
            _fill(dataset.storage, paths)
            (folder / _UNFINISHED).unlink()
    except BaseException:
        remove()
        raise


def _source_of_spaces(env: Any) -> dict[str, Any]:
    """Return the keyword arguments from which Minari learns the spaces of a new dataset."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        spaces = env.single_observation_space, env.single_action_space
    elif hasattr(env, "observation_space") and not isinstance(env, gymnasium.Env):
        spaces = env.observation_space, env.action_space
    elif env is None or isinstance(env, str | gymnasium.Env | EnvSpec):
        return {"env": env}
    else:
        raise TypeError(
            f"env must be an id, an env, an executor or a sampler, got {checks.shown(env)}."
        )
    return dict(zip(("observation_space", "action_space"), spaces))


def _fill(storage: Any, paths: Any, first_id: int = 0) -> None:
    """Write the paths into an empty storage."""
    _check_fit("observations", paths.observations, storage.observation_space)
    _check_fit("actions", paths.actions, storage.action_space)
    metadata = list(_episode_metadata(paths, first_id))
    storage.update_episodes([])  # sets up the file, even if there are no paths
    file, start = storage.data_path / _EPISODES, 0
    for episodes, size in _batches(_episodes(paths, metadata)):
        if file.exists():  # Minari's other formats have no such file
            _check_room(file, size)
        stop = start + len(episodes)
        storage.update_episodes(episodes)
        storage.update_episode_metadata(metadata[start:stop], range(start, stop))
        start = stop


def _batches(episodes: Iterable[Any]) -> Iterator[tuple[list[Any], int]]:
    """Yield lists of episodes, each with the bytes of disk that it may need."""
    batch, size = [], 0
    for episode in episodes:
        batch.append(episode)
        size += _room_for(episode)
        if size >= _BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def _room_for(episode: Any) -> int:
    """Return a generous estimate of the bytes that an episode takes in HDF5.

    HDF5 pads each array to whole chunks, and adds a few kilobytes for each array and each episode.
    """
    size = 16384
    for part in trees.leaves(vars(episode)):
        size += 3 * np.asarray(part).nbytes + (4096 if isinstance(part, np.ndarray) else 64)
    return size


def _check_room(file: Path, size: int) -> None:
    """Raise an `OSError` unless the file can grow by `size` bytes, and leave it as it was.

    HDF5 may crash the process if the disk fills up while it writes an array. Unlike a query for
    the free space, a trial write also finds quotas and limits on the size of a file.
    """
    with _os.Amendment(file) as trial:
        trial.seek(0, os.SEEK_END)
        trial.write(bytes(size))


def _append(storage: Any, paths: Any) -> None:
    """Add the paths to a dataset, which stays as it was if anything fails.

    Minari first writes the new episodes into a temporary dataset, where a failure does no harm.
    They are then copied into the real file, whose old bytes change only at the commit.
    """
    totals = storage.read_raw_metadata(storage.data_path)
    if totals["data_format"] != "hdf5":
        raise ValueError(f"append needs a dataset in hdf5, got one in {totals['data_format']}.")
    first_id = totals["total_episodes"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        _os.Amendment(storage.data_path / _EPISODES) as file,
        _os.replacing(storage.data_path / _METADATA) as metadata,
    ):
        spaces = storage.observation_space, storage.action_space
        draft = storage.new(scratch, *spaces, jpeg_encoding=totals.get("jpeg_encoding", True))
        _fill(draft, paths, first_id)
        _copy_episodes(Path(scratch, _EPISODES), file, first_id)
        totals["total_episodes"] += len(paths)
        totals["total_steps"] += len(paths.rewards)
        totals["dataset_size"] = float(storage.get_size())
        metadata.write(json.dumps(totals).encode())
        metadata.flush()  # a full disk must show before the commit
        file.commit()


def _copy_episodes(draft: Path, file: _os.Amendment, first_id: int) -> None:
    """Copy all episodes of the draft into the file, and number them from `first_id` on."""
    import h5py

    try:
        with h5py.File(draft) as source, h5py.File(file, "r+") as target:
            for index in range(len(source)):
                name = f"episode_{first_id + index}"
                if name in target:  # an earlier export was killed before it counted this episode
                    del target[name]
                source.copy(f"episode_{index}", target, name)
                target[name].attrs["id"] = first_id + index
    except Exception as error:
        # After a failed write, h5py raises an unrelated error while it closes the file.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _check_fit(name: str, values: Any, space: Any) -> None:
    found = trees.apply(lambda array: None if array.dtype.hasobject else array.shape[1:], values)
    if found != (expected := FlatSpace(space).shapes):
        raise ValueError(f"{name} must have the dataset's shapes {expected}, got {found}.")


def _episodes(paths: Any, metadata: list[dict[str, Any]]) -> Iterator[Any]:
    """Yield Minari's episode for each path. They are made on demand, to take little memory."""
    from minari.data_collector import EpisodeBuffer

    def listed(array: Array) -> Any:
        return array.tolist() if array.dtype.hasobject else array

    resets = trees.apply(plain_column, paths.reset_infos)
    terminals, start = paths.terminals, 0
    for index, (path, seed) in enumerate(zip(paths, paths.seeds.tolist())):
        steps = len(path["rewards"])
        terminations, start = terminals[start : start + steps], start + steps
        truncations = path.get("episode_ends", np.zeros(steps, bool)) & ~terminations
        truncations[-1] = path["truncated"]
        infos = _infos(path["env_infos"], _row(resets, index), steps, "env_infos")
        ours = {"agent_infos": _infos(path["agent_infos"], {}, steps, "agent_infos")}
        if "states" in path:
            # Each state goes in the row of its observation. The final observation has no state.
            padded = _infos({"states": path["states"]}, {}, steps, "states")["states"]
            ours["states"] = trees.apply(lambda array: np.roll(array, -1, 0), padded)
        for name, value in ours.items():
            if len(value) and infos.setdefault(name, value) is not value:
                raise ValueError(
                    f"The env has an info {name!r} too. Pass drop=['env_infos/{name}']."
                )
        observations = trees.apply(
            lambda seen, following: listed(np.concatenate([seen, following[-1:]])),
            path["observations"],
            path["next_observations"],
        )
        yield EpisodeBuffer(
            seed=seed if seed >= 0 else None,
            # Of an episode's metadata, `minari.combine_datasets` keeps only the seed and options.
            options={"vecexec": metadata[index]},
            observations=observations,
            actions=trees.apply(listed, path["actions"]),
            rewards=path["rewards"],
            terminations=terminations,
            truncations=truncations,
            infos=infos,
        )


def _row(infos: dict[Any, Any], index: int) -> dict[Any, Any]:
    """Return one row of batched infos, with only the keys that were reported for that row.

    As in Gymnasium's vector envs, the mask `infos["_x"]` tells which rows have reported "x".
    """
    masks = {f"_{key}" for key in infos} & infos.keys()
    return {
        key: _row(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if key not in masks and (f"_{key}" not in masks or infos[f"_{key}"][index])
    }


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _infos(of_steps: dict[Any, Any], of_reset: Any, steps: int, name: str) -> dict[str, Any]:
    """Return an episode's infos as Minari stores them: a row for the reset, then one per step.

    A value that only the reset or only the steps have reported is zero in the other rows.
    """
    of_reset = of_reset if isinstance(of_reset, dict) else {}
    result: dict[str, Any] = {}
    for key in {**of_steps, **of_reset}:
        first, rest = of_reset.get(key), plain_column(of_steps.get(key))
        if isinstance(first if rest is None else rest, dict):
            result[str(key)] = _infos(rest or {}, first, steps, f"{name}/{key}")
            continue
        if rest is None and not _is_numeric(first):
            continue
        if rest is None:
            rest = np.zeros((steps, *np.shape(first)), np.result_type(first))
        if not _is_numeric(rest):
            raise TypeError(
                f"Minari takes only numeric infos, but {name}/{key} holds objects."
                + how_to_drop(f"{name}/{key}")
            )
        if not _is_numeric(first) or np.shape(first) != rest.shape[1:]:
            is_mask = str(key).startswith("_") and str(key)[1:] in of_reset
            first = np.full(rest.shape[1:], is_mask, rest.dtype)
        result[str(key)] = np.concatenate([np.array(first)[None], rest])
    return result


def _episode_metadata(paths: Any, first_id: int) -> Iterator[dict[str, Any]]:
    """Yield each path's metadata. `first_id` is the number of the first path in the dataset."""
    tasks = {key: _attributes("task", task, "tasks") for key, task in (paths.tasks or {}).items()}
    for index, task_id in enumerate(paths.task_ids.tolist()):
        yield {
            "export_id": first_id,
            "task_id": _attribute(task_id) if _attribute(task_id) is not None else str(task_id),
            "trial_id": int(paths.trial_ids[index]),
            "position": int(paths.positions[index]),
            **(tasks.get(task_id, {}) if tasks else {}),
            **_attributes("reset_infos", _row(paths.reset_infos, index)),
        }


def _attributes(name: str, value: Any, field: str = "") -> dict[str, Any]:
    """Flatten a value to HDF5 attributes with names such as "task/goal", as Minari does for dicts.

    If the value cannot be stored, the error tells the user to drop `field`, or else `name`.
    """
    value = plain_value(value)
    if isinstance(value, dict):
        parts = [_attributes(f"{name}/{key}", item, field) for key, item in value.items()]
        return {key: item for part in parts for key, item in part.items()}
    if (attribute := _attribute(value)) is None:
        raise TypeError(
            f"Minari takes only numbers, text, bytes and arrays of up to {_MAX_ATTRIBUTE // 8} "
            f"numbers here, but {name} is {checks.shown(value)}.{how_to_drop(field or name)}"
        )
    return {name: attribute}


def _attribute(value: Any) -> Any:
    """Return the value as an HDF5 attribute, or None if HDF5 cannot hold it.

    Bytes become a list of numbers, and a `Path` becomes text.
    """
    value = str(value) if isinstance(value, Path) else value
    if isinstance(value, str):
        return str(value) if value.isprintable() else None
    try:
        array = np.frombuffer(value, np.uint8) if type(value) is bytes else np.asarray(value)
    except ValueError:  # nested lists of unequal lengths
        return None
    fits = array.dtype.kind in "biuf" and 8 * array.size <= _MAX_ATTRIBUTE
    return array.tolist() if fits else None
