"""Run many copies of an env that is written as pure JAX functions, as one batched env.

Each copy is called a row. The adapters for gymnax and XLand-MiniGrid say how to reset and step one
row, and this module maps those functions over the rows that the engine asks for.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from vecexec._internal import Batched, seeding
from vecexec._util import checks, trees
from vecexec._util.trees import Array
from vecexec.protocols import BatchedEnv

# Rows are computed in blocks, so that a call for a few rows costs little. A reset usually has fewer
# rows than a step. The widths are fixed, because XLA may round differently for another width.
_STEP_WIDTH, _RESET_WIDTH = 128, 32

# This is JAX's default kind of key. Under `vmap`, its "rbg" keys draw the numbers of all rows from
# the first row's key, so an episode would depend on which others are computed beside it.
_KEY_KIND = "threefry2x32"


def key_of(seed: Any) -> Any:
    """Return the random key from which the episode with this seed starts."""
    return jax.random.key(seed, impl=_KEY_KIND)


class JaxEnv(Batched, abc.ABC):
    """A JAX env with its params. A subclass gives `reset` and `step` for a single row."""

    usual_size = 1024
    action_space: Space[Any]
    max_episode_steps: int | None = None

    def __init__(self, env: Any, params: Any) -> None:
        if (kind := jax.config.jax_default_prng_impl) != _KEY_KIND:
            raise ValueError(
                f"jax_default_prng_impl must be {_KEY_KIND!r}, got {kind!r}, with which an episode "
                "would not depend on its own seed alone. For such keys elsewhere in your program, "
                f"call jax.random.key(seed, impl={kind!r})."
            )
        self.env, self.params = env, params

    @abc.abstractmethod
    def with_task(self, task: Any) -> Any:
        """Return the params under which the env runs this task."""

    @abc.abstractmethod
    def reset(self, params: Any, key: Any) -> tuple[Any, Any]:
        """Return the first state and the first observation of an episode."""

    @abc.abstractmethod
    def step(self, params: Any, state: Any, action: Any) -> tuple[Any, tuple[Any, ...]]:
        """Return the next state, and the five results of a Gymnasium env."""

    def observation_space(self) -> Space[Any]:
        """Return a space without bounds that has the shapes and dtypes of the observations."""
        return _space_of(jax.eval_shape(self.reset, self.params, key_of(0))[1])

    def build(self, size: int, limit: int | None) -> BatchedEnv:
        return _Rows(self, size)


def _space_of(example: Any) -> Space[Any]:
    if isinstance(example, dict):
        return spaces.Dict({key: _space_of(each) for key, each in example.items()})
    if isinstance(example, tuple):
        return spaces.Tuple(map(_space_of, example))
    low, high = (0, 1) if example.dtype == bool else (-np.inf, np.inf)
    if jnp.issubdtype(example.dtype, jnp.integer):
        low, high = np.iinfo(example.dtype).min, np.iinfo(example.dtype).max
    return spaces.Box(low, high, example.shape, example.dtype)


class _Rows:
    """The batched env of a `JaxEnv`. The states of its rows stay on JAX's default device.

    The inputs of each call are padded to the number of all rows. Their shapes thus never change,
    and reset and step compile once each.
    """

    takes_array_of_seeds = True

    def __init__(self, env: JaxEnv, size: int) -> None:
        # There are at least two blocks, because XLA compiles a single block to different code.
        size = max(size + -size % _STEP_WIDTH, 2 * _STEP_WIDTH)
        self._env, self._size = env, size
        self.single_observation_space = env.observation_space()
        self.single_action_space = env.action_space
        self.max_episode_steps = env.max_episode_steps
        self._seeds = np.zeros(size, np.uint64)  # the seed of each row's latest episode
        self._has_had_tasks = False
        self._has_params = np.ones(size, bool)
        self._take_form(env.params)

    def _take_form(self, params: Any) -> None:
        """Give every row these params, and make room for the states that go with their shapes."""
        state, _ = jax.eval_shape(self._env.reset, params, key_of(0))
        leaves, self._params_tree = jax.tree.flatten(params)
        self._params = [np.repeat(np.asarray(jnp.asarray(x))[None], self._size, 0) for x in leaves]
        self._params_on_device: list[Any] | None = None
        self._has_state = np.zeros(self._size, bool)
        self._state_form, forms = state, jax.eval_shape(_to_leaves, state)
        self._states = [jnp.zeros((self._size, *each.shape), each.dtype) for each in forms]
        self._reset = jax.jit(self._reset_rows, donate_argnums=1)
        self._step = jax.jit(self._step_rows, donate_argnums=1)

    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        distinct = {id(task): task for task in tasks}
        params = list(map(self._env.with_task, distinct.values()))
        leaves = [list(map(np.asarray, jax.tree.leaves(each))) for each in params]
        shapes = [array.shape[1:] for array in self._params]
        if not self._has_had_tasks and [leaf.shape for leaf in leaves[0]] != shapes:
            self._take_form(params[0])
            self._has_params[:], shapes = False, [leaf.shape for leaf in leaves[0]]
        for task, its in zip(distinct.values(), leaves):
            if (found := [leaf.shape for leaf in its]) != shapes:
                raise ValueError(
                    f"task must give params of the shapes {shapes}, as the first did, got {found} "
                    f"for {checks.shown(task)}."
                )
        places = dict(zip(distinct, range(len(distinct))))
        picks = [places[id(task)] for task in tasks]
        for array, column in zip(self._params, zip(*leaves)):
            array[rows] = np.array(column)[picks]
        self._has_params[rows] = self._has_had_tasks = True
        self._params_on_device = None

    def reset(self, rows: Array, seeds: Any, options: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        if any(options):
            raise ValueError(
                f"A JAX env takes no reset options, got {next(filter(None, options))}."
            )
        if not self._has_params[rows].all():
            raise ValueError("Once tasks have changed the shapes of params, every env needs one.")
        if not isinstance(seeds, np.ndarray):
            following = seeding.env_seeds(seeding.children(self._seeds[rows], rows * 0)).tolist()
            seeds = [ours if seed is None else seed for seed, ours in zip(seeds, following)]
        self._seeds[rows] = seeds
        words = self._seeds[rows].astype(jax.dtypes.canonicalize_dtype(np.uint64))
        observations = self._run(self._reset, rows, words)
        self._has_state[rows] = True
        return observations, {}

    def _reset_rows(self, params: Any, states: Any, rows: Any, seeds: Any) -> Any:
        def reset_row(params: Any, state: Any, seed: Any) -> Any:
            its = jax.tree.unflatten(self._params_tree, params)
            state, observation = self._env.reset(its, key_of(seed))
            return _to_leaves(state), observation

        return _in_blocks(reset_row, _RESET_WIDTH, params, states, rows, seeds)

    def step(self, rows: Array, actions: Any) -> Any:
        if not self._has_state[rows].all():
            raise ValueError("Tasks have changed the shapes of params, so call reset() first.")
        return self._run(self._step, rows, _checked(actions, self.single_action_space))

    def _step_rows(self, params: Any, states: Any, rows: Any, actions: Any) -> Any:
        def step_row(params: Any, state: Any, action: Any) -> Any:
            its = jax.tree.unflatten(self._params_tree, params)
            before = _from_leaves(state, self._state_form)
            after, results = self._env.step(its, before, action)
            pairs = zip(_to_leaves(after), state)
            return [None if new is old else new for new, old in pairs], results

        return _in_blocks(step_row, _STEP_WIDTH, params, states, rows, actions)

    def _run(self, function: Any, rows: Array, inputs: Array) -> Any:
        """Call the compiled reset or step for `rows`, and return its results as NumPy arrays."""
        if self._params_on_device is None:
            self._params_on_device = [jnp.array(array) for array in self._params]
        count = len(rows)
        padded = np.full(self._size, self._size, np.int32)
        padded[:count] = rows
        if count < self._size:
            inputs = np.resize(inputs, (self._size, *inputs.shape[1:]))
        self._states, results = function(self._params_on_device, self._states, padded, inputs)
        return trees.apply(lambda array: np.asarray(array)[:count], results)


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key))


def _to_leaves(state: Any) -> list[Any]:
    """Flatten a state to plain arrays, which a compiled function takes much faster than keys."""
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(state)]


def _from_leaves(leaves: list[Any], form: Any) -> Any:
    """Undo `_to_leaves`, for a state with the structure and the dtypes of `form`."""
    forms, tree = jax.tree.flatten(form)
    return tree.unflatten(
        jax.random.wrap_key_data(leaf, impl=_KEY_KIND) if _is_key(like) else leaf
        for leaf, like in zip(leaves, forms)
    )


def _in_blocks(function: Any, width: int, params: Any, states: Any, rows: Any, inputs: Any) -> Any:
    """Map `function(params, state, input) -> (state, result)` over `rows`.

    The end of `rows` is padded with indices that are out of range. Blocks that hold only padding
    are skipped. Return the updated states of all rows, and the results in the order of `rows`.
    """

    def compute(states: Any, start: Any) -> Any:
        some, given = (jax.lax.dynamic_slice_in_dim(each, start, width) for each in (rows, inputs))
        taken = jax.tree.map(lambda array: array.at[some].get(mode="clip"), (params, states))
        return some, *jax.vmap(function)(*taken, given)

    def run_block(number: Any, carried: Any) -> Any:
        states, results = carried
        some, new_states, new_results = compute(states, start := number * width)
        states = list(map(functools.partial(_with_rows, some), states, new_states))
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return states, jax.tree.map(put, results, new_results)

    forms = jax.eval_shape(compute, states, 0)[2]
    empty = jax.tree.map(lambda each: jnp.zeros((len(rows), *each.shape[1:]), each.dtype), forms)
    return jax.lax.fori_loop(0, -(-(rows < len(rows)).sum() // width), run_block, (states, empty))


def _with_rows(rows: Any, old: Any, new: Any) -> Any:
    """Return `old` with `new` written into `rows`. `new` is None if the array has not changed."""
    if new is None:
        return old
    return old.at[rows].set(new if new.dtype == old.dtype else new.astype(old.dtype), mode="drop")


def _checked(actions: Array, space: Any) -> Array:
    """Return the actions in one fixed dtype, so that the step does not compile again.

    A discrete action that is out of range is refused, because JAX would clamp it in silence.
    """
    if isinstance(space, spaces.Discrete):
        if actions.dtype.kind == "f" or actions.min() < 0 or actions.max() >= space.n:
            raise ValueError(f"each action must be in {space}, got {checks.shown(actions)}.")
        return actions.astype(np.int32)
    return actions.astype(space.dtype)
