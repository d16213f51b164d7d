"""Borrowing the process's generators for users' code, and giving them back as they were."""

from __future__ import annotations

import functools
import itertools
import secrets
import threading
import types
from collections.abc import Callable, Collection, Iterable
from threading import get_ident
from typing import Any, TypeVar

import gymnasium
import numpy as np

from vecexec import _os
from vecexec._random import generators, seeding
from vecexec._random.generators import RANDOM, RANDOM_FIELDS, get_state, set_state

T = TypeVar("T")

_random: Any = np.random
install: Callable[[Any], None] = _random.set_bit_generator
installed: Callable[[], Any] = _random.get_bit_generator


def _spare_normal() -> memoryview:
    """Where `np.random` keeps the second of a pair of normal numbers, and whether it has one.

    `install` drops that number, and `get_state` takes 40 µs, which is a third of a cheap step.
    """
    example, number = np.random.RandomState(0), np.float64(0.123456789)
    example.set_state(("MT19937", np.ones(624, np.uint32), 0, 1, float(number)))
    place = _os.fields_of(example, np.random.RandomState).tobytes().index(number.tobytes())
    fields = _os.fields_of(generators.process_wide("np.random"), np.random.RandomState)
    return fields[place - 8 : place + 8]


SPARE_NORMAL = _spare_normal()


class RngSwap:
    """One borrowing, and what it displaced: `np.random`, `random`, and other generators' states.

    Within a thread, swaps nest, and each puts back what it displaced. Those of two threads can end
    in the other order. The later swap then holds a stream of the earlier one's, and would leave
    that installed for good. So a swap that ends early hands what it displaced on to the next.
    Making threads wait for each other instead would let one hung env block every executor.

    Attributes:
        states: by generator. Whoever changes another than those two adds its state first.
        fresh_key: gives the seeds of generators that this thread makes without one.
    """

    __slots__ = ("displaced", "fresh_key", "states", "thread")

    def begin(self, fresh_key: Callable[[], int]) -> None:
        self.fresh_key, self.thread = fresh_key, get_ident()
        self.states: dict[Any, Any] = {}
        with lock:
            fields = SPARE_NORMAL.tobytes(), RANDOM_FIELDS.tobytes()
            self.displaced = installed(), RANDOM.gauss_next, fields
            _swaps.append(self)

    def end(self) -> None:
        """Safe to repeat."""
        with lock:
            if _swaps and _swaps[-1] is self:
                for generator, state in self.states.items():
                    set_state(generator, state)
                bit_generator, RANDOM.gauss_next, fields = self.displaced
                install(bit_generator)
                SPARE_NORMAL[:], RANDOM_FIELDS[:] = fields
                _swaps.pop()
            elif self in _swaps:
                later = _swaps[_swaps.index(self) + 1]
                later.displaced = self.displaced
                later.states |= self.states
                _swaps.remove(self)


_swaps: list[RngSwap] = []  # those under way, oldest first
lock = threading.RLock()  # over that list and the swaps that go with it, never over an env


def _forget_swaps() -> None:
    global lock
    lock = threading.RLock()
    _swaps.clear()


_os.after_fork(_forget_swaps)


_Left = tuple[bytes, dict[Any, Any]]  # by a run: the spare normal, and each generator's state


class Seeded:
    """Runs a policy, or a function that draws tasks, with all generators following from a key."""

    def __init__(self) -> None:
        catch_unseeded_generators()
        self._bit_generator = np.random.MT19937(0)
        self._left: _Left | None = None

    def _fresh_key(self) -> int:
        return seeding.child(self._key, next(self._counter))

    def run(self, key: int, own: Iterable[Any], function: Callable[..., T], *args: Any) -> T:
        """`own` are the generators to seed besides the process-wide ones."""
        self._key, self._counter = key, itertools.count(seeding.FRESH, -1)
        return self._lend([*own, *generators.shared()], None, function, args)

    def can_go_on(self) -> bool:
        """Whether the last run ended well, and torch has no new generators."""
        return self._left is not None and len(self._left[1]) == len(generators.shared())

    def go_on(self, function: Callable[[], T]) -> T:
        """As `run`, from where the last one has left the generators. That is quicker."""
        assert self._left is not None
        return self._lend(self._left[1], self._left, function, ())

    def _lend(
        self, each: Collection[Any], left: _Left | None, function: Callable[..., T], args: Any
    ) -> T:
        swap, self._left = RngSwap(), None
        try:
            swap.begin(self._fresh_key)
            install(self._bit_generator)
            if left is None:
                seed_numpy(self._key)
            else:
                SPARE_NORMAL[:] = left[0]
            for index, generator in enumerate(each):
                if generator is not RANDOM:
                    swap.states.setdefault(generator, get_state(generator))
                if left is None:
                    generators.seed(generator, seeding.child(self._key, index))
                else:
                    set_state(generator, left[1][generator])
            result = function(*args)
            self._left = SPARE_NORMAL.tobytes(), dict(zip(each, map(get_state, each)))
            return result
        finally:
            try:
                swap.end()
            except BaseException:  # Ctrl-C must not cost the caller its generators
                swap.end()
                raise


def seed_numpy(key: int) -> None:
    """From a child of `key`, so as to differ from any stream that an env makes from its seed."""
    np.random.seed(seeding.env_seed(seeding.child(key, 0)))


# Generators that nobody has seeded


def _of_this_thread() -> RngSwap | None:
    return next((swap for swap in _swaps[::-1] if swap.thread == get_ident()), None)


class _OfSpaces(np.random.Generator, generators.Stateless):
    """What a space without a seed draws from: `np.random`, for as long as that is borrowed."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or _of_this_thread() is None:
            return super().__getattribute__(name)
        return getattr(np.random.Generator(installed()), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # so a copy of the space has no seed either


def _generator_for_space(seed: int | None = None) -> tuple[np.random.Generator, int]:
    if seed is not None or _of_this_thread() is None:
        return gymnasium.utils.seeding.np_random(seed)
    seed = secrets.randbits(128)
    return _OfSpaces(np.random.PCG64(seed)), seed


def _entropy(bits: int) -> int:
    swap = _of_this_thread()
    return secrets.randbits(bits) if swap is None else swap.fresh_key()


@functools.cache
def catch_unseeded_generators() -> None:
    """Have those that users' code makes during a swap follow our seed. No other is affected.

    `default_rng()` and its like get a seed of ours in place of the system's entropy. A space would
    keep such a generator into later episodes, and a class's envs may share it, so it gets none of
    its own.
    """
    _random.bit_generator.randbits = _entropy
    vars(gymnasium.spaces.space)["seeding"] = types.SimpleNamespace(np_random=_generator_for_space)
