"""Every touch of the process-wide generators: `np.random`, and a worker's `random` and torch.

Each env has its own stream behind the `np.random` functions. While a shard works, it borrows
`np.random`, installs the stream of whichever env it calls, and in the end gives back what it found.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from vecexec import _os
from vecexec._random import seeding

T = TypeVar("T")

_random: Any = np.random
_install: Callable[[Any], None] = _random.set_bit_generator
_installed: Callable[[], Any] = _random.get_bit_generator
_get = object.__getattribute__
_set_class = vars(object)["__class__"].__set__

_WATCH = "watch"
_seeded_modules: set[str] = set()
_process_key = 0


def drop_cached_gaussian() -> None:
    """Borrowing `np.random` does this to the caller, so layouts that do not borrow must too."""
    with _lock:
        _install(_installed())


def seed_process(key: int) -> None:
    """Seed a worker's `random`, `np.random` and, once it is imported, torch. Once each."""
    global _process_key
    _process_key = _process_key or key
    for name, seeder in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
        if name in sys.modules and name not in _seeded_modules:
            _seeded_modules.add(name)
            getattr(sys.modules[name], seeder)(seeding.env_seed(seeding.child(key, len(name))))


def process_key() -> int:
    """What this worker was first seeded from, or 0."""
    return _process_key


class RngSwap:
    """One borrowing of `np.random`, and the generator that it displaced.

    Within a thread, swaps nest, and each puts back what it displaced. Those of two threads can end
    in the other order. The later swap then holds a stream of the earlier one's, and would leave
    that installed for good. So a swap that ends early hands what it displaced on to the next.
    Making threads wait for each other instead would let one hung env block every executor.
    """

    __slots__ = ("displaced",)

    displaced: Any


_swaps: list[RngSwap] = []  # those under way, oldest first
_lock = threading.RLock()  # over that list and the swaps that go with it, never over an env


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_os.after_fork(_renew_lock)


class Streams:
    """The `np.random` streams of one shard's envs, by row.

    Installing a stream costs up to a tenth of a cheap env's step, and seeding one a sixth of a
    reset, while most envs never draw from theirs. So a loop over envs calls `expect` once, which
    installs a stand-in, and then only notes the `row` that it is at. NumPy takes a generator's lock
    before each draw, and reads its attributes for everything else. Either trips the stand-in, which
    installs that row's stream before anything is drawn. From then on, `eager` tells this kind of
    loop to `install` before each env.
    """

    def __init__(self) -> None:
        self.row = 0
        self.eager = True
        self.armed_for = ""  # the kind of loop, while the stand-in is installed
        self.watched: dict[str, Any] | None = None
        self._generators: list[Any] = []
        self._due_seeds: dict[int, int] = {}
        self._drawing_loops: set[str] = set()
        self._stand_in: Any = None

    def add(self, key: int) -> None:
        self._generators.append(np.random.MT19937(key))

    def lend(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, which may use the methods below, and then restore `np.random`."""
        swap = RngSwap()
        try:
            self.borrow(swap)
            return function(*args)
        finally:
            try:
                self.give_back(swap)
            except BaseException:  # Ctrl-C must not cost the caller its generator
                self.give_back(swap)
                raise

    def borrow(self, swap: RngSwap) -> None:
        with _lock:
            swap.displaced = _installed()
            _swaps.append(swap)

    def give_back(self, swap: RngSwap) -> None:
        """Safe to repeat."""
        with _lock:
            self.armed_for = ""
            if _swaps and _swaps[-1] is swap:
                _install(swap.displaced)
                _swaps.pop()
            elif swap in _swaps:
                _swaps[_swaps.index(swap) + 1].displaced = swap.displaced
                _swaps.remove(swap)

    def reseed(self, row: int, start: int | dict[str, Any]) -> None:
        """From its next `install` on, the row's stream follows from a seed, or has a `state`."""
        if isinstance(start, dict):
            self._due_seeds.pop(row, None)
            self._generators[row].state = start
        else:
            self._due_seeds[row] = start

    def watch(self, row: int) -> None:
        """Have `watched` be the row's state before its next use, if there is one.

        Reading a state takes 35 µs, so the stand-in waits for the use.
        """
        self.row, self.watched = row, None
        self.expect(_WATCH)
        if self.eager:
            self.install(row)
            self.watched = self._generators[row].state

    def install(self, row: int) -> None:
        self.armed_for = ""
        _install(self._generators[row])
        if row in self._due_seeds:
            # A child of the seed, so as to differ from any stream that the env makes from it.
            np.random.seed(seeding.env_seed(seeding.child(self._due_seeds[row], 0)))
            del self._due_seeds[row]

    def be_lazy(self) -> None:
        """Let `expect` use a stand-in from now on, if this NumPy allows."""
        if stand_in_works():
            self._stand_in = _Disarmed(self)

    def expect(self, loop: str) -> None:
        """Get ready for a loop of calls of the kind `loop`: "step" or "reset"."""
        if self._stand_in is None or loop in self._drawing_loops:
            self.eager = True
            self.armed_for = ""
            return
        self.eager = False
        if not self.armed_for:
            # NumPy reads two attributes to install it, which must not trip it.
            _set_class(self._stand_in, _Disarmed)
            _install(self._stand_in)
            _set_class(self._stand_in, _StandIn)
        self.armed_for = loop

    def trip(self) -> None:
        with _lock:
            if self.armed_for:
                loop = self.armed_for
                self._drawing_loops.add(loop)
                self.eager = True
                self.install(self.row)
                if loop == _WATCH:
                    self.watched = self._generators[self.row].state


class _Tripwire:
    """The stand-in's lock."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams

    def __enter__(self) -> None:
        if self.streams.armed_for:
            self.streams.trip()

    def __exit__(self, *exc_info: object) -> None:
        pass


class _Disarmed(np.random.MT19937):
    """The stand-in while it is being installed."""

    lock: Any = None  # hides NumPy's, so that the instance's is found

    def __init__(self, streams: Streams) -> None:
        super().__init__(0)
        self.lock = _Tripwire(streams)


class _StandIn(_Disarmed):
    """Whatever is asked of it goes to the stream that tripping it installs."""

    def __getattribute__(self, name: str) -> Any:
        with _get(self, "lock"):
            real = _installed()
            return _get(self, name) if real is self else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        with _get(self, "lock"):
            if name == "state" and _installed() is not self:
                np.random.set_state(value)


@functools.cache
def stand_in_works() -> bool:
    """Whether this NumPy behaves as `Streams` says. If not, shards always install streams."""
    uses: list[Callable[[], Any]] = [
        lambda: np.random.random(),
        lambda: np.random.normal(size=3).tolist(),
        lambda: np.random.randint(1000),
        lambda: np.random.permutation(9).tolist(),
        lambda: np.random.seed(3),
        lambda: np.random.get_state(legacy=False)["state"]["key"][1],
    ]
    streams = Streams()
    streams.add(0)

    def agrees(number: int) -> bool:
        use = uses[number]
        streams.reseed(0, 1)
        streams.install(0)
        expected = use(), np.random.random()
        streams.reseed(0, 1)
        streams.expect(f"use {number}")
        return (use(), np.random.random()) == expected

    try:
        streams._stand_in = _Disarmed(streams)
        return all(streams.lend(agrees, number) for number in range(len(uses)))
    except Exception:
        return False
