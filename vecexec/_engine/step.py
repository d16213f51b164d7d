"""`Step`, the one result of stepping, and how it is put together from the shards' parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._base.trees import Array
from vecexec._data.infos import Infos, arrange, concatenate
from vecexec._engine.buffers import Results
from vecexec._engine.messages import ENDED, NEXT_STEP, SAME_STEP, Report, Rule, read_infos
from vecexec._workers.member import Member

_NONE = np.empty(0, np.intp)
_NONE.flags.writeable = False


@dataclasses.dataclass(slots=True)
class Step:
    """What some envs gave in one step. It shares no memory with the engine.

    `ended`, `reset` and `lost` are ascending positions in `rows`. For a step of all envs, those
    are the rows themselves.

    Attributes:
        rows: (n,) the envs, ascending. Not to be changed.
        observations: (n, ...) for each leaf of the space. Of an env that was reset, the first of
            its new episode.
        rewards, terminated, truncated: (n,)
        infos: of the n steps, or None if there were none.
        ended: where an episode ended.
        finals: (len(ended), ...) for each leaf: the last observations of those episodes.
        reset: where the shard has reset the env.
        reset_infos: of those resets, or None.
        lost: where the episode was lost with a worker. It counts as truncated.
    """

    rows: Array
    observations: list[Array]
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Infos | None
    ended: Array
    finals: Sequence[Array]
    reset: Array
    reset_infos: Infos | None
    lost: Array


class Seat(NamedTuple):
    """One shard, as the engine sees it."""

    member: Member
    results: Results  # its rows of them
    info_area: Any  # a memoryview, if it is in a worker that shares memory


class Part(NamedTuple):
    """What falls to one shard of a call on some rows."""

    seat: Seat
    span: slice  # of those rows
    rows: Array  # the ones in `span`
    own_rows: Array | None  # the same as the shard counts them, or None if they are all that it has


def read_step(
    results: Results,
    rows: Array,
    whole: bool,
    rule: Rule,
    parts: Sequence[Part],
    answers: Sequence[Any],
    in_order: bool,
) -> Step:
    """Copy out what the shards have left for `rows`, which with `whole` are all.

    `answers` are theirs, one for each of `parts`. With `in_order`, the parts' rows ascend.
    """
    eventful = False
    reports = []
    for part, answer in zip(parts, answers) if any(answers) else ():
        if answer == ENDED:
            eventful = True
        elif answer:
            report = answer if type(answer) is Report else read_infos(answer, part.seat.info_area)
            if report.carried:
                part.seat.results.accept(part.own_rows, report.carried)
            eventful = eventful or report.eventful
            reports.append((part, report))

    if whole:
        observations = [*map(np.ndarray.copy, results.observations)]
        rewards = results.rewards.copy()
        terminated = results.terminated.copy()
        truncated = results.truncated.copy()
    else:
        observations = [array.take(rows, 0) for array in results.observations]
        rewards = results.rewards[rows]
        terminated = results.terminated[rows]
        truncated = results.truncated[rows]
    step = Step(
        rows, observations, rewards, terminated, truncated, None, _NONE, (), _NONE, None, _NONE
    )

    if eventful:
        step.ended = ended = (terminated | truncated).nonzero()[0]
        ended_rows = ended if whole else rows[ended]
        step.finals = finals = []
        for array in results.finals:
            finals.append(array.take(ended_rows, 0))
        step.reset = ended if rule is SAME_STEP else (results.steps[rows] == 0).nonzero()[0]
    if reports:
        _add_reports(step, rule, reports, in_order)
    return step


def _add_reports(
    step: Step, rule: Rule, reports: list[tuple[Part, Report]], in_order: bool
) -> None:
    infos, reset_infos, lost = [], [], []
    for part, report in reports:
        if report.infos is not None:
            infos.append((part, report.infos))
        if report.reset_infos is not None:
            reset_infos.append((part, report.reset_infos))
        for row in report.lost:
            lost.append(part.seat.member.share[row])
    if lost:
        step.lost = step.rows.searchsorted(sorted(lost))
    if infos:
        moved = step.rows
        if lost or (rule is NEXT_STEP and len(step.reset)):
            still = np.concatenate([step.lost, step.reset if rule is NEXT_STEP else _NONE])
            moved = np.delete(moved, still)
        step.infos = join_infos(infos, moved, step.rows, in_order)
    if reset_infos:
        were_reset = step.rows[step.reset]
        step.reset_infos = join_infos(reset_infos, were_reset, were_reset, in_order)


def join_infos(
    pieces: list[tuple[Part, Infos]], called: Array, rows: Array, in_order: bool
) -> Infos:
    """The infos of `rows`. Each piece has those of its part's envs that are among `called`."""
    chunks, size = [], 0
    for _, infos in pieces:
        chunks.append(infos)
        size += infos.size
    if size == len(rows) and in_order:
        only_ours = len(chunks) == 1 and pieces[0][0].seat.info_area is None
        return chunks[0] if only_ours else concatenate(chunks)
    was_called = np.zeros(max(part.rows[-1] for part, _ in pieces) + 1, bool)
    was_called[called[called < len(was_called)]] = True
    return arrange([(part.rows[was_called[part.rows]], infos) for part, infos in pieces], rows)
