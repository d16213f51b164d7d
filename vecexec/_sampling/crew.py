"""A `Collector`'s envs: in one loop with the policy in the caller, or in a loop per process."""

from __future__ import annotations

from typing import Any

from vecexec._engine.engine import Engine
from vecexec._engine.factory import EnvFactory
from vecexec._engine.settings import Settings
from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.grid import LostEpisode
from vecexec._sampling.ledger import Ledger
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Plan
from vecexec._sampling.trials import Piece, Supply, Trials, make_trials
from vecexec._workers.handles import Handle

Pieces = list[tuple[range, Piece]]  # each after its envs


def _is_endless(supply: Supply) -> bool:
    return not supply.ids and supply.draw is None


class OneLoop:
    def __init__(self, factory: EnvFactory, settings: Settings) -> None:
        self._engine = Engine(factory, settings)
        self._trials = Trials(Loop(self._engine))
        self.supervisor, self.sync = self._engine.supervisor, self._engine.sync
        self.description, self.sample_tasks = self._engine.description, self._engine.sample_tasks
        self.supervisor.on_close(self._release)

    def _release(self) -> None:
        self._trials = Trials(self._trials.loop)

    def begin(self) -> None:
        """Start one of the user's calls."""
        self._engine.begin()
        self.sync.deliver()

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

    make_loop = staticmethod(make_trials)
    _target: tuple[Plan, Ledger, bool] | None = None  # during a run

    def begin(self) -> None:
        self._target = None
        super().begin()

    def set_up(self, handles: list[Handle]) -> None:
        super().set_up(handles)
        self._behind = {*getattr(self, "_behind", ()), *handles}
        if self._target is not None:
            self._catch_up(handles)

    def _catch_up(self, handles: list[Handle]) -> None:
        assert self._target is not None
        plan, ledger, endless = self._target
        arguments: dict[Handle, Any] = {
            m: (plan, ledger.progress(m.share), endless) for m in handles
        }
        self.supervisor.call_each("catch_up", arguments)
        self._behind.difference_update(handles)

    def collect(
        self, plan: Plan, supply: Supply, steps: int, ledger: Ledger, there: bool
    ) -> Pieces:
        handles = self.supervisor.handles
        self._target = plan, ledger, _is_endless(supply)
        try:
            self._catch_up([handle for handle in handles if not there or handle in self._behind])
            pieces = self.supervisor.broadcast(
                handles, "collect", plan, supply, steps, start_up=False
            )
        finally:
            self._target = None
            self.supervisor.abandon()
        self.sync.check_set_up()
        return [(handle.share, piece) for handle, piece in zip(handles, pieces)]
