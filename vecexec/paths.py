"""`Paths`, which stores whole episodes end to end in flat arrays."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from vecexec._data import minari, results, storage, success, task_maps
from vecexec._data.observed import Observed, map_rows, sample_of
from vecexec._data.table import Table
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array

# `_Extra` marks an attribute that `dataclasses.replace` keeps, but `dataclasses.fields` leaves out.
# Programs loop over the fields, and expect each to hold arrays with a row per step or per path.
if TYPE_CHECKING:
    from typing import Optional as _Extra
else:
    from dataclasses import InitVar as _Extra

_FLAT = ("observations", "actions", "rewards", "env_infos", "agent_infos", "states", "episode_ends")
_PER_STEP = (*_FLAT, "_terminals", "_assigned_next")
_INFOS = ("env_infos", "agent_infos", "reset_infos")


@public
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Paths(Observed):
    """The episodes that a sampler returns, stored end to end in flat arrays.

    A *path* is one stored episode. Some fields have one row for each step of all paths, and the
    others have one row for each path. Observations and actions are nested in dicts and tuples as
    their spaces are.

    `len(paths)` is the number of paths. `paths[i]` is a dict with the steps of one path, and a loop
    over `paths` gives those dicts. Indexing with a slice, a mask or an array of indices gives
    `Paths`.

    Example:
        >>> env = "vecexec/PointNavigation-v0"
        >>> with vecexec.Sampler(env, vecexec.random_policy, max_path_length=5) as sampler:
        ...     paths = sampler.sample(3, tasks=[[1.0, 1.0]])
        >>> paths.observations.shape
        (15, 2)
        >>> paths[0]["observations"].shape
        (5, 2)
        >>> paths.padded()["observations"].shape
        (3, 5, 2)

    Attributes:
        observations: The observation before each step, of shape `(steps, ...)`.
        actions: The action of each step, of shape `(steps, ...)`.
        rewards: The reward of each step, of shape `(steps,)`.
        env_infos: The env's infos, as a dict of arrays of shape `(steps, ...)`. If some steps lack
            the key `"x"`, a mask `"_x"` says which steps have it.
        agent_infos: The policy's `Act.extras`, in the same form.
        states: What `get_state` returned before each step, of shape `(steps, ...)`. It is None
            without that hook.
        episode_ends: True on the last step of each episode, of shape `(steps,)`. It is None unless
            the paths come from `join_trials`.
        lengths: The number of steps of each path, of shape `(paths,)`.
        terminated: Whether each path ended by termination, of shape `(paths,)`.
        truncated: Whether each path ended by truncation, of shape `(paths,)`.
        task_ids: The index of each path's task, or the label that you gave it, of shape `(paths,)`.
        episode_ids: The number of each episode within its task, of shape `(paths,)`.
        trial_ids: The number of each path's trial within its task, of shape `(paths,)`.
        positions: The place of each episode in its trial, from 0, of shape `(paths,)`.
        seeds: The seed that each path's `reset` got, or -1 if it got none, of shape `(paths,)`.
        final_observations: The observation after each path's last step, of shape `(paths, ...)`.
        reset_infos: The infos of each path's `reset`, as a dict of arrays of shape `(paths, ...)`.
        init_state_ids: The index of each path's initial state, of shape `(paths,)`. It is None
            unless you gave initial states.
        tasks: A dict from each task id to a copy of that task. It is None if there are no tasks, or
            if one id stands for several tasks.
    """

    # One row per step.
    observations: Any
    actions: Any
    rewards: Array
    env_infos: dict[Any, Any]
    agent_infos: dict[Any, Any]
    states: Any = None
    episode_ends: Any = None
    # One row per path.
    lengths: Array
    task_ids: Array
    episode_ids: Array
    trial_ids: Array
    positions: Array
    seeds: Array
    terminated: Array
    truncated: Array
    final_observations: Any
    reset_infos: dict[Any, Any]
    init_state_ids: Any = None
    tasks: _Extra[dict[Any, Any]] = None
    _terminals: _Extra[Array] = None  # `join_trials` stores `terminals` here.
    # For each path of a `Batcher`'s slice, the steps, return and success that its episode had
    # before the slice began.
    _earlier: _Extra[Array] = None
    _has_labels: _Extra[bool] = None  # Whether the user chose the `task_ids`.
    _assigned_next: _Extra[Any] = None
    _marks: _Extra[Any] = None

    _remedy = (
        "Use `paths = paths.map_observations(function)`, or edit observations and "
        "final_observations alike."
    )

    def __post_init__(self, *extras: Any) -> None:
        self.tasks, self._terminals, self._earlier, self._has_labels, *of_observed = extras
        self._assigned_next, marks = of_observed
        self._marks = marks or self._take_marks()

    def _observed(self) -> list[Any]:
        return [self.observations, self.final_observations]

    def _derive_next(self) -> Any:
        return trees.apply(self._shifted, self.observations, self.final_observations)

    def _derived(self, fields: dict[str, Any], tasks: Any, *others: Paths) -> Paths:
        """Make new paths from `fields`, which hold rows of these paths and of `others`.

        If the user has edited only some observation fields of a source, the new paths remember
        that, so that their `next_observations` raises too.
        """
        sources = self, *others
        paths = Paths(**fields, tasks=tasks, _has_labels=all(each._has_labels for each in sources))
        if half_edits := list(filter(None, map(Paths._half_edit, sources))):
            paths._mark(half_edits[0])
        return paths

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "tasks": task_maps.freeze(self.tasks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "tasks": task_maps.thaw(state.get("tasks"))})
        self._compare_samples(vars(self).pop("_samples", None))
        self._take_stored_next()

    def _compare_samples(self, samples: list[Any] | None) -> None:
        """Mark as edited each observation field whose rows differ from its sample.

        That is how files, and the pickles of earlier releases, record an edit.
        """
        if samples:
            self._mark([sample_of(field) != each for field, each in zip(self._observed(), samples)])

    def _fields(self) -> dict[str, Any]:
        """Return every field that has a row for each step or for each path."""
        names = [field.name for field in dataclasses.fields(self)]
        fields = {name: getattr(self, name) for name in (*names, "_terminals", "_earlier")}
        return fields | {"_assigned_next": self._users_next()}

    @functools.cached_property
    def _ends(self) -> Array:
        return np.cumsum(self.lengths)

    @property
    def _starts(self) -> Array:
        starts: Array = self._ends - self.lengths
        return starts

    def _times(self) -> Array:
        """Return each step's index in its path."""
        times: Array = np.arange(len(self.rewards)) - np.repeat(self._starts, self.lengths)
        return times

    def _shifted(self, flat: Array, finals: Array) -> Array:
        """Return the row that follows each row of `flat`, or of `finals` at the end of a path."""
        following = np.roll(flat, -1, 0).astype(np.result_type(flat, finals), copy=False)
        following[self._ends - 1] = finals
        return following

    def map_observations(self, function: Callable[[Any], Any]) -> Paths:
        """Return paths in which `function` has been applied to every field that holds observations.

        For example, `paths.map_observations(normalizer)` has normalized `observations`,
        `final_observations` and `next_observations`. The other arrays are shared with these paths.

        Args:
            function: A function that takes observations of shape `(rows, ...)`, and returns as many
                rows in new arrays. It is called several times, so it must treat each row on its
                own.
        """
        self._check_edits("map_observations")
        fields = self._fields()
        for name in ("observations", "final_observations", "_assigned_next"):
            fields[name] = map_rows(function, fields[name])
        return self._derived(fields, self.tasks)

    @property
    def terminals(self) -> Array:
        """True on each step that terminated an episode, of shape `(steps,)`.

        It is false where an episode was only truncated, so it tells where not to bootstrap.
        """
        if self._terminals is not None:
            return self._terminals
        if self.episode_ends is not None:
            raise ValueError(
                "These trials were joined by a release that did not keep which of their episodes "
                "terminated. paths.terminated tells that of each trial's last."
            )
        terminals = np.zeros(len(self.rewards), bool)
        terminals[self._ends - 1] = self.terminated
        return terminals

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._path, range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Paths: ...
    def __getitem__(self, index: Any) -> Any:
        index = index[()] if isinstance(index, np.ndarray) else index
        if isinstance(index, int | np.integer):
            if not -len(self) <= index < len(self):
                raise IndexError(f"index must be below {len(self)} paths, got {index}.")
            return self._path(operator.index(index) % len(self))
        if isinstance(index, str):
            raise TypeError(f"Paths are indexed by number, got {index!r}. Use paths.{index}.")
        chosen = np.arange(len(self))[index]
        lengths = self.lengths[chosen]
        steps = np.arange(lengths.sum()) + np.repeat(self._ends[chosen] - lengths.cumsum(), lengths)
        fields = {
            name: trees.take(value, steps if name in _PER_STEP else chosen)
            for name, value in self._fields().items()
        }
        return self._derived(fields, task_maps.narrowed(self.tasks, fields["task_ids"]))

    def _path(self, i: int) -> dict[str, Any]:
        steps = slice(self._ends[i] - self.lengths[i], self._ends[i])
        flat = {name: getattr(self, name) for name in _FLAT}
        path = {name: trees.take(v, steps) for name, v in flat.items() if v is not None}
        if self._users_next() is not None:
            path["next_observations"] = trees.take(self._assigned_next, steps)
        elif not self._half_edit():
            path["next_observations"] = trees.apply(
                lambda seen, finals: np.concatenate([seen[1:], finals[i : i + 1]]),
                path["observations"],
                self.final_observations,
            )
        path["task_id"] = self.task_ids.item(i)
        path["terminated"], path["truncated"] = self.terminated.item(i), self.truncated.item(i)
        return path

    def __repr__(self) -> str:
        if not len(self):
            return "Paths(0 paths)"

        def brief(tree: Any) -> str:
            forms = trees.apply(lambda a: f"{a.dtype}{list(a.shape[1:])}", tree)
            return str(forms).replace("'", "")

        returns = self.returns()
        infos = ((name, list(getattr(self, name))) for name in _INFOS)
        lines = [
            f"{len(self)} paths of {len(set(self.task_ids.tolist()))} tasks, "
            f"{len(self.rewards)} steps",
            f"length {self.lengths.min()} to {self.lengths.max()}, {self.terminated.sum()} "
            f"terminated, return {returns.mean():.4g} ± {returns.std():.3g}",
            f"observations {brief(self.observations)}, actions {brief(self.actions)}",
            *(f"{name}: {', '.join(map(str, keys))}" for name, keys in infos if keys),
        ]
        return "Paths(" + "\n  ".join(lines) + ")"

    def returns(self, discount: float = 1.0) -> Array:
        """Return the sum of each path's rewards, of shape `(paths,)`.

        Args:
            discount: The discount factor, between 0 and 1.
        """
        discount = checks.number("discount", discount, 0, 1)
        rewards = self.rewards if discount == 1 else self.rewards * discount ** self._times()
        sums: Array = np.add.reduceat(rewards, self._starts)
        return sums

    def successes(self) -> Array:
        """Return whether each path succeeded at some step, of shape `(paths,)`.

        A step succeeds if the env's info "success" or "is_success" is true. If that info is a list
        or an array of flags, one true flag is enough. If it is a dict, its entry "task" decides.

        Raises:
            ValueError: The env's infos have neither key.
        """
        if not len(self):
            return np.zeros(0, bool)
        flags = success.successes_in(self.env_infos)
        if flags is None:
            raise ValueError(
                'successes() needs an env whose infos have a flag "success" or "is_success", got '
                f"the keys {list(self.env_infos)}."
            )
        found: Array = np.logical_or.reduceat(flags, self._starts)
        return found

    def summary(self) -> dict[str, float]:
        """Return figures for a logger.

        Each path counts as one episode. In a `Batcher`'s slice, only the episodes that ended in the
        slice count, and they count whole, including their steps in earlier slices.

        Returns:
            A dict with the counts `steps` and `episodes`. If there is an episode, it also has
            `return_mean`, `return_std`, `return_min`, `return_max`, `length_mean`,
            `termination_rate` and, if the env reports successes, `success_rate`.
        """
        has_flags = not self.env_infos.keys().isdisjoint(success.KEYS)
        successes = self.successes() if has_flags else None
        figures = self.returns(), self.lengths, self.terminated, successes
        if self._earlier is not None:
            steps, returns, had_success = self._earlier.T
            successes = None if successes is None else successes | (had_success > 0)
            figures = figures[0] + returns, self.lengths + steps, self.terminated, successes
            figures = trees.take(figures, self.terminated | self.truncated)
        counts = {"steps": float(len(self.rewards)), "episodes": float(len(figures[0]))}
        return counts | results.of_episodes(*figures)

    def _discount_backwards(self, terms: Array, factor: float) -> Array:
        """Apply `terms[t] += factor * terms[t + 1]` in place, backwards from each path's end."""
        longest_first = np.argsort(-self.lengths)
        ends, negated = self._ends[longest_first], -self.lengths[longest_first]
        for back in range(2, self.lengths.max(initial=0) + 1):
            steps = ends[: np.searchsorted(negated, -back, "right")] - back
            terms[steps] += factor * terms[steps + 1]
        return terms

    def _bootstrap(self, final_values: Any) -> Array:
        values = checks.numbers("final_values", final_values, len(self), "path")
        return np.where(self.terminated, 0.0, values)

    def returns_to_go(self, discount: float = 1.0, final_values: Any = None) -> Array:
        """Return the discounted sum of the rewards from each step to the end of its path.

        Args:
            discount: The discount factor, between 0 and 1.
            final_values: The values of `final_observations`, of shape `(paths,)`. A path that did
                not terminate bootstraps from its value. By default, nothing is added.

        Returns:
            An array of shape `(steps,)`.
        """
        discount = checks.number("discount", discount, 0, 1)
        terms = self.rewards.astype(np.float64)
        if final_values is not None:
            terms[self._ends - 1] += discount * self._bootstrap(final_values)
        return self._discount_backwards(terms, discount)

    def advantages(
        self, values: Any, final_values: Any, discount: float = 0.99, gae_lambda: float = 1.0
    ) -> Array:
        """Compute generalized advantage estimates (GAE).

        Args:
            values: The values of `observations`, of shape `(steps,)`.
            final_values: The values of `final_observations`, of shape `(paths,)`. A path bootstraps
                from its value unless it terminated.
            discount: The discount factor, between 0 and 1.
            gae_lambda: GAE's lambda, between 0 and 1.

        Returns:
            The advantages, of shape `(steps,)`.
        """
        discount = checks.number("discount", discount, 0, 1)
        gae_lambda = checks.number("gae_lambda", gae_lambda, 0, 1)
        now = checks.numbers("values", values, len(self.rewards), "step")
        following = self._shifted(now, self._bootstrap(final_values))
        errors = self.rewards + discount * following - now
        return self._discount_backwards(errors, discount * gae_lambda)

    def returns_by_position(self, discount: float = 1.0) -> Array:
        """Return the mean return of the trials' first episodes, of their second ones, and so on.

        If the policy adapts within a trial, this curve rises.

        Args:
            discount: The discount factor, between 0 and 1.

        Returns:
            An array of shape `(trial_length,)`.
        """
        means: Array = np.bincount(self.positions, self.returns(discount))
        return means / np.bincount(self.positions)

    def join_trials(self) -> Paths:
        """Return paths in which the episodes of each trial are joined into one path.

        Returns and advantages then run across those episodes. `episode_ends` marks where each of
        them ends.
        """
        if not len(self) or self.episode_ends is not None:
            return self
        continues = np.diff(self.positions) == 1
        for ids in (self.task_ids, self.trial_ids):
            continues &= ids[1:] == ids[:-1]
        first = np.flatnonzero(np.r_[True, ~continues])
        last = np.flatnonzero(np.r_[~continues, True])
        fields = self._fields()
        for name in fields.keys() - _PER_STEP:
            at_end = name in ("terminated", "truncated", "final_observations")
            fields[name] = trees.take(fields[name], last if at_end else first)
        fields["lengths"] = np.add.reduceat(self.lengths, first)
        fields["episode_ends"] = np.zeros(len(self.rewards), bool)
        fields["episode_ends"][self._ends - 1] = True
        fields["_terminals"] = self.terminals
        return self._derived(fields, self.tasks)

    def by_task(self) -> dict[Any, Paths]:
        """Return a dict from each task id to its paths, in the order in which the ids appear."""
        indices: dict[Any, list[int]] = {}
        for i, task in enumerate(self.task_ids.tolist()):
            indices.setdefault(task, []).append(i)
        return {task: self[chosen] for task, chosen in indices.items()}

    def _mask(self, length: int | None) -> Array:
        longest = int(self.lengths.max(initial=0))
        length = longest if length is None else checks.integer("length", length)
        if length < longest:
            raise ValueError(
                f"length must be at least {longest}, the steps of the longest path, got {length}."
            )
        mask: Array = np.arange(length) < self.lengths[:, None]
        return mask

    def _padded_flat(self, length: int | None) -> dict[str, Any]:
        mask = self._mask(length)
        fields = {name: _pad(getattr(self, name), mask) for name in _FLAT}
        fields["mask"] = mask
        return {name: value for name, value in fields.items() if value is not None}

    def _padded_next(self, length: int | None) -> Any:
        return _pad(self._fresh_next(), self._mask(length))

    def padded(self, length: int | None = None) -> dict[str, Any]:
        """Return the steps in arrays of shape `(paths, length, ...)`, as a recurrent network needs.

        Args:
            length: The size of the second axis. The default is the length of the longest path, and
                a smaller one is refused.

        Returns:
            A dict of the fields that have one row per step, except `terminals`. Past the end of a
            path, numbers are 0 and objects are None. The entry "mask" is true on the real steps.
        """
        batch = self._padded_flat(length)
        if self._has_next():
            batch["next_observations"] = self._padded_next(length)
        return batch

    def to_torch(
        self, device: Any = None, dtype: Any = None, *, length: int | None = None
    ) -> dict[str, Any]:
        """Return the result of `padded` as torch tensors.

        Args:
            device: The device to put the tensors on.
            dtype: The dtype that floats get. The default is torch's default dtype.
            length: As for `padded`.

        Returns:
            A dict of tensors. Arrays of objects stay as they are. The entry "next_observations" is
            computed only when you read it.
        """
        batch = results.to_torch(self._padded_flat(length), device, dtype)
        return self._with_next(
            batch, lambda: results.to_torch(self._padded_next(length), device, dtype)
        )

    def to_minari(
        self,
        dataset_id: str,
        env: Any,
        *,
        append: bool = False,
        drop: Iterable[str] = (),
        **metadata: Any,
    ) -> Any:
        """Write the paths to a Minari dataset. If that fails, none of them is written.

        Args:
            dataset_id: The name of the dataset, such as "cartpole/random-v0".
            env: The source of the spaces, which is an id, an env, an executor or a sampler. Only an
                id or an env lets Minari recover the env later.
            append: Whether to add to the dataset if it exists. Its earlier episodes are not loaded
                into memory.
            drop: What to leave out, as for `save`.
            **metadata: Arguments for `minari.create_dataset_from_buffers`. They are used only when
                the dataset is created.

        Returns:
            The Minari dataset.
        """
        append = checks.flag("append", append)
        self._check_edits("The dataset")
        return minari.export(self._without(drop), dataset_id, env, append, metadata)

    @staticmethod
    def concatenate(parts: Iterable[Paths]) -> Paths:
        """Join several `Paths` into one, in the given order.

        A task that equals a task of an earlier part gets that task's id. If an earlier part has
        used a task's id for another task, the later task gets a new id. Labels that you gave as
        `task_ids` stay as they are. An info key that only some parts have gets a mask.

        Args:
            parts: The `Paths` to join. Their observations and actions must have the same shapes.
        """
        parts = checks.sequence("parts", list(parts))
        for part in parts:
            if not isinstance(part, Paths):
                raise TypeError(f"parts must hold Paths, got {checks.shown(part)}.")
        fields: dict[str, Any] = {}
        for name in parts[0]._fields():
            values = [getattr(part, name) for part in parts]
            if name in _INFOS:
                sizes = (len(part.rewards if name in _FLAT else part) for part in parts)
                tables = map(Table.of_batch, values, sizes)
                fields[name] = functools.reduce(Table.extend, tables, Table()).build()
                continue
            if name == "_terminals" and any(value is None for value in values):
                continue
            if name == "_assigned_next" and any(value is not None for value in values):
                values = [part.next_observations for part in parts]
            if name == "_earlier" and any(value is not None for value in values):
                values = [np.zeros((len(p), 3)) if v is None else v for p, v in zip(parts, values)]
            forms = [trees.apply(lambda array: array.shape[1:], value) for value in values]
            if odd := [form for form in forms if form != forms[0]]:
                raise ValueError(f"parts must agree in {name}, got shapes {forms[0]} and {odd[0]}.")
            fields[name] = trees.concatenate(*values)
        each = task_maps.renumbered([(p.tasks, p.task_ids, p._has_labels) for p in parts])
        ids = [task_ids for _, task_ids in each]
        is_mixed = len({array.dtype.kind for array in ids}) > 1  # NumPy would make numbers text.
        fields["task_ids"] = np.concatenate(ids, dtype=object if is_mixed else None)
        first: Paths = parts[0]
        return first._derived(fields, task_maps.merged(each), *parts[1:])

    def save(self, file: storage.File, *, drop: Iterable[str] = ()) -> None:
        """Write the paths to an npz file that holds no pickles.

        If writing to a path fails, the file there stays as it was.

        Args:
            file: A path, or a binary stream.
            drop: The names of what to leave out. A name is "tasks", "states", a whole dict of infos
                such as "env_infos", a key of the infos such as "key", or a nested one such as
                "env_infos/key/inner".
        """
        kept = self._without(drop)
        fields = kept._fields() | {"_has_labels": self._has_labels, "_samples": None}
        if half_edit := self._half_edit():
            pairs = zip(self._observed(), half_edit)
            fields["_samples"] = [None if is_edited else sample_of(f) for f, is_edited in pairs]
        storage.save(file, fields, kept.tasks)

    def _without(self, drop: Iterable[str]) -> Paths:
        """Return a shallow copy that lacks the fields and info keys that `drop` names."""
        names = [drop] if isinstance(drop, str) else list(drop)
        whole = {name: None for name in ("tasks", "states") if name in names}
        infos = {field: getattr(self, field) for field in _INFOS}
        kept = object.__new__(Paths)
        vars(kept).update(vars(self), **storage.without(infos, set(names) - whole.keys()), **whole)
        return kept

    @staticmethod
    def load(file: storage.File) -> Paths:
        """Read and return the paths that `save` wrote, in this release or an earlier one.

        Nothing is unpickled, so a file cannot run code.

        Args:
            file: A path, or a binary stream.
        """
        with storage.reading(file):
            fields, tasks = storage.load(file)
            samples = fields.pop("_samples", None)
            paths = Paths(**fields, tasks=tasks)
            paths._compare_samples(samples)
            if (paths.lengths < 1).any():
                raise ValueError("it has a path without steps")
            for name, value in paths._fields().items():
                rows = paths.lengths.sum() if name in _PER_STEP else len(paths)
                trees.apply(functools.partial(_check_rows, name, rows), value)
        return paths


def _pad(tree: Any, mask: Array) -> Any:
    def pad(flat: Array) -> Array:
        make: Any = np.empty if flat.dtype.hasobject else np.zeros
        result: Array = make((*mask.shape, *flat.shape[1:]), flat.dtype)
        result[mask] = flat
        return result

    return trees.apply(pad, tree)


def _check_rows(name: str, rows: int, array: Array) -> None:
    if len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows instead of {rows}")
