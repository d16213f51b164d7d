"""Streams that stand in for `np.random`, `random` and torch's generators while some code runs."""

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

_numpy: Any = np.random  # whose stubs lack some of its functions


class Source(enum.Flag):
    """What some code draws from."""

    NOTHING = 0
    NUMPY = enum.auto()
    RANDOM = enum.auto()
    TORCH = enum.auto()
    SPACES = enum.auto()  # it calls `sample`. Those have generators of their own.
    ALL = NUMPY | RANDOM | TORCH | SPACES


def process_wide(sources: Source) -> list[Any]:
    """The generators behind these. Torch has some once it is imported, and one for each GPU."""
    names = {Source.NUMPY: "np.random", Source.RANDOM: "random"}
    found = [generators.process_wide(name) for source, name in names.items() if source in sources]
    return found + _of_torch() if Source.TORCH in sources else found


def _of_torch() -> list[Any]:
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def _key(seed: int, library: int) -> int:
    return seeding.child(seed, zlib.crc32(b"%d" % library))


# A class for each library. `save` and `restore` are about the user's generator. An instance is one
# stream: `install` puts it in that one's place, and `keep` notes how far the draws have moved it.


class MT19937(np.random.MT19937):
    """NumPy's, but with the lock of the user's bit generator. NumPy checks the class's name.

    A thread that draws from `np.random` takes the lock of the bit generator that it finds there,
    and draws from whichever is there once it has that lock. With two locks, it and an env could
    draw from one generator at once, which crashes NumPy.
    """

    lock = _numpy.get_bit_generator().lock


class _Vacancy(MT19937):
    """It takes the place of the user's bit generator until a stream does, and notes their `spare`.

    `np.random` makes normal numbers in pairs, and `set_bit_generator` drops the one that is left
    over. Only `get_state` shows that number, and it takes 45 µs to copy the user's state along with
    it, which would add half to a step of four CartPoles. So we ask at the moment when NumPy reads
    our `capsule`. The number is still there then, but the state is ours, and is nothing to copy.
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
        """From a child of `seed`, so as to differ from any stream that an env makes from that."""
        np.random.RandomState(self.bits).seed(seeding.env_seed(seeding.child(seed, 0)))

    @staticmethod
    def save() -> Any:
        theirs = _numpy.get_bit_generator()
        if MT19937.lock is not theirs.lock:
            MT19937.lock = theirs.lock
        return [theirs, None]

    @staticmethod
    def vacate(saved: Any) -> None:
        with MT19937.lock:  # no thread may be drawing while the kind of bit generator changes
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
    """Seeding `random` takes a third of the time of saving and restoring its state.

    So the stream is a chain: each call begins from a seed that was drawn at the end of the last.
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
        """A call that is no step or reset, such as `render`, moves it only by drawing."""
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

_turn = threading.RLock()  # threads take turns, as the process has each generator only once


def turn() -> threading.RLock:
    """Whoever holds it finds the user's own generators in place."""
    return _turn


def _forget_turn() -> None:
    global _turn
    _turn = threading.RLock()


_os.after_fork(_forget_turn)


class Borrower:
    """Saves and restores the user's generators, once for any number of streams in between."""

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
                except BaseException:  # Ctrl-C must not cost the user's generators
                    self._give_back(saved)
                    raise

    def _give_back(self, saved: list[Any]) -> None:
        for kind, state in zip(self._kinds, saved):
            kind.restore(state)


class Streams:
    """The streams of one env, function or policy, for just the `sources` that it draws from."""

    def __init__(self, sources: Source, key: int = 0) -> None:
        self._key = key
        self._made: dict[Source, Any] = {}
        self.use(sources)

    def use(self, sources: Source) -> None:
        """Have streams for these from now on. One that is new starts from the first key."""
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
        """That of the stream for `np.random`. It follows `seed` even if it is never installed."""
        bits: np.random.BitGenerator = self._stream(Source.NUMPY).bits
        return bits

    def seed(self, seed: int) -> None:
        for stream in self._made.values():
            stream.seed(seed)

    def run(self, function: Callable[..., T], *args: Any, is_step: bool = True) -> T:
        """Call `function` on these streams, within the call of a `Borrower`."""
        for install in self.installs:
            install()
        try:
            return function(*args)
        finally:
            for keep in self.keeps:
                keep(is_step)

    def call(self, function: Callable[..., T], *args: Any, is_step: bool = False) -> T:
        """As `run`, and give the user's generators back afterwards."""
        return self._borrower.call(lambda: self.run(function, *args, is_step=is_step))

    def call_seeded(
        self, key: int, own: Sequence[Any], function: Callable[..., T], *args: Any
    ) -> T:
        """As `call`, from the start of `key`. So are the generators `own`, for this call alone."""
        states = list(map(generators.get_state, own))
        self.seed(key)
        try:
            for index, generator in enumerate(own):
                generators.seed(generator, seeding.child(key, index))
            return self.call(function, *args, is_step=True)
        finally:
            for generator, state in zip(own, states):
                generators.set_state(generator, state)
