"""Handing paths to torch and to Minari, which are imported on use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from vecexec._base import trees
from vecexec._base.trees import Array

if TYPE_CHECKING:
    from vecexec.paths import Paths


def to_torch(padded: dict[str, Any], device: Any, dtype: Any) -> dict[str, Any]:
    import torch

    def convert(array: Array) -> Any:
        if isinstance(array, torch.Tensor):
            return array.to(device)
        if array.dtype.hasobject:
            return array
        floats = (dtype or torch.get_default_dtype()) if array.dtype.kind == "f" else None
        return torch.as_tensor(array, dtype=floats, device=device)

    return {name: trees.apply(convert, value) for name, value in padded.items()}


def _minari_infos(infos: dict[Any, Any], name: str) -> dict[str, Any]:
    """Minari's infos have a row for the reset too. Ours are of steps, so that row is zero."""
    result: dict[str, Any] = {}
    for key, value in infos.items():
        if isinstance(value, dict):
            result[str(key)] = _minari_infos(value, f"{name}/{key}")
        elif value.dtype.hasobject:
            raise TypeError(
                f"Minari takes only numeric infos, but {name}/{key} holds objects. Delete it first."
            )
        else:
            result[str(key)] = np.concatenate([np.zeros_like(value[:1]), value])
    return result


def to_minari(paths: Paths, dataset_id: str, env: Any, metadata: dict[str, Any]) -> Any:
    import minari
    from minari.data_collector import EpisodeBuffer

    def listed(array: Array) -> Any:
        return array.tolist() if array.dtype.hasobject else array

    episodes = []
    for path, seed in zip(paths, paths.seeds.tolist()):
        last = np.arange(len(path["rewards"])) == len(path["rewards"]) - 1
        infos = _minari_infos(path["env_infos"], "env_infos")
        if path["agent_infos"]:
            infos["agent_infos"] = _minari_infos(path["agent_infos"], "agent_infos")
        observations = trees.apply(
            lambda seen, following: listed(np.concatenate([seen, following[-1:]])),
            path["observations"],
            path["next_observations"],
        )
        episodes.append(
            EpisodeBuffer(
                seed=seed if seed >= 0 else None,
                observations=observations,
                actions=trees.apply(listed, path["actions"]),
                rewards=path["rewards"],
                terminations=last & path["terminated"],
                truncations=last & path["truncated"],
                infos=infos,
            )
        )
    if isinstance(env, gymnasium.vector.VectorEnv):
        metadata["observation_space"] = env.single_observation_space
        metadata["action_space"] = env.single_action_space
    else:
        metadata["env"] = env
    metadata.setdefault("jpeg_encoding", False)  # which would change image observations
    dataset = minari.create_dataset_from_buffers(dataset_id, episodes, **metadata)
    dataset.storage.update_episode_metadata([{"task_id": t} for t in paths.task_ids.tolist()])
    return dataset
