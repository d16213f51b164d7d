"""Swapping the generators behind `np.random`, `random` and torch while some code runs.

A *stream* is a separate sequence of random numbers that takes the place of one such generator. For
example, an env that calls `np.random.uniform` draws from its own NumPy stream, so its episodes
follow from their seeds, and the user's `np.random` does not move. `Streams` holds the streams of
one env or function. A `Borrower` saves the user's generators before, and restores them afterwards.
"""

from __future__ import annotations

import enum
import functools
import random
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from vecexec import _os
from vecexec._random import seeding
from vecexec._util import generators

T = TypeVar("T")

_numpy: Any = np.random  # NumPy's type stubs lack some functions of this module


class Source(enum.Flag):
    """The kinds of generator that some code draws from."""

    NOTHING = 0
    NUMPY = enum.auto()
    RANDOM = enum.auto()
    TORCH = enum.auto()
    SPACES = enum.auto()  # the code calls `sample`, and each space has its own generator
    ALL = NUMPY | RANDOM | TORCH | SPACES


def process_wide(sources: Source) -> list[Any]:
    """Return the process-wide generators of these sources.

    Torch's are included only if it is imported: one for the CPU, and one for each GPU in use.
    """
    names = {Source.NUMPY: "np.random", Source.RANDOM: "random"}
    found = [generators.process_wide(name) for source, name in names.items() if source in sources]
    return found + _of_torch() if Source.TORCH in sources else found


def _of_torch() -> list[Any]:
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def _key(seed: int, library: int) -> int:
    return seeding.child(seed, zlib.crc32(b"%d" % library))


# There is a stream class for each library. Its static methods `save` and `restore` act on the
# user's generator. An instance is one stream: `install` puts it in the place of the user's
# generator, and `keep` records how far a call has advanced it.


class MT19937(np.random.MT19937):
    """NumPy's MT19937, but sharing the lock of the user's bit generator.

    A thread that draws from `np.random` first takes the lock of the current bit generator, and then
    draws from whichever one is current by that time. With separate locks, that thread and an env
    could draw from one generator at once, which crashes NumPy. The class must keep this name,
    because NumPy checks it.
    """

    lock = _numpy.get_bit_generator().lock


class _Vacancy(MT19937):
    """A placeholder bit generator, which captures the user's `spare` as it is installed.

    `np.random` makes normal numbers in pairs and keeps the second, the *spare*, for the next call.
    `set_bit_generator` drops the spare, so we must save it. Only `get_state` shows it, and that
    takes 45 µs to copy the user's whole state, which would add half to a step of four CartPoles. So
    we call `get_state` from inside `set_bit_generator`, when NumPy reads our `capsule`. At that
    moment the spare is still there, but the state is this class's, which is empty.
    """

    spare: float | None = None
    state: Any = property(lambda self: {"bit_generator": "MT19937"})

    @property
    def capsule(self) -> Any:
        found: Any = np.random.get_state(legacy=False)
        self.spare = found["gauss"] if found["has_gauss"] else None
        return super().capsule


_VACANCY = _Vacancy(0)


class _NumPyStream:
    def __init__(self, key: int) -> None:
        self.bits = MT19937(key)
        self.install = functools.partial(_numpy.set_bit_generator, self.bits)

    def seed(self, seed: int) -> None:
        """Seed the stream with a child of `seed`, to differ from an env's `RandomState(seed)`."""
        np.random.RandomState(self.bits).seed(seeding.env_seed(seeding.child(seed, 0)))

    @staticmethod
    def save() -> Any:
        theirs = _numpy.get_bit_generator()
        if MT19937.lock is not theirs.lock:
            MT19937.lock = theirs.lock
        return [theirs, None]

    @staticmethod
    def vacate(saved: Any) -> None:
        with MT19937.lock:  # no thread may draw while the bit generator is being swapped
            _numpy.set_bit_generator(_VACANCY)
            saved[1] = _VACANCY.spare

    @staticmethod
    def restore(saved: Any) -> None:
        theirs, spare = saved
        with MT19937.lock:
            _numpy.set_bit_generator(theirs)
        if spare is not None:
            np.random.set_state({**theirs.state, "has_gauss": 1, "gauss": spare})


class _RandomStream:
    """A stream for Python's `random`, which keeps a seed and not a state.

    Seeding takes a third of the time of saving and restoring a state. So each call starts from a
    seed that was drawn at the end of the previous call.
    """

    save = staticmethod(random.getstate)
    restore = staticmethod(random.setstate)

    def __init__(self, key: int) -> None:
        self.seed(key)

    def seed(self, seed: int) -> None:
        self._next = _key(seed, 0)

    def install(self) -> None:
        random.seed(self._next)

    def keep(self, is_step: bool) -> None:
        """Draw the seed for the next call.

        A call that is not a step or a reset, such as `render`, advances the stream only if it has
        drawn from it. Otherwise, rendering would change the episode.
        """
        following = random.getrandbits(64)
        if is_step or following != random.Random(self._next).getrandbits(64):
            self._next = following


