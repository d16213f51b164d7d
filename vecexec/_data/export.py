"""Handing arrays to torch, which is imported on use."""

from __future__ import annotations

from typing import Any

from vecexec._util import trees
from vecexec._util.trees import Array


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
