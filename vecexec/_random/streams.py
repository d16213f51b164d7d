"""Each env's own streams behind `np.random`, `random`, torch's generator and those in globals.

While a shard works, it borrows those, installs the streams of whichever env it calls, and in the
end gives back what it found.
"""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np

from vecexec._random import generators, seeding, swap
from vecexec._random.generators import RANDOM, RANDOM_FIELDS
from vecexec._random.swap import RngSwap, install, installed

T = TypeVar("T")

SPARE = -1  # the row of one more set of streams, for draws that must not depend on the env

_WATCHED_CALLS = 100  # of each kind

_get = object.__getattribute__
_set_class = vars(object)["__class__"].__set__


class _Shared:
    """A generator that cannot be replaced as `np.random` can, and each row's state of it."""

    def __init__(self, generator: Any, name: str) -> None:
        self.generator = generator
        self.is_used = False
        self.states: dict[int, Any] = {}  # a row that has none starts from its seed
        self._salt = zlib.crc32(name.encode())
        self._row: int | None = None  # whose state it has been given
        self._given: Any = None

    def install(self, row: int, seed: int, borrowing: RngSwap) -> None:
        generator, state = self.generator, self.states.get(row)
        if generator not in borrowing.states:  # for `random`, that is its quiet state
            borrowing.states[generator] = generators.get_state(generator)
        if state is None:
            generators.seed(generator, seeding.child(seed, self._salt))
            state = self.states[row] = generators.get_state(generator)
        else:
            generators.set_state(generator, state)
        self._row, self._given = row, state

    def put_away(self) -> None:
        """Keep what the env has made of the state."""
        row, self._row = self._row, None
        if row is not None:
            state = generators.get_state(self.generator)
            self.is_used = self.is_used or not generators.is_same(state, self._given)
            if self.is_used and row in self.states:
                self.states[row] = state


