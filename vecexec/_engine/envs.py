"""The interface through which a shard calls its envs.

It has three implementations, the *back ends*: `SingleEnvs`, `BatchedRows` and `StandIn`.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import logging
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vecexec import _os
from vecexec._data.flat_space import FlatSpace, Unusable
from vecexec._data.infos import Infos
from vecexec._engine.buffers import Results
from vecexec._engine.builder import Builder
from vecexec._engine.cloning import Cloner
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import Description, Edit
from vecexec._engine.spaces import Refusal, Spaces, outline
from vecexec._globals import mirror
from vecexec._random import seeding
from vecexec._random.streams import Borrower, Source, Streams
from vecexec._util import checks, gym_compat, trees
from vecexec._util.heartbeat import CLOSING, HEARTBEAT
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, EnvError

# Rows are always ascending. A list is faster for a few rows or seeds, and an array for many.
Rows = list[int] | Array
Seeds = Sequence[int | None] | Array


def agree(descriptions: Sequence[Description], alike: bool) -> Description:
    """Merge the shards' descriptions, and check that all envs have spaces of the same shapes.

    With `alike`, their action spaces must also be equal.
    """
    notes = dict.fromkeys(note for each in descriptions for note in each.warnings)
    spaces_from: dict[int, Spaces] = {}
    for description in descriptions:
        for index, spaces in description.spaces_from.items():
            note_if_different(spaces_from, index, spaces)
    first, *_ = spaces_from.values()
    for index, spaces in spaces_from.items():
        if spaces.shapes() != first.shapes():
            raise EnvError(
                f"has spaces of shapes {spaces.shapes()}, but the first env has {first.shapes()}.",
                index,
            )
        if alike and outline(spaces.action) != outline(first.action):
            raise EnvError(
                f"has {spaces.action} for actions, but the first env has {first.action}.", index
            )
    return descriptions[0]._replace(
        warnings=list(notes),
        spaces_from=spaces_from,
        constructors_draw=any(each.constructors_draw for each in descriptions),
        sources=functools.reduce(operator.or_, (each.sources for each in descriptions)),
        draws=frozenset().union(*(each.draws for each in descriptions)),
    )


def note_if_different(spaces_from: dict[int, Spaces], index: int, spaces: Spaces) -> None:
    """Add env `index` to a `Description.spaces_from` if its spaces differ from the last entry."""
    last = next(reversed(spaces_from.values()), None)
    if last is None or spaces.outlines() != last.outlines():
        spaces_from[index] = spaces


def warn(description: Description) -> None:
    for note in description.warnings:
        checks.warn(note)


class Envs(abc.ABC):
    """Calls the envs whose indices are `share`, and writes what they return into `results`.

    Row 0 is the first of those envs. `reset` and `step` must run inside `borrower.call`, which
    saves and restores the user's generators.
    """

    back_end = "single envs"  # for the `Description`
    results: Results
    observations: FlatSpace
    actions: FlatSpace

    def __init__(self, factory: EnvFactory, share: range) -> None:
        self.factory = factory
        self.share = share
        self.limit = factory.limit or sys.maxsize  # the shard truncates episodes at this length
        self.envs: list[Any] = []
        self.streams: list[Streams] = []  # one for each env
        self.borrower = Borrower(Source.NOTHING)  # covers every generator that some env uses
        self._unclosed = enumerate(self.envs)
        # The rows that have never been reset, each with the seed to use if its reset gives none.
        self.first_seeds: dict[int, int | None] = dict.fromkeys(range(len(share)))
        # The spaces that new tasks have changed, by row, until the shard has reported them.
        self.new_spaces: dict[int, Spaces] = {}
        # With on_error="skip", the rows whose call has failed, until the shard has reported them.
        self.failures: dict[int, EnvError] = {}
        self.constructors_draw = False
        self.draws: set[int | None] = set()  # for the `Description`

    @abc.abstractmethod
    def build(self, key: int) -> Description:
        """Build the envs. The random numbers that their constructors draw are seeded from `key`."""

    @abc.abstractmethod
    def edit(self, edits: Sequence[Edit]) -> list[int]:
        """Set tasks and attributes. Return the rows whose env a task hook has replaced."""

    @abc.abstractmethod
    def reset(self, rows: Rows, seeds: Seeds, options: Sequence[Any]) -> Infos | None:
        """Reset `rows`, store their observations, and return their infos."""

    @abc.abstractmethod
    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, Rows]:
        """Step `rows` (None means all). Return their infos, and the rows whose episode ended.

        The flags of those rows must be false beforehand. `raw_infos` says that the user will get
        the infos as one dict per env.
        """

    @abc.abstractmethod
    def offer_seed(self, row: int, seed: int) -> bool:
        """Offer a seed for a first reset that has none. Return whether the row uses it."""

    def attach(self, results: Results, observations: FlatSpace, actions: FlatSpace) -> None:
        self.results = results
        self.observations = observations
        self.actions = actions

    def allow_new_tasks(self, rows: Iterable[int]) -> None:  # noqa: B027
        """Accept any task in these envs, since the user is about to get direct access to them."""

    def record_ends(self, rows: list[int]) -> None:  # noqa: B027
        """Tell the wrappers that count episodes that the sampler has ended those of `rows`."""

    def objects(self) -> list[Any]:
        """Return the env objects, for the user."""
        self.allow_new_tasks(range(len(self.share)))
        return list(self.envs)

    def classes(self) -> list[type]:
        """Return the classes of the envs and their wrappers."""
        layers = (layer for env in self.envs for layer in gym_compat.layers(env))
        return list(dict.fromkeys(map(type, layers)))

    def construct(self, row: int, key: int, make: Callable[[], Any]) -> None:
        """Add `make()` to the envs, with its random draws seeded from `key` and its index."""
        index = self.share[row]
        with self.calling(row, "its factory"):
            self.builder: Builder = self.factory.builder(index)  # a worker unpickles it here
            env, streams, draws = self.builder.build(make, seeding.child(key, index))
        self.envs.append(env)
        self.streams.append(streams)
        self.add_sources(row, streams.sources)
        self.constructors_draw |= draws is not None
        self.draws.add(None if isinstance(self.builder.maker, Cloner) else draws)

    def add_sources(self, row: int, sources: Source) -> None:
        """Give the env of `row` streams for these generators too."""
        self.streams[row].use(self.streams[row].sources | sources)
        self.borrower = Borrower(self.borrower.sources | sources)

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        """Return `function(env, *args)` for each row. `request` is `(function, args)`, pickled."""
        self.allow_new_tasks(rows)
        results = []
        for row in rows:
            with self.calling(row, doing):
                function, args = mirror.load(request)
                result = self.streams[row].call(function, self.envs[row], *args)
                results.append(trees.snapshot(result))
        return results

    def close(self) -> EnvError | None:
        """Close the envs and return the first error. No env closes twice, even after an interrupt.

        Many envs cannot close before their first reset. Such an error is only logged, since the run
        never needed that env.
        """
        failures = []
        for row, env in self._unclosed:
            try:
                with HEARTBEAT.marked(CLOSING, self.share[row] + 1), self.calling(row, "close"):
                    getattr(env, "close", lambda: None)()
            except EnvError as error:
                if row in self.first_seeds:
                    logging.getLogger("vecexec").info("Never reset, %s", error)
                    continue
                logging.getLogger("vecexec").warning("%s", error)
                failures.append(error)
            except _os.Overdue:
                advice = "was interrupted in close. Pass a longer close_timeout."
                failures.append(EnvError(advice, self.share[row]))
            except BaseException:
                logging.getLogger("vecexec").warning(
                    "The close() of env %d was cut short.", self.share[row]
                )
                raise
        self.envs.clear()
        return failures[0] if failures else None

    @contextlib.contextmanager
    def calling(self, row: int, doing: str) -> Iterator[None]:
        """Wrap a call into an env: turn its errors into `EnvError`s, and advance the heartbeat."""
        try:
            yield
        except USER_ERRORS as error:
            raise self.blame(row, doing, error) from error
        finally:
            HEARTBEAT.beat()

    def blame(self, row: int, doing: str, error: BaseException, hint: str = "") -> EnvError:
        index = self.share[row]
        if type(error) is Refusal:
            return EnvError(str(error), index)
        if isinstance(error, Unusable):
            blamed = EnvError(f"returned something unusable from {doing}: {error}.", index)
        else:
            blamed = EnvError(f"failed in {doing}{hint}", index).caused_by(error)
        blamed.doing, blamed.__cause__ = doing, error
        return blamed

    def fail(self, row: int, error: EnvError) -> None:
        """Raise `error`, or only record it if it is the env's own and `on_error` is "skip"."""
        if not self.factory.skips or not error.can_be_skipped:
            raise error
        self.failures[row] = error

    def limit_warnings(self, own: int | None) -> list[str]:
        limit = self.factory.limit
        if own is None or limit is None or own >= limit:
            return []
        return [
            f"The env's own TimeLimit of {own} steps is shorter than max_path_length={limit}, "
            f"so episodes end after {own} steps."
        ]
