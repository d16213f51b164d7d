"""The file format of `Paths`, which docs/paths.md describes."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium.spaces import GraphInstance

from vecexec import _os
from vecexec._util import checks, trees
from vecexec._util.trees import Array

FORMAT = "vecexec.paths"
VERSION = 4
_PLAIN_VERSION = 3  # `save` writes this if it can, so that earlier releases read the file
_PATH = type(Path())  # not a subclass, which may stand for a URL

# A file may unpack to _MOST_GROWTH times its size, or to _ANY_FILE bytes if that is more.
_MOST_GROWTH, _ANY_FILE = 100, 64 << 20

File = str | os.PathLike[str] | IO[bytes]

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "graph": GraphInstance}


def _check_key(value: Any, name: str) -> None:
    """Refuse a dict key, such as a tensor, that would not be hashable after loading."""
    if type(value) is tuple:
        for part in value:
            _check_key(part, name)
    elif not isinstance(plain_value(value), Hashable):
        raise TypeError(
            f"{name} has the key {checks.shown(value)}, which a file cannot hold."
            + how_to_drop(name)
        )


class _Encoder:
    """Turns values into JSON that refers to arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.heap = bytearray()  # the many small arrays inside object columns
        self.version = _PLAIN_VERSION

    def field(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {
                "dict": [
                    [self.key(k, name), self.field(v, f"{name}/{k}")] for k, v in value.items()
                ]
            }
        if type(value) is tuple:
            return {"tuple": [self.field(v, f"{name}/{i}") for i, v in enumerate(value)]}
        value = plain_column(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            entry = name if name.isidentifier() else f"{name.split('/')[0]}.{len(self.arrays)}"
            self.arrays[entry] = value
            return {"entry": entry}
        return self.item(value, name)

    def key(self, value: Any, name: str) -> Any:
        _check_key(value, name)
        return self.item(value, name)

    def item(self, value: Any, name: str) -> Any:
        value = plain_value(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, dict):
            return {"dict": [[self.key(k, name), self.item(v, name)] for k, v in value.items()]}
        for tag, kind in _SEQUENCES.items():
            if type(value) is kind:
                return {tag: [self.item(each, name) for each in value]}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if type(value) is _PATH:
            self.version = VERSION
            return {"path": value.as_posix()}
        if type(value) is complex:
            return {"complex": [value.real, value.imag]}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": [value.shape, [self.item(each, name) for each in value.flat]]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "V":
            array = np.asarray(value)
            place = [array.dtype.str, array.shape, len(self.heap)]
            self.heap += array.tobytes()
            return {"array" if isinstance(value, np.ndarray) else "scalar": place}
        raise TypeError(
            f"{name} holds {checks.shown(value)}, which needs pickle to save.{how_to_drop(name)}"
        )

    def tasks(self, tasks: dict[Any, Any]) -> list[Any]:
        """Encode the tasks as pairs of id and task."""
        try:
            return [[self.key(id, "tasks"), self.item(task, "tasks")] for id, task in tasks.items()]
        except RecursionError:
            raise TypeError(f"tasks holds one that holds itself.{how_to_drop('tasks')}") from None


def how_to_drop(name: str) -> str:
    field = name.split("/")[0]
    if field in ("tasks", "states"):
        return f" Pass drop=[{field!r}]."
    return f" Pass drop=[{name!r}]." if field.endswith("_infos") else ""


class _Decoder:
    """Turns JSON back into values. It reads an entry of the archive when something refers to it."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.unread = {info.filename: info for info in archive.infolist()}
        has_manifest = "manifest.npy" in self.unread
        self.manifest = json.loads(self.entry("manifest").tobytes()) if has_manifest else {}
        if self.manifest.get("format") != FORMAT:
            raise ValueError("it is a zip or npz file, but not one from Paths.save")
        if self.manifest["version"] > VERSION:
            raise ValueError(
                f"it has format version {self.manifest['version']}, which is newer than this "
                f"release's {VERSION}. Upgrade vecexec"
            )
        self._heap = self.entry("heap")
        self._heap_left = len(self._heap)

    def entry(self, name: str) -> Array:
        """Read an array. It must fill its entry, as zip tests the checksum at the last byte."""
        info = self.unread.pop(f"{name}.npy")
        with self._archive.open(info) as stream:
            is_short = np.lib.format.read_magic(stream) == (1, 0)
            read_header = getattr(np.lib.format, f"read_array_header_{1 if is_short else 2}_0")
            shape, _, dtype = read_header(stream)
            size = stream.tell() + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and size != info.file_size:  # NumPy refuses objects
                raise ValueError(f"its entry {name} does not have the size of its shape {shape}")
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False)

    def value(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag == "entry":
            return self.entry(body)
        if tag == "dict":
            return {self.value(key): self.value(value) for key, value in body}
        if tag in _SEQUENCES:
            items = list(map(self.value, body))
            return GraphInstance(*items) if tag == "graph" else _SEQUENCES[tag](items)
        if tag == "bytes":
            return bytes.fromhex(body)
        if tag == "path":
            return Path(body)
        if tag == "complex":
            return complex(*body)
        if tag == "objects":
            return trees.objects(map(self.value, body[1])).reshape(body[0])
        dtype, shape, offset = body
        if tag not in ("array", "scalar") or np.dtype(dtype).hasobject:
            raise ValueError(f"its manifest has an unknown entry {tag!r} of {dtype!r}")
        array: Array = np.ndarray(shape, dtype, self._heap.data, offset)
        self._heap_left -= array.nbytes
        if self._heap_left < 0:
            raise ValueError("its manifest names more bytes than its heap has")
        return array.copy() if tag == "array" else array.copy()[()]


def save(file: File, fields: dict[str, Any], tasks: dict[Any, Any] | None) -> None:
    encoder = _Encoder()
    encoded = {name: encoder.field(value, name) for name, value in fields.items()}
    if fields["_assigned_next"] is None:
        del encoded["_assigned_next"]
    else:
        encoder.version = VERSION
    contents = {"fields": encoded, "tasks": encoder.tasks(tasks or {})}
    manifest = json.dumps({"format": FORMAT, "version": encoder.version, **contents}).encode()
    arrays: dict[str, Any] = {
        "manifest": np.frombuffer(manifest, np.uint8),
        "heap": np.frombuffer(encoder.heap, np.uint8),
        **encoder.arrays,
    }
    if not isinstance(file, str | os.PathLike):
        np.savez(file, **arrays)
        return
    target = Path(file).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"file must be in a folder that exists, got {os.fspath(file)!r}.")
    if target.is_dir():
        raise IsADirectoryError(f"file must be a file, got the folder {os.fspath(file)!r}.")
    if target.exists() and not target.is_file():
        raise ValueError(
            f"file must be a regular file or a new one, got {os.fspath(file)!r}. To write to a "
            "pipe or a device, open it and pass the stream."
        )
    with _os.replacing(target) as stream:
        np.savez(stream, **arrays)


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    """Turn whatever a bad file causes into one `ValueError`."""
    try:
        yield
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot load {file}: it is truncated or damaged ({error}).") from error
    except (LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"Cannot load {file}: it is damaged ({error!r}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {file}: {str(error).rstrip('.')}.") from error


def load(file: File) -> tuple[dict[str, Any], dict[Any, Any] | None]:
    """Return the fields and the tasks of a file."""
    with contextlib.ExitStack() as stack:
        stream: Any = file
        if isinstance(file, str | os.PathLike):
            stream = stack.enter_context(Path(file).expanduser().open("rb"))
        start = stream.read(4)
        if len(start) < 4:
            raise EOFError(f"it has {len(start)} bytes")
        if not start.startswith(b"PK"):
            raise ValueError(f"it is not an npz file from Paths.save, as it starts with {start!r}")
        try:
            return _read(stream)
        except (OSError, SyntaxError, tokenize.TokenError) as error:
            raise zipfile.BadZipFile(repr(error)) from error


def _read(stream: IO[bytes]) -> tuple[dict[str, Any], dict[Any, Any] | None]:
    size = stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        unpacked = sum(info.file_size for info in archive.infolist())
        if unpacked > max(_MOST_GROWTH * size, _ANY_FILE):
            raise ValueError(
                f"its {size:,} bytes would unpack to {unpacked:,}, which is over {_MOST_GROWTH} "
                "times as many. If you have compressed it, store its entries uncompressed"
            )
        checks.fits("its arrays", unpacked)
        decoder = _Decoder(archive)
        fields = {name: decoder.value(node) for name, node in decoder.manifest["fields"].items()}
        pairs = decoder.manifest["tasks"] if decoder.manifest["version"] > 1 else []
        tasks = decoder.value({"dict": pairs})
    if decoder.unread:
        raise ValueError(f"nothing in it refers to its entry {next(iter(decoder.unread))}")
    return fields, tasks or None


def without(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the info `fields` without `names`: "key", "env_infos/key/inner" or "env_infos"."""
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


def plain_value(given: Any) -> Any:
    """Convert an enum member, tensor, named tuple or dataclass to what a file can hold.

    Any other value is returned as it is.
    """
    if isinstance(given, enum.Enum):
        return plain_value(given.value)
    if isinstance(given, tuple) and hasattr(given, "_fields") and type(given) is not GraphInstance:
        return dict(zip(given._fields, given))
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    is_tensor = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray | type)
    return trees.to_numpy(given) if is_tensor else given


def plain_column(given: Any) -> Any:
    """Stack an object array into one array, if `plain_value` converts all of its entries."""
    if not isinstance(given, np.ndarray) or given.dtype != object or given.ndim != 1:
        return given
    values = list(map(plain_value, given))
    if not values or any(new is old for new, old in zip(values, given)):
        return given
    stacked = trees.stack(values)
    return stacked if isinstance(stacked, np.ndarray) else given