class _TorchStream:
    def __init__(self, key: int) -> None:
        self.seed(key)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] = []

    def install(self) -> None:
        self.restore(self._states)
        for index, generator in enumerate(_of_torch()):
            if index >= len(self._states):
                generator.manual_seed(_key(self._seed, 1 + index))

    def keep(self, is_step: bool) -> None:
        self._states = self.save()

    @staticmethod
    def save() -> list[Any]:
        return [generator.get_state() for generator in _of_torch()]

    @staticmethod
    def restore(saved: list[Any]) -> None:
        for generator, state in zip(_of_torch(), saved):
            generator.set_state(state)


_KINDS: dict[Source, Any] = {
    Source.NUMPY: _NumPyStream,
    Source.RANDOM: _RandomStream,
    Source.TORCH: _TorchStream,
}

_turn = threading.RLock()  # threads take turns, since they share the process-wide generators


def turn() -> threading.RLock:
    """Return the lock under which streams run. Its holder sees no other thread's streams."""
    return _turn


def _forget_turn() -> None:
    global _turn
    _turn = threading.RLock()


_os.after_fork(_forget_turn)


class Borrower:
    """Saves the user's generators, calls a function, and restores them.

    The function may run any number of `Streams`. Saving and restoring is most of the cost, so a
    shard pays it once for all of its envs.
    """

    def __init__(self, sources: Source) -> None:
        self.sources = sources
        self._kinds = [kind for source, kind in _KINDS.items() if source in sources]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if not self._kinds:
            return function(*args)
        with _turn:
            saved = [kind.save() for kind in self._kinds]
            try:
                if self._kinds[0] is _NumPyStream:
                    _NumPyStream.vacate(saved[0])
                return function(*args)
            finally:
                try:
                    self._give_back(saved)
                except BaseException:  # Ctrl-C must not leave a stream installed
                    self._give_back(saved)
                    raise

    def _give_back(self, saved: list[Any]) -> None:
        for kind, state in zip(self._kinds, saved):
            kind.restore(state)


class Streams:
    """The streams of one env, function or policy: one for each of the `sources` that it uses."""

    def __init__(self, sources: Source, key: int = 0) -> None:
        self._key = key
        self._made: dict[Source, Any] = {}
        self.use(sources)

    def use(self, sources: Source) -> None:
        """Use streams for these sources from now on. A new one starts from the initial key."""
        self.sources = sources
        self._borrower = Borrower(sources)
        used = [self._stream(source) for source in _KINDS if source in sources]
        self.installs = [stream.install for stream in used]
        self.keeps = [stream.keep for stream in used if hasattr(stream, "keep")]

    def _stream(self, source: Source) -> Any:
        if source not in self._made:
            self._made[source] = _KINDS[source](self._key)
        return self._made[source]

    def bit_generator(self) -> np.random.BitGenerator:
        """Return the NumPy stream's bit generator. `seed` seeds it even if it is not installed."""
        bits: np.random.BitGenerator = self._stream(Source.NUMPY).bits
        return bits

    def seed(self, seed: int) -> None:
        for stream in self._made.values():
            stream.seed(seed)

    def run(self, function: Callable[..., T], *args: Any, is_step: bool = True) -> T:
        """Call `function` on these streams. A `Borrower` must have saved the user's generators."""
        for install in self.installs:
            install()
        try:
            return function(*args)
        finally:
            for keep in self.keeps:
                keep(is_step)

    def call(self, function: Callable[..., T], *args: Any, is_step: bool = False) -> T:
        """Call `function` on these streams, and restore the user's generators afterwards."""
        return self._borrower.call(lambda: self.run(function, *args, is_step=is_step))

    def call_seeded(
        self, key: int, own: Sequence[Any], function: Callable[..., T], *args: Any
    ) -> T:
        """Seed the streams and the generators in `own` from `key`, and call `function`.

        Both the user's generators and those in `own` are restored afterwards.
        """
        states = list(map(generators.get_state, own))
        self.seed(key)
        try:
            for index, generator in enumerate(own):
                generators.seed(generator, seeding.child(key, index))
            return self.call(function, *args, is_step=True)
        finally:
            for generator, state in zip(own, states):
                generators.set_state(generator, state)
