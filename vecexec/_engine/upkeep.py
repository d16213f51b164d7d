"""Keeping what runs in the workers as the caller has it: code, globals, registry and settings."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium

from vecexec._engine import registry
from vecexec._engine.source import Source
from vecexec._mirror import residence
from vecexec._mirror.entries import Entry, Key, Offer
from vecexec._mirror.survey import Large, Survey, code_in
from vecexec._mirror.update import update
from vecexec._util import checks
from vecexec._workers.member import Member, RemoteMember
from vecexec._workers.supervisor import Supervisor
from vecexec._workers.surroundings import Surroundings
from vecexec._workers.worker import Worker

_serials = itertools.count()


class Briefing(NamedTuple):
    """How things stood in the caller at one moment."""

    serial: int  # ascending in time
    entries: dict[Key, Entry]
    offers: dict[Key, Offer]
    registry: registry.Snapshot
    surroundings: Surroundings


# What each worker has last had, from whichever of its users.
_delivered: weakref.WeakKeyDictionary[Worker, Briefing] = weakref.WeakKeyDictionary()


class Upkeep:
    """For one supervisor's workers. `look` makes a briefing, and `deliver` takes it to them.

    Attributes:
        first: the briefing under which the envs were built, and under which new ones will be.
        latest: likewise, the last one. Both are None without workers.
        edition: goes up when the user changes something that envs or tasks name.
    """

    def __init__(self, source: Source, supervisor: Supervisor) -> None:
        self._source = source
        self._supervisor = supervisor
        self._env_code: list[Any] | None = None
        self._task_code: list[Any] = []
        self._large: Large = {}
        self._digests: dict[Key, str] = {}
        self._warned: set[str] = set()
        self.edition = 0
        self.first: Briefing | None = None
        self.latest: Briefing | None = None

    def look(self, tasks: Any = None, policy: Any = None) -> None:
        """At what the envs name, and `tasks` and `policy`, which are about to be sent."""
        self._task_code = [] if tasks is None else code_in(tasks)
        survey = self._survey()
        digests = _digests(survey)
        if any(self._digests.get(key, digest) != digest for key, digest in digests.items()):
            self.edition += 1
        self._digests |= digests
        if self._supervisor.remote:
            if policy is not None:
                survey.add(code_in(policy), firm=True)
            self.latest = self._briefing(survey)

    def overlook(self) -> None:
        """After a call in which envs ran in the caller: their changes are no new edition."""
        if self._supervisor.local is not None:
            self._digests |= _digests(self._survey())

    def look_at_argument(self, value: Any) -> bool:
        """Without the envs, as this may happen at every step. Return whether it names anything."""
        survey = Survey()
        survey.add(code_in(value))
        if survey.entries or survey.obstacles:
            self.latest = self._briefing(survey)
        return bool(survey.entries)

    def freeze(self, policy: Any) -> Briefing:
        """A briefing for later, of what `policy` names now."""
        survey = Survey()
        survey.add(code_in(policy), firm=True)
        for entry in survey.entries.values():
            entry.freeze()
        return self._briefing(survey, reuse=False)

    def _survey(self) -> Survey:
        if self._env_code is None:
            self._env_code = code_in(self._source.given)
        survey, earlier = Survey(), self._large
        survey.add([*self._env_code, *_made_by(self._source.specs)], earlier=earlier)
        if not survey.words.isdisjoint(("make", "make_vec")) or gymnasium.make in self._env_code:
            survey.add(_made_by(list(gymnasium.registry.values())), earlier=earlier)
        self._large = dict(survey.large)
        self._env_entries = dict(survey.entries)  # which keeps the identities of their values
        survey.add(self._task_code)
        return survey

    def _briefing(self, survey: Survey, reuse: bool = True) -> Briefing:
        self._warn(survey.obstacles)
        offers = {key: entry.offer for key, entry in survey.entries.items()}
        facts = offers, registry.snapshot(), self._supervisor.surroundings()
        if reuse and self.latest is not None and self.latest[2:] == facts:
            return self.latest
        return Briefing(next(_serials), survey.entries, *facts)

    def _warn(self, obstacles: dict[str, str]) -> None:
        new = [f"{name} ({kind})" for name, kind in obstacles.items() if name not in self._warned]
        self._warned.update(obstacles)
        if new:
            checks.warn(
                f"{', '.join(new)} cannot be copied, so each worker keeps what its own import gave "
                "it. Pass the data that must reach the workers in params or in a task instead, or "
                "create the object in the env's constructor."
            )

    def deliver(self, briefing: Briefing | None, members: Iterable[Member] | None = None) -> None:
        """To some members' workers, by default all. Values go only where they are wanted."""
        if briefing is None:
            return
        supervisor = self._supervisor
        chosen = supervisor.remote if members is None else members
        remote = [member for member in chosen if isinstance(member, RemoteMember)]
        due = [member for member in remote if _delivered.get(member.worker) is not briefing]
        for member in due:
            _delivered.pop(member.worker, None)
        waiting = due
        values: dict[Key, bytes | None] = {}
        while waiting:
            arguments = briefing.offers, values, supervisor.local is not None, briefing.registry
            answers = supervisor.run(waiting, briefing.surroundings, _catch_up, *arguments)
            values |= {key: briefing.entries[key].data for keys in answers for key in keys}
            waiting = [member for member, keys in zip(waiting, answers) if keys]
        for member in due:
            _delivered[member.worker] = briefing

    def catch_up(self, members: list[Member]) -> None:
        """After envs have been built in these members."""
        if self.latest is self.first and len(members) > len(self._supervisor.remote) > 0:
            self.look()  # the caller's own envs may have imported more of the user's modules
        self.deliver(self.latest, members)

    def prepare(self, members: list[Member]) -> None:
        """Before envs are built in these members."""
        if self.first is None and self._supervisor.remote:
            self.look()
            self.first = self.latest
        if self.first is not None:
            remote = [member for member in members if isinstance(member, RemoteMember)]
            for member in remote:
                member.connect()
                _delivered.pop(member.worker, None)
            self._supervisor.run(remote, self.first.surroundings, _clear_out, if_vacant=True)
            self.deliver(self.first, remote)


def _made_by(specs: list[Any]) -> list[Any]:
    creators = registry.own_entry_points(specs)
    return code_in(creators) if creators else []


def _digests(survey: Survey) -> dict[Key, str]:
    return {key: f"{e.offer.digest}{e.offer.items}" for key, e in survey.entries.items()}


def _catch_up(
    offers: dict[Key, Offer],
    values: dict[Key, bytes | None],
    modest: bool,
    callers_registry: registry.Snapshot,
) -> list[Key]:
    """In a worker. The registry comes last, as importing the user's modules may add to it."""
    wanted = update(offers, values, modest)
    registry.follow(callers_registry)
    return wanted


def _clear_out() -> None:
    residence.move_out()
    registry.forget_copies()