class Streams:
    """The streams of one shard's envs, by row.

    Installing them costs more than a cheap env's step, while most envs never draw from theirs. So
    a loop over envs calls `expect` once, and then only notes the `row` that it is at, unless
    `eager` tells it to `install` before each env. It does so once there is a sign of draws:

    - For `np.random`, `expect` installs a stand-in. NumPy takes a generator's lock before each
      draw, and reads its attributes for everything else. Either trips the stand-in, which installs
      that row's stream before anything is drawn.
    - The others have no such hook. They count as used if the envs' code names them, or if their
      state moves in the first calls of each kind, which are all eager. In other loops, `random` has
      a state from the seed of row 0, so a first draw there is repeatable, and is noticed.
    """

    def __init__(self) -> None:
        swap.catch_unseeded_generators()
        self.row = 0
        self.eager = True
        self.armed_for = ""  # the kind of loop, while the stand-in is installed
        self._bit_generators: dict[int, Any] = {SPARE: np.random.MT19937(0)}
        self._seeds: dict[int, int] = collections.defaultdict(int)
        self._unseeded: set[int] = set()  # rows whose bit generator has yet to take its seed
        self._fresh_keys: dict[int, int] = {}  # the last of each row's
        self._random = _Shared(RANDOM, "0")
        self._quiet: bytearray | None = None  # its state in loops that are not eager
        self._given: bytearray | None = None  # the same, as of `borrow`
        self._shared = {RANDOM: self._random}
        self._used: list[_Shared] = []
        self._active: Collection[_Shared] = ()  # those that `install` sets in this loop
        self._loop = ""
        self._calls: dict[str, int] = collections.defaultdict(int)  # the eager ones, by loop
        self._drawing_loops: set[str] = set()
        self._stand_in: Any = None
        self._borrowing = RngSwap()

    def start(self, row: int, key: int) -> None:
        """Give a row new streams, for the constructor of its env."""
        self.reseed(row, key)
        self._unseeded.remove(row)
        self._bit_generators[row] = np.random.MT19937(key)

    def reseed(self, row: int, seed: int) -> None:
        """From its next `install` on, the row's streams follow from `seed`."""
        self._seeds[row] = seed
        self._unseeded.add(row)
        self._quiet = self._quiet if row else None
        self._fresh_keys.pop(row, None)
        for shared in self._shared.values():
            shared.states.pop(row, None)

    def count_as_used(
        self, libraries: Collection[str], named: Iterable[tuple[str, Any]], idle: Collection[Any]
    ) -> None:
        """The envs' code names these `libraries`, and these generators in variables.

        The `idle` among those are only watched in the first calls.
        """
        for shared in self._process_wide():
            shared.is_used |= ("random" if shared is self._random else "torch") in libraries
        names: list[str] = []
        for name, generator in named:
            shared = _Shared(generator, f"{name} {names.count(name)}")
            self._shared.setdefault(generator, shared).is_used |= generator not in idle
            names.append(name)
        self._used = [shared for shared in self._shared.values() if shared.is_used]

    def _process_wide(self) -> list[_Shared]:
        """There may be more than last time, if torch has been imported or has found a GPU."""
        found = generators.shared()
        for index, generator in enumerate(found):
            if generator not in self._shared:
                self._shared[generator] = _Shared(generator, str(index))
        return [self._shared[generator] for generator in found]

    def checksums(self) -> list[int]:
        """Of the installed streams. They differ after a draw."""
        self._process_wide()
        checksums = map(generators.checksum, [installed(), *self._shared])
        return [*checksums, self._fresh_keys.get(self.row, 0)]

    def _fresh_key(self) -> int:
        last = self._fresh_keys.get(self.row, self._seeds[self.row])
        self._fresh_keys[self.row] = key = seeding.child(last, seeding.FRESH)
        return key

    # Borrowing

    def lend(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, which may use the methods below, and then restore all generators."""
        borrowing = RngSwap()
        try:
            self.borrow(borrowing)
            return function(*args)
        finally:
            try:
                self.give_back(borrowing)
            except BaseException:  # Ctrl-C must not cost the caller its generators
                self.give_back(borrowing)
                raise

    def borrow(self, borrowing: RngSwap) -> None:
        borrowing.begin(self._fresh_key)
        self._borrowing = borrowing
        if self._quiet is None:
            RANDOM.seed(seeding.child(self._seeds[0], seeding.QUIET))
            self._quiet = bytearray(RANDOM_FIELDS)
        self._given = RANDOM_FIELDS[:] = self._quiet
        RANDOM.gauss_next = None

    def give_back(self, borrowing: RngSwap) -> None:
        """Safe to repeat."""
        self.armed_for = ""
        if self._active:
            self._put_away()
        given, self._given = self._given, None
        if given is not None and given != RANDOM_FIELDS and not self._random.is_used:
            self._random.is_used = True
            self._used.append(self._random)
        borrowing.end()

    def _put_away(self) -> None:
        for shared in self._shared.values():
            shared.put_away()
        self._used = [shared for shared in self._shared.values() if shared.is_used]
        self._active = ()
        if RANDOM in self._borrowing.states:
            generators.set_state(RANDOM, self._borrowing.states.pop(RANDOM))

    # Around the calls of envs

    def be_lazy(self) -> None:
        """Let `expect` use a stand-in from now on, if this NumPy allows."""
        if stand_in_works():
            self._stand_in = _Disarmed(self)

    def expect(self, loop: str, watch: bool = False) -> None:
        """Get ready for calls of the kind `loop`. With `watch`, as if they were the first."""
        if self._active:
            self._put_away()
        self._loop, self._active = loop, self._used
        if watch or self._calls[loop] < _WATCHED_CALLS:
            self._process_wide()
            self._active = list(self._shared.values())
        if self._active or self._stand_in is None or loop in self._drawing_loops:
            self.eager = True
            self.armed_for = ""
            return
        self.eager = False
        if not self.armed_for:
            # NumPy reads two attributes to install it, which must not trip it.
            _set_class(self._stand_in, _Disarmed)
            install(self._stand_in)
            _set_class(self._stand_in, _StandIn)
        self.armed_for = loop

    def install(self, row: int) -> None:
        self.armed_for, self.row = "", row
        install(self._bit_generators[row])
        if row in self._unseeded:
            swap.seed_numpy(self._seeds[row])
            self._unseeded.remove(row)
        if self._active:
            self._calls[self._loop] += 1
            for shared in self._active:
                shared.put_away()
                shared.install(row, self._seeds[row], self._borrowing)

    def trip(self) -> None:
        with swap.lock:
            if self.armed_for:
                self._drawing_loops.add(self.armed_for)
                self.eager = True
                self.install(self.row)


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
            real = installed()
            return _get(self, name) if real is self else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        with _get(self, "lock"):
            if name == "state" and installed() is not self:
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
    streams.start(0, 0)

    def agrees(number: int) -> bool:
        use = uses[number]
        streams.reseed(0, 1)
        streams.install(0)
        expected = use(), np.random.random()
        streams.reseed(0, 1)
        streams._calls[f"use {number}"] = _WATCHED_CALLS
        streams.expect(f"use {number}")
        return (use(), np.random.random()) == expected

    try:
        streams._stand_in = _Disarmed(streams)
        return all(streams.lend(agrees, number) for number in range(len(uses)))
    except Exception:
        return False
