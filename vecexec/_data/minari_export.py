"""Writing paths to Minari datasets, whole or not at all. Minari is imported on use."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecexec import _os
from vecexec._data import minari_episodes
from vecexec._data.layout import Layout
from vecexec._util import checks, trees

if TYPE_CHECKING:
    from vecexec.paths import Paths

_EPISODES, _METADATA = "main_data.hdf5", "metadata.json"  # Minari's files


def export(paths: Paths, dataset_id: str, env: Any, append: bool, metadata: dict[str, Any]) -> Any:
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
        is_new = not folder.exists()
        if not is_new and not append:
            raise ValueError(
                f"dataset_id must be new, got {dataset_id!r}, which already exists. "
                "Pass append=True to add to it."
            )
        try:
            if is_new:  # JPEG, its default, would change image observations
                settings = {"jpeg_encoding": False, **_source_of_spaces(env), **metadata}
                minari.create_dataset_from_buffers(dataset_id, [], **settings)
            storage = minari.load_dataset(dataset_id).storage
            _check_fit("observations", paths.observations, storage.observation_space)
            _check_fit("actions", paths.actions, storage.action_space)
            write = _append if append else _fill
            write(storage, paths)
        except BaseException:
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        return minari.load_dataset(dataset_id)


def _source_of_spaces(env: Any) -> dict[str, Any]:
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


def _fill(storage: Any, paths: Paths, first_id: int = 0) -> None:
    storage.update_episodes(minari_episodes.buffers(paths))
    storage.update_episode_metadata(minari_episodes.metadata(paths, first_id))


def _append(storage: Any, paths: Paths) -> None:
    """Minari writes the new episodes into a draft, where it may fail. They are then copied over."""
    import h5py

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
        with h5py.File(Path(scratch, _EPISODES)) as source, h5py.File(file, "r+") as target:
            for index in range(len(paths)):
                name = f"episode_{first_id + index}"
                if name in target:  # of an export that was killed before it was counted
                    del target[name]
                source.copy(f"episode_{index}", target, name)
                target[name].attrs["id"] = first_id + index
        totals["total_episodes"] += len(paths)
        totals["total_steps"] += len(paths.rewards)
        totals["dataset_size"] = float(storage.get_size())
        metadata.write(json.dumps(totals).encode())
        file.commit()


def _check_fit(name: str, values: Any, space: Any) -> None:
    found = trees.apply(lambda array: None if array.dtype.hasobject else array.shape[1:], values)
    if found != (expected := Layout(space).shapes):
        raise ValueError(f"{name} must have the dataset's shapes {expected}, got {found}.")
