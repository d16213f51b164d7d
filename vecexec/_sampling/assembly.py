"""Making one `Rollout` of the grids of some loops and runs, and counting its episodes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vecexec._data import results
from vecexec._data.flat_space import FlatSpace
from vecexec._data.table import Table
from vecexec._engine.hooks import STATE
from vecexec._sampling.grid import ARRAYS, Grid
from vecexec._util import trees
from vecexec._util.trees import Array

_BLOCK = 8192  # so many cells are summed at once, which keeps the copies small


class Assembly:
    """Grids are added as they come, and then dropped, so that no step is held twice for long."""

    def __init__(self, steps: int, envs: int, space: FlatSpace) -> None:
        self._shape = steps, envs
        self._space = space
        self._whole: Grid | None = None
        self._infos = {"env": Table(), "agent": Table()}
        self._cells: list[tuple[range, range]] = []  # the steps and envs of each grid
        self._finals: list[tuple[Array, list[Array]]] = []

    def add(self, first: int, share: range, grid: Grid) -> None:
        """`grid` has the envs `share` from the step `first` on."""
        steps = range(first, first + grid.shape[0])
        self._cells.append((steps, share))
        cells, finals = grid.finals()
        t, env = np.divmod(cells, len(share))
        self._finals.append(((t + first) * self._shape[1] + env + share.start, finals))
        if grid.shape == self._shape:
            self._whole = grid
            self._infos = {name: grid.infos(name) for name in self._infos}
            return
        for name, table in self._infos.items():
            table.extend(grid.infos(name))
        whole = self._whole = self._whole or Grid(*self._shape, self._space)
        if first:
            self._end_abandoned_trials(
                whole, first - 1, share.start + grid.trial_starts[0].nonzero()[0]
            )
        where = slice(steps.start, steps.stop), slice(share.start, share.stop)
        for name in ARRAYS:
            getattr(whole, name)[where] = getattr(grid, name)
        for array, values in zip(whole.observations, grid.observations):
            array[where] = values
        for array, values in zip(whole.last, grid.last):
            array[where[1]] = values
        whole.put_actions(where, grid.actions, leading=2)

    def _end_abandoned_trials(self, whole: Grid, step: int, envs: Array) -> None:
        """These envs start trials after `step`. After a failed replay, their last had not ended."""
        cut = envs[~(whole.terminated[step, envs] | whole.truncated[step, envs])]
        whole.truncated[step, cut] = True
        whole.trial_ends[step, envs] = True
        self._finals.append((step * self._shape[1] + cut, [array[cut] for array in whole.last]))

    def steps(self, first: int, stop: int) -> Grid:
        """A view of the latest steps, which all envs have taken."""
        assert self._whole is not None
        return self._whole.view(slice(first, stop))

    def fields(self, actions: FlatSpace) -> dict[str, Any]:
        """Those of a `Rollout` that are arrays of steps. This uses the assembly up."""
        grid, space = self._whole, self._space
        assert grid is not None
        env_infos, agent_infos = map(self._built, list(self._infos))
        cells = np.concatenate([cells for cells, _ in self._finals])
        finals = [np.concatenate(parts) for parts in zip(*(leaves for _, leaves in self._finals))]
        seen, last = list(grid.observations), list(grid.last)
        for i, leaf in enumerate(space.leaves):
            if leaf.stacks:  # together, so that they get the same form and dtype
                cuts = np.cumsum([seen[i].size, len(last[i])])
                every = trees.stack(np.concatenate([seen[i].ravel(), last[i], finals[i]]))
                seen[i] = trees.apply(self._by_step, trees.take(every, slice(cuts[0])))
                last[i], finals[i] = (
                    trees.take(every, s) for s in (slice(*cuts), slice(cuts[1], None))
                )
        flat_actions = [array.reshape(-1, *array.shape[2:]) for array in grid.actions]
        return {
            **{name: getattr(grid, name) for name in ARRAYS},
            "observations": space.tree(seen),
            "last_observations": space.tree(last),
            "actions": trees.apply(self._by_step, actions.batch(flat_actions, tuples=False)),
            "states": env_infos.pop(STATE, None),
            "env_infos": env_infos,
            "agent_infos": agent_infos,
            "_finals": (cells, space.tree(finals)),
        }

    def _by_step(self, flat: Array) -> Array:
        return flat.reshape(*self._shape, *flat.shape[1:])

    def _built(self, name: str) -> dict[Any, Any]:
        table, envs = self._infos.pop(name), self._shape[1]
        if table.columns and len(self._cells[0][1]) < envs:
            order, start = np.empty(self._shape, np.min_scalar_type(-table.size)), 0
            for steps, share in self._cells:
                block = order[steps.start : steps.stop, share.start : share.stop]
                block[...] = np.arange(start, start + block.size).reshape(block.shape)
                start += block.size
            table = table.take(order.ravel(), consume=True)
        built: dict[Any, Any] = trees.apply(self._by_step, table.build())
        return built


class Tally(NamedTuple):
    """Of each env's unfinished episode and trial, so far."""

    returns: Array
    lengths: Array
    successes: Array
    trial_returns: Array

    @staticmethod
    def of_nothing(envs: int) -> Tally:
        return Tally(*np.zeros((4, envs)))


def _totals(values: Any, ends: Array, carried: Array) -> tuple[Array, Array]:
    """The sums of `values` between `ends`, and each env's sum since its last one."""
    steps, envs = ends.shape
    width = max(1, _BLOCK // steps)
    sums, left = [], np.empty(envs)
    for first in range(0, envs, width):
        span = slice(first, first + width)
        # A row for each env. The zero after its steps ensures that it has an unfinished sum.
        rows = np.zeros((len(carried[span]), steps + 1))
        rows[:, :-1] = values[:, span].T
        rows[:, 0] += carried[span]
        starts = np.ones(rows.shape, bool)
        starts[:, 1:] = ends[:, span].T
        cuts = np.flatnonzero(starts)
        found = np.add.reduceat(rows.ravel(), cuts)
        is_unfinished = np.append(cuts[1:] % (steps + 1) == 0, True)
        sums.append(found[~is_unfinished])
        left[span] = found[is_unfinished]
    return np.concatenate(sums), left


def summarize(fields: dict[str, Any], tally: Tally) -> tuple[dict[str, float], Tally]:
    rewards, done = fields["rewards"], fields["terminated"] | fields["truncated"]
    success = fields["env_infos"].get("success")
    has_success = isinstance(success, np.ndarray) and success.shape == rewards.shape
    returns, return_left = _totals(rewards, done, tally.returns)
    lengths, length_left = _totals(np.broadcast_to(1.0, done.shape), done, tally.lengths)
    trials, trial_left = _totals(rewards, fields["trial_ends"], tally.trial_returns)
    hits, hits_left = np.empty(0), np.zeros(done.shape[1])
    if has_success:
        hits, hits_left = _totals(results.is_success(success), done, tally.successes)
    counts = {"steps": rewards.size, "episodes": len(returns), "trials": len(trials)}
    summary = {name: float(count) for name, count in counts.items()}
    summary |= results.of_episodes(returns, lengths, fields["terminated"], hits > 0)
    if len(trials):
        summary["trial_return_mean"] = float(trials.mean())
    return summary, Tally(return_left, length_left, hits_left, trial_left)
