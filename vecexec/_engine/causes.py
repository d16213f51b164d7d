"""For `check_env`: naming why an env's episodes depend on more than its task and seed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from vecexec._engine import gym_compat
from vecexec._engine.cloning import fingerprint
from vecexec._mirror.scan import Scan
from vecexec._mirror.survey import Survey
from vecexec._random import generators


def _survey(env: Any) -> Survey:
    survey = Survey()
    survey.add([type(layer) for layer in gym_compat.layers(env)])
    return survey


def _shared_generators(env: Any) -> dict[str, Any]:
    """Those that every env of a process would draw from."""
    found = {"Python's `random`": generators.process_wide("random")}
    if "torch" in sys.modules:
        found["torch's global generator"] = generators.process_wide("torch")
    for name, generator in _survey(env).generators:
        found[f"the generator in {name}"] = generator
    return found


def _moved(found: dict[str, Any], work: Callable[[], Any]) -> list[str]:
    before = {name: generators.checksum(generator) for name, generator in found.items()}
    work()
    return [name for name in found if generators.checksum(found[name]) != before[name]]


def shared_draws(env: Any, work: Callable[[], Any]) -> str:
    """A sentence, or "" if `work` draws from no generator that envs share."""
    names = " and ".join(_moved(_shared_generators(env), work))
    return f"It draws from {names}, which all envs of a process share." if names else ""


def own_draws(env: Any, work: Callable[[], Any]) -> list[str]:
    """The env's attributes that hold a generator from which `work` draws."""
    found = {
        "self.np_random" if name == "_np_random" else f"self.{name}": generator
        for layer in gym_compat.layers(env)
        for name, value in getattr(layer, "__dict__", {}).items()
        if not hasattr(value, "step")
        for generator in Scan(value, contents=False).generators[:1]
    }
    return _moved(found, work)


def shared_changes(env: Any, work: Callable[[], Any]) -> str:
    """A sentence, or "" if `work` changes no global or class attribute that the env names."""

    def digests() -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for (_, path), entry in _survey(env).entries.items():
            found.setdefault(path[:1], []).append(entry.offer.digest)
        return found

    before = digests()
    work()
    names = [path[0] for path, digest in digests().items() if before.get(path) != digest]
    return f"It changes {' and '.join(names)}, which all envs of a process share." if names else ""


def overwritten_task(env: Any, set_task: Callable[[], Any], reset: Callable[[], Any]) -> list[str]:
    """The attributes that `set_task` changes, if `reset` leaves nothing of any of them."""
    before = fingerprint(env)
    set_task()
    written = {name: new for name, new in fingerprint(env).items() if new != before.get(name)}
    reset()
    after = fingerprint(env)
    changed = [digest for name, digest in after.items() if digest != before.get(name)]
    return [] if any(digest in changed for digest in written.values()) else list(written)


def uncopied(env: Any) -> str:
    """A sentence, or "" if a worker gets all the globals that the env names."""
    names = " and ".join(_survey(env).obstacles)
    return f"It names {names}, which cannot be copied to a worker." if names else ""
