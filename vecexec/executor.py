"""`Executor`, a Gymnasium vector env whose envs have tasks."""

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

# What a step returns: observations, rewards, terminated, truncated and infos.
Batch = tuple[Any, Array, Array, Array, dict[str, Any]]
Seed = int | Sequence[int | None] | None
Options = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


@public
class Executor(BaseExecutor, VectorEnv[Any, Any, Any]):
    """A Gymnasium vector env whose envs have tasks.

    The envs form `num_tasks` blocks of `envs_per_task` envs each, and `set_tasks` gives each block
    one task. Alternatively, pass `tasks`, and each env draws its own.

    Example:
        >>> with vecexec.Executor("vecexec/PointNavigation-v0", 2, 4, max_path_length=20) as envs:
        ...     envs.set_tasks([[0.3, 0.1], [-0.2, 0.4]])
        ...     obs, infos = envs.reset(seed=0)
        ...     obs, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
        >>> obs.shape
        (8, 2)

    Args:
        env: The env to run. Pass a Gymnasium id, a factory (a function that returns a new env), a
            list with one factory per env, an env instance to clone, or a `Batched` env.
        num_tasks: The number of blocks. The default is 1, or as many blocks as a list of factories
            fills.
        envs_per_task: The number of envs in each block.
        max_path_length: The number of steps after which an episode is truncated. With None, only
            the env ends its episodes.
        num_envs: The total number of envs, which you may pass instead of `num_tasks`.
        workers: Where the envs run. 0 runs them in your process, and a larger number in that many
            subprocesses. "auto" uses one process per core. You may also pass a `ProcessPool`, a
            `ThreadPool` or a `RayPool`. If an env's episodes follow from their seeds, the results
            do not depend on this choice.
        seed: The seed from which the envs' seeds are derived. With None, it is drawn from
            `np.random` once the envs need it.
        set_task: A function `set_task(env, task)` that applies a task, in place of the env's own
            `set_task` method. It returns None, or another env to use from then on.
        tasks: The tasks to draw from, in any form that `Collector` takes. Each env then draws a
            task before the reset that begins a trial, and the infos of each step have `task_id` and
            `trial_end`. `envs_per_task` must be 1, and `set_tasks` is refused.
        trial_length: The number of episodes for which an env keeps a task that it drew from
            `tasks`.
        autoreset_mode: When an env whose episode has ended is reset, as a Gymnasium `AutoresetMode`
            or its value. The default, `SAME_STEP`, resets it in the same step, and puts its last
            observation into `infos["final_obs"]`. Gymnasium's own default is `NEXT_STEP`.
        timeout: The seconds that one call of an env may take in a worker. A worker that takes
            longer is killed. With None, there is no limit. This argument, `restarts` and
            `start_timeout` need workers that are processes.
        restarts: The number of dead or timed-out workers to replace before raising an error. A call
            that loses no worker renews this budget. The next step reports the lost episodes as
            truncated, and marks them in `infos["restarted"]`.
        start_timeout: The seconds that a worker may take to start, to build one env, or to unpickle
            what it was sent. With None, there is no limit.
        close_timeout: The seconds that one env's `close` may take in a worker. The default is 60.

    Attributes:
        single_observation_space: The observation space of the first env.
        single_action_space: The action space of the first env.
        observation_space: The space of a batch of observations.
        action_space: The space of a batch of actions.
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
        self._used_send = False  # Whether `send` was called since the last `step_async`.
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
        """Give each block of envs a task.

        The envs are not reset, so running episodes go on under the new tasks.

        Args:
            tasks: One picklable task for each of the `num_tasks` blocks.
            mask: One boolean for each block. A block whose entry is false keeps its task.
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
        """The current task of each block, or None for a block that has not been given one."""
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
        """Update the spaces if a task has changed those of some env."""
        if self._engine.spaces != self._changed_spaces:
            self._take_spaces()

    def _take_spaces(self) -> None:
        """Set the single spaces to the first env's, and batch the spaces of all envs."""
        changed = self._changed_spaces = self._engine.spaces
        as_built = self._engine.description.spaces_as_built
        observations, actions = zip(*(changed.get(i) or as_built(i) for i in range(self.num_envs)))
        self.single_observation_space, self.single_action_space = observations[0], actions[0]
        self.observation_space = batch_each(observations, as_tuple=bool(changed))
        self.action_space = batch_each(actions, as_tuple=bool(changed))

    @property
    def envs(self) -> tuple[Any, ...]:
        """A tuple of the envs themselves. It needs `workers=0`, and a batched env has none."""
        if not self._is_in_caller or self._engine.factory.batched:
            raise AttributeError(
                "envs needs workers=0 and single envs. Use get_attr, set_attr and call instead."
            )
        return tuple(self._engine.local_envs())

    def reset(self, *, seed: Seed = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Start a new episode in every env, or in those that a mask selects.

        Args:
            seed: A number, from which env `i` gets `seed + i`, or a list with a seed or None for
                each env.
            options: One dict of reset options for all envs, or a list with one for each env. If the
                one dict has the key "reset_mask", with a boolean for each env, only the envs whose
                entry is true are reset.

        Returns:
            The observations of all envs, of shape `(num_envs, ...)`, and the infos, in the form
            that `step` gives them.
        """
        engine = self._engine
        with engine.serving():
            rows, seeds, pickles = self._checked_reset(seed, options)
            return self._after_reset(rows, engine.reset(rows, seeds, pickles))

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        """Start a reset without waiting for the workers. The arguments are those of `reset`."""
        with self._engine.serving():
            self._engine.reset_async(*self._checked_reset(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the reset that `reset_async` started, and return what `reset` returns.

        Args:
            timeout: The seconds to wait, as for `step_wait`.
        """
        timeout = _checked_wait(timeout)
        with self._engine.serving():
            return self._after_reset(*self._engine.reset_wait(timeout))

    def _checked_reset(self, seed: Seed, options: Options) -> tuple[Array, list[Any], list[Any]]:
        """Check the user's arguments, and return the rows to reset, their seeds and options."""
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
        """Step every env, and reset finished envs as `autoreset_mode` says.

        Args:
            actions: Arrays or tensors of shape `(num_envs, ...)`, nested in dicts and tuples as the
                action space is.

        Returns:
            The observations, rewards, terminated flags, truncated flags and infos, each with one
            row per env. The infos are a dict of arrays, in which the mask `"_x"` says which envs
            reported the key `"x"`. All results are copies, so you may keep or edit them.
        """
        engine = self._engine
        supervisor = engine.supervisor
        try:  # This does what `serving` does, without the cost of a generator.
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
        """Start a step without waiting for the workers. `actions` are as for `step`."""
        with self._engine.serving():
            self._send(actions)
            self._used_send = False

    def step_wait(self, timeout: float | None = None) -> Batch:
        """Wait for the step that `step_async` started, and return what `step` returns.

        Args:
            timeout: The seconds to wait for the workers, or None for no limit. Envs in your own
                process are not timed.

        Raises:
            TimeoutError: The time has run out. The step goes on, so you can call this again.
        """
        timeout = _checked_wait(timeout)
        with self._engine.serving():
            return self._batch(self._finish_step(timeout))

    def send(self, actions: Any, env_ids: Sequence[int] | Array | None = None) -> None:
        """Start a step of some envs without waiting for it. `recv` fetches the results.

        Args:
            actions: One action for each of `env_ids`, in that order.
            env_ids: The indices of the envs to step, or None for all. Each may appear only once,
                and must not be stepping already.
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
        """Wait for envs that `send` has started, and return the results of those that finished.

        Args:
            min_envs: The least number of envs to wait for. With None, wait for all that are
                stepping.

        Returns:
            What `step` returns, with one row for each env that has finished by then.
            `infos["env_id"]` holds their indices, in ascending order.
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
        """Return the results of a step in Gymnasium's form."""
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
        """Call a method of every env. Its arguments and results are copied.

        Args:
            name: The name of the method. If it names an attribute that cannot be called, the result
                is that attribute.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            A tuple with each env's result.
        """
        return tuple(self._engine.call(range(self.num_envs), name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return a tuple with a copy of each env's attribute `name`.

        If the attribute is a method, it is called, as in Gymnasium.
        """
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. A batched env refuses this.

        Args:
            name: The name of the attribute.
            values: A list or tuple with one value for each env. Anything else is one value for all.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        values = checks.sequence("values", values, self.num_envs)
        self._set_attribute(list(range(self.num_envs)), name, values)

    def render(self) -> tuple[Any, ...]:
        """Return a tuple with the result of each env's `render`."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each env's generator. For a batched env, it is the executor's own generator."""
        return super().np_random if self._engine.factory.batched else self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        """The seed of each generator in `np_random`."""
        is_batched = self._engine.factory.batched
        return super().np_random_seed if is_batched else self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        """Call `close`. Gymnasium expects a vector env to have this method."""
        self.close()

    def close(self, **kwargs: Any) -> None:
        """Close the envs, and end the workers unless they belong to a pool that you passed in.

        You may call this more than once, and from any thread or signal handler.

        Args:
            **kwargs: Accepted as in Gymnasium, and ignored.
        """
        self.closed = True
        if hasattr(self, "_engine"):
            super().close()

    def __del__(self) -> None:
        """Do nothing. Before version 1.3, Gymnasium would close here, even in a forked child.

        The engine has a finalizer of its own, which knows about forks.
        """


def _count_tasks(num_envs: int, num_tasks: int | None, envs_per_task: int) -> int:
    """Return the number of blocks that `num_envs` stands for, or raise if the sizes disagree."""
    width = checks.integer("envs_per_task", envs_per_task)
    count, rest = divmod(checks.integer("num_envs", num_envs), width)
    if rest or num_tasks not in (None, count):
        blocks = "a multiple of" if num_tasks is None else f"num_tasks={num_tasks} times"
        raise ValueError(f"num_envs must be {blocks} envs_per_task={width}, got {num_envs}.")
    return count if num_tasks is None else num_tasks


def _add_info(infos: dict[str, Any], name: str, values: Array) -> None:
    """Add an info of our own. If the envs have reported that key, theirs moves to `own_<name>`."""
    if name in infos:
        infos[f"own_{name}"], infos[f"_own_{name}"] = infos[name], infos[f"_{name}"]
    infos[name], infos[f"_{name}"] = values, np.ones(len(values), bool)


def _check_no_actions(actions: Any) -> None:
    """Raise unless `actions` are empty, in any shape, as they must be for a step of no envs."""
    sizes: list[int] = []
    trees.apply(lambda leaf: sizes.append(operator.length_hint(leaf, 1)), actions)
    if any(sizes):
        raise ValueError(f"actions must be empty, as env_ids is, got {checks.shown(actions)}.")


def _checked_wait(timeout: float | None) -> float | None:
    return None if timeout is None else checks.number("timeout", timeout)
