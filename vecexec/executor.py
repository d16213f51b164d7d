"""`Executor`: the engine as a Gymnasium vector env with tasks."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecexec._data.infos import Infos, arrange, build_replaced, build_some
from vecexec._engine.base_executor import BaseExecutor
from vecexec._engine.messages import DISABLED, SAME_STEP, Autoreset
from vecexec._engine.settings import Settings
from vecexec._engine.spaces import batch_each
from vecexec._engine.step import Step
from vecexec._sampling.executor_trials import ExecutorTrials
from vecexec._sampling.tasks import TaskTable
from vecexec._util import checks, old_wrappers, pickling, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec._workers.transport import Workers
from vecexec.errors import EnvError, StateError
from vecexec.protocols import TaskHook

# Observations, rewards, terminated, truncated and infos
Batch = tuple[Any, Array, Array, Array, dict[str, Any]]
Seed = int | Sequence[int | None] | None
Options = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


@public
class Executor(BaseExecutor, VectorEnv[Any, Any, Any]):
    """A Gymnasium vector env with tasks: `num_tasks` blocks of `envs_per_task` envs each.

    Args:
        env: a Gymnasium id, a factory, a list of factories, an instance to clone, or `Batched`.
        num_tasks: 1 by default, or as many as a list of factories fills.
        max_path_length: episodes are truncated there. With None, only the env ends them.
        num_envs: in place of `num_tasks`, for as many envs in all.
        workers: 0 for the calling process, a number of subprocesses, "auto", or a pool.
        seed: the root of all the envs' seeds. Results do not depend on `workers`. With None,
            it is taken from `np.random` once the envs need it.
        set_task: `hook(env, task)` in place of the env's `set_task`. It may return another env.
        tasks: as for `Collector`. Each env then draws one before the reset that begins a trial,
            and the infos of each step have `task_id` and `trial_end`.
        trial_length: the episodes of a trial, with `tasks`.
        autoreset_mode: one of Gymnasium's. The default is not Gymnasium's default.
        timeout: seconds that one env call may take in a worker.
        restarts: lost workers to replace without raising. An undisturbed call renews them.
        start_timeout: seconds that a worker may take to start, to build one env or to unpickle.
        close_timeout: seconds that one env's `close` may take in a worker. 60 by default.
    """

    def __init__(
        self,
        env: Any,
        num_tasks: int | None = None,
        envs_per_task: int = 1,
        max_path_length: int | None = None,
        *,
        num_envs: int | None = None,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        tasks: Any = None,
        trial_length: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
    ) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise ValueError(
                f"autoreset_mode must be an AutoresetMode or one of "
                f"{[mode.value for mode in AutoresetMode]}, got {autoreset_mode!r}."
            ) from None
        settings = Settings.of(locals())
        if num_envs is not None:
            num_tasks = _count_tasks(num_envs, num_tasks, envs_per_task)
        table = None if tasks is None else TaskTable(tasks)
        if checks.integer("trial_length", trial_length) > 1 and table is None:
            raise ValueError(f"trial_length must be 1 without tasks, got {trial_length}.")
        if table is not None and envs_per_task != 1:
            raise ValueError(
                f"With tasks, each env draws its own, so envs_per_task must be 1, got "
                f"{envs_per_task}."
            )
        autoreset = Autoreset[self.autoreset_mode.name]
        self._resets_at_once = autoreset is SAME_STEP
        of_engine = DISABLED if table is not None and self._resets_at_once else autoreset
        super().__init__(env, num_tasks, envs_per_task, settings, of_engine)
        self._trials = None
        if table is not None:
            self._trials = ExecutorTrials(self._engine, table, trial_length, autoreset)
        self._is_in_caller = workers == 0
        self._used_send = False  # since the last `step_async`
        description = self._engine.description
        if any(space is None for space in description.spaces):
            self.close()
            raise EnvError("must declare observation_space and action_space for an Executor.")
        self._take_spaces()
        self.metadata = {**description.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = description.render_mode
        self._fix_settings("render_mode")

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        """The number of envs, which is `num_tasks` times `envs_per_task`."""
        if self._resets_at_once:
            old_wrappers.refuse_miscounting_reader()
        return self._num_envs

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Give each block of envs a task. Nothing is reset.

        Args:
            tasks: `num_tasks` picklable objects.
            mask: (num_tasks,) booleans. Blocks where it is false keep their tasks.
        """
        if self._trials is not None:
            raise StateError(
                "This executor draws its own tasks. Edit the list that you gave as tasks=, or "
                "make one without that argument."
            )
        super().set_tasks(tasks, mask)
        self._follow_spaces()

    @property
    def tasks(self) -> list[Any]:
        """The current tasks, None where none has been set."""
        if self._trials is None:
            return super().tasks
        return [task.data and pickling.loads(task.data) for task in self._trials.tasks]

    def _start_step(self, arrays: list[Array], rows: Array | None, raw_infos: bool) -> None:
        if self._trials is not None:
            self._trials.before_step(self._engine.all_rows if rows is None else rows)
        super()._start_step(arrays, rows, raw_infos)

    def _receive(self, min_rows: int | None = None) -> Step:
        step = super()._receive(min_rows)
        if self._trials is not None:
            self._trials.after_step(step)
            self._follow_spaces()
        return step

    def _follow_spaces(self) -> None:
        if self._engine.spaces != self._changed_spaces:
            self._take_spaces()

    def _take_spaces(self) -> None:
        """The single spaces are the first env's. The batched ones hold each env's own."""
        changed = self._changed_spaces = self._engine.spaces
        as_built = self._engine.description.spaces_as_built
        observations, actions = zip(*(changed.get(i) or as_built(i) for i in range(self.num_envs)))
        self.single_observation_space, self.single_action_space = observations[0], actions[0]
        self.observation_space = batch_each(observations, as_tuple=bool(changed))
        self.action_space = batch_each(actions, as_tuple=bool(changed))

    @property
    def envs(self) -> tuple[Any, ...]:
        """The envs themselves. Only with `workers=0`, and not for a batched env."""
        if not self._is_in_caller or self._engine.factory.batched:
            raise AttributeError(
                "envs needs workers=0 and single envs. Use get_attr, set_attr and call instead."
            )
        return tuple(self._engine.local_envs())

    def reset(self, *, seed: Seed = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes. Return (num_envs, ...) observations, and infos as `step` does.

        Args:
            seed: env `i` gets `seed + i`. Or a list with a seed or None for each env.
            options: a dict for every env, or a list of them. If the dict has a "reset_mask" of
                (num_envs,) booleans, only those envs are reset.
        """
        engine = self._engine
        with engine.serving():
            rows, seeds, pickles = self._checked_reset(seed, options)
            return self._after_reset(rows, engine.reset(rows, seeds, pickles))

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        """Start a `reset` with this `seed` and these `options` in the workers, and return."""
        with self._engine.serving():
            self._engine.reset_async(*self._checked_reset(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Finish the reset that `reset_async` started. `timeout` is as in `step_wait`."""
        timeout = _checked_wait(timeout)
        with self._engine.serving():
            return self._after_reset(*self._engine.reset_wait(timeout))

    def _checked_reset(self, seed: Seed, options: Options) -> tuple[Array, list[Any], list[Any]]:
        size = self.num_envs
        seeds: Sequence[int | None] = [None] * size
        if seed is not None and np.ndim(seed) == 0:  # type: ignore[arg-type]
            first = checks.integer("seed", seed, 0)
            seeds = range(first, first + size)
            VectorEnv.reset(self, seed=first)
        elif seed is not None:
            given = checks.sequence("seed", seed, size)
            seeds = [checks.optional_integer("each seed", each, 0) for each in given]
        rows = np.arange(size)
        if isinstance(options, Mapping) and "reset_mask" in options:
            rows = np.flatnonzero(checks.mask("reset_mask", options["reset_mask"], size))
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is None or isinstance(options, Mapping):
            options = [options] * size
        for entry in checks.sequence("options", options, size):
            checks.options("each entry of options", entry)
        engine = self._engine
        masked = len(rows) < size
        seeds_rows, resets_rows = engine.factory.capabilities
        if masked and not (resets_rows and (seed is None or seeds_rows)):
            raise ValueError("This batched env can be reset this way only as a whole, got a mask.")
        arguments = self._prepare_reset(rows, seeds, options, not (masked and self._used_send))
        if self._trials is not None:
            self._trials.before_reset(*arguments[:2])
        return arguments

    def _after_reset(self, rows: Array, infos: Infos | None) -> tuple[Any, dict[str, Any]]:
        engine = self._engine
        self._follow_spaces()
        if infos is not None and len(rows) < self.num_envs:
            infos = arrange([(rows, infos)], np.arange(self.num_envs))
        arrays = self._status.last_seen().observations
        observations = engine.observations.batch(trees.unshared(arrays))
        return observations, {} if infos is None else infos.build(all_masks=True)

    def step(self, actions: Any) -> Batch:
        """Step every env, and reset those that `autoreset_mode` says to.

        Args:
            actions: (num_envs, ...) arrays or tensors, nested as the action space is.

        Returns:
            Observations (num_envs, ...); rewards, terminated and truncated (num_envs,); and infos,
            a dict of (num_envs, ...) arrays with a `_key` mask for each key. All are copies.
        """
        engine = self._engine
        supervisor = engine.supervisor
        try:  # as `serving` does, without the cost of a generator
            with supervisor.lock:
                step = self._trials is None and engine.step_again(
                    [actions], self._autoreset, engine.all_rows, is_unchecked=True
                )
        except BaseException as error:
            supervisor.end_call(error)
            raise
        if not step or supervisor.closed:
            with engine.serving():
                self._send(actions)
                step = self._receive()
        return self._batch(step)

    def step_async(self, actions: Any) -> None:
        """Start a `step` with these (num_envs, ...) `actions` in the workers, and return."""
        with self._engine.serving():
            self._send(actions)
            self._used_send = False

    def step_wait(self, timeout: float | None = None) -> Batch:
        """Finish the step that `step_async` started, and return what `step` does.

        Args:
            timeout: seconds to wait for workers. After that comes a `TimeoutError`, and the step
                stays under way. Envs in the calling process are not timed.
        """
        timeout = _checked_wait(timeout)
        with self._engine.serving():
            return self._batch(self._finish_step(timeout))

    def send(self, actions: Any, env_ids: Sequence[int] | Array | None = None) -> None:
        """Start a step of some envs, which must be idle, and return.

        Args:
            actions: (len(env_ids), ...) in the order of `env_ids`.
            env_ids: indices of envs, each at most once. None stands for all.
        """
        engine = self._engine
        ids = None if env_ids is None else checks.indices("env_ids", env_ids, self.num_envs)
        if ids is not None and len(ids) < self.num_envs:
            self._check_steps_some("env_ids must be None", len(ids))
        with engine.serving():
            if ids is not None and not len(ids):
                _check_no_actions(actions)
                return
            self._status.remember_stepping_envs()
            self._send(actions, ids)
            self._used_send = True

    def recv(self, min_envs: int | None = None) -> Batch:
        """Wait for at least `min_envs` of the envs in flight, or for all of them.

        Returns what `step` does, with a row for each env that has finished by then.
        `infos["env_id"]` says which those are, in ascending order.
        """
        min_envs = checks.optional_integer("min_envs", min_envs)
        with self._engine.serving():
            count = len(self._status.stepping())
            if not count:
                raise StateError("No env is in flight. Call send(actions, env_ids) first.")
            if min_envs is not None and min_envs > count:
                raise ValueError(
                    f"min_envs must be at most the {count} envs in flight, got {min_envs}."
                )
            if min_envs is not None and min_envs < count:
                self._check_steps_some("min_envs must be None", min_envs)
            step = self._receive(min_envs)
        batch = self._batch(step)
        _add_info(batch[4], "env_id", step.rows.astype(np.int64))
        return batch

    def _check_steps_some(self, demand: str, count: int) -> None:
        if not self._engine.factory.capabilities.resets_rows:
            raise ValueError(
                f"{demand}, as this batched env steps only as a whole, got {count} of "
                f"{self.num_envs} envs."
            )

    def _batch(self, step: Step) -> Batch:
        """A step in Gymnasium's form."""
        infos: dict[str, Any] = {}
        if step.infos is not None and not len(step.reset):
            infos = step.infos.build(all_masks=True)
        elif step.infos is not None or step.reset_infos is not None:
            infos = build_replaced(step.infos, len(step.rows), step.reset, step.reset_infos)
        if step.done is not None:
            if self._resets_at_once:
                infos = {
                    "final_obs": self._final_observations(step),
                    "_final_obs": step.done,
                    "final_info": {} if step.infos is None else build_some(step.infos, step.done),
                    "_final_info": step.done.copy(),
                    **infos,
                }
            if len(step.lost):
                infos["restarted"] = np.isin(np.arange(len(step.rows)), step.lost)
                infos["_restarted"] = infos["restarted"].copy()
        if step.trial_infos is not None:
            for name, values in step.trial_infos.items():
                _add_info(infos, name, values)
        space = self._engine.observations
        if space.plain:
            observations = step.observations[0]
        else:
            observations = space.batch(trees.unshared(step.observations))
        return observations, step.rewards, step.terminated, step.truncated, infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for its method `name`, or its attribute. All that passes is copied."""
        return tuple(self._engine.call(range(self.num_envs), name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """A copy of each env's attribute `name`. A method is called, as in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set `name` to `values`: a list or tuple with one per env, or one value for all."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        values = checks.sequence("values", values, self.num_envs)
        self._set_attribute(list(range(self.num_envs)), name, values)

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each env's generator. Over a batched env, the executor's own."""
        return super().np_random if self._engine.factory.batched else self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        """The seed of each of those."""
        is_batched = self._engine.factory.batched
        return super().np_random_seed if is_batched else self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        """Gymnasium's name for `close`."""
        self.close()

    def close(self, **kwargs: Any) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in.

        It may be called again, and from any thread or signal handler. `kwargs` are ignored.
        """
        self.closed = True
        if hasattr(self, "_engine"):
            super().close()

    def __del__(self) -> None:
        """Do nothing. Before 1.3, Gymnasium would close here, even in a forked child.

        The engine has a finalizer of its own, which knows about forks.
        """


def _count_tasks(num_envs: int, num_tasks: int | None, envs_per_task: int) -> int:
    width = checks.integer("envs_per_task", envs_per_task)
    count, rest = divmod(checks.integer("num_envs", num_envs), width)
    if rest or num_tasks not in (None, count):
        blocks = "a multiple of" if num_tasks is None else f"num_tasks={num_tasks} times"
        raise ValueError(f"num_envs must be {blocks} envs_per_task={width}, got {num_envs}.")
    return count if num_tasks is None else num_tasks


def _add_info(infos: dict[str, Any], name: str, values: Array) -> None:
    """What the envs have reported under that name moves to `own_<name>`."""
    if name in infos:
        infos[f"own_{name}"], infos[f"_own_{name}"] = infos[name], infos[f"_{name}"]
    infos[name], infos[f"_{name}"] = values, np.ones(len(values), bool)


def _check_no_actions(actions: Any) -> None:
    """For a step of no envs, whose actions may be empty in any shape."""
    sizes: list[int] = []
    trees.apply(lambda leaf: sizes.append(operator.length_hint(leaf, 1)), actions)
    if any(sizes):
        raise ValueError(f"actions must be empty, as env_ids is, got {checks.shown(actions)}.")


def _checked_wait(timeout: float | None) -> float | None:
    return None if timeout is None else checks.number("timeout", timeout)
