"""A `Collector`'s envs: in one loop with the policy in the caller, or in a loop per process."""

from __future__ import annotations

from typing import Any

from vecexec._engine.engine import Engine
from vecexec._engine.source import Source
from vecexec._random import global_rng
from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.grid import LostEpisode
from vecexec._sampling.ledger import Ledger
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Plan
from vecexec._sampling.trials import Piece, Supply, Trials, make_trials
from vecexec._workers.limits import Limits
from vecexec._workers.member import Member
from vecexec._workers.pool import Workers

Pieces = list[tuple[range, Piece]]  # each after its envs


def _is_endless(supply: Supply) -> bool:
    return not supply.ids and supply.draw is None


class OneLoop:
    def __init__(self, source: Source, root: int, workers: Workers, limits: Limits) -> None:
        self._engine = Engine(source, root, workers, limits)
        self._trials = Trials(Loop(self._engine))
        self.supervisor, self.upkeep = self._engine.supervisor, self._engine.upkeep
        self.description, self.sample_tasks = self._engine.description, self._engine.sample_tasks
        self.supervisor.drop_at_close(self, "_trials", "upkeep")

    def begin(self) -> None:
        """Start one of the user's calls."""
        self._engine.begin()
        self.upkeep.deliver(self.upkeep.latest)

    def collect(
        self, plan: Plan, supply: Supply, steps: int, ledger: Ledger, there: bool
    ) -> Pieces:
        """Go on from `ledger`. `there`: the envs stand where it says."""
        everyone = range(self._engine.size)
        while True:
            try:
                if not there:
                    self._trials.catch_up(plan, ledger.progress(everyone), _is_endless(supply))
                return [(everyone, self._trials.collect(plan, supply, steps))]
            except LostEpisode:  # the supervisor has counted the restart
                there = False


class ManyLoops(DistributedLoop):
    """A new worker catches up, and the supervisor then sends it the call that was lost."""

    make_member = staticmethod(make_trials)
    _target: tuple[Plan, Ledger, bool] | None = None  # during a run

    def begin(self) -> None:
        self._target = None
        self.supervisor.begin()
        global_rng.drop_cached_gaussian()
        self.upkeep.deliver(self.upkeep.latest)

    def set_up(self, members: list[Member]) -> None:
        super().set_up(members)
        self._behind = {*getattr(self, "_behind", ()), *members}
        if self._target is not None:
            self._catch_up(members)

    def _catch_up(self, members: list[Member]) -> None:
        assert self._target is not None
        plan, ledger, endless = self._target
        arguments: dict[Member, Any] = {
            m: (plan, ledger.progress(m.share), endless) for m in members
        }
        self.supervisor.call_each("catch_up", arguments)
        self._behind.difference_update(members)

    def collect(
        self, plan: Plan, supply: Supply, steps: int, ledger: Ledger, there: bool
    ) -> Pieces:
        members = self.supervisor.members
        self._target = plan, ledger, _is_endless(supply)
        try:
            self._catch_up([member for member in members if not there or member in self._behind])
            pieces = self.supervisor.broadcast(
                members, "collect", plan, supply, steps, start_up=False
            )
        finally:
            self._target = None
            self.supervisor.abandon()
        return [(member.share, piece) for member, piece in zip(members, pieces)]
