"""Which shard has which envs, and where in the buffers they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vecexec._data.infos import Infos, arrange, concatenate
from vecexec._data.layout import Layout
from vecexec._engine.buffers import Buffers, Results
from vecexec._engine.messages import Place
from vecexec._util.trees import Array
from vecexec._workers.member import LocalMember, Member
from vecexec._workers.supervisor import Supervisor


class Part(NamedTuple):
    """What falls to one shard of a call on some rows."""

    member: Member
    results: Results  # of all of the shard's envs
    span: slice  # of the call's rows
    rows: Array  # the ones in `span`
    own_rows: Array | None  # the same as the shard counts them, or None if they are all that it has

    def own_list(self) -> list[int]:
        rows: list[int] = (self.rows - self.member.share.start).tolist()
        return rows


class Seating:
    def __init__(self, supervisor: Supervisor, observations: Layout, actions: Layout) -> None:
        self._members = supervisor.members
        size = self._members[-1].share.stop
        Results.check_size(observations, size)
        self._region = supervisor.share(Buffers.size(observations, actions, size))
        self.shared = self._region is not None
        self.buffers = Buffers(observations, actions, size, self._region)
        self.all_rows = np.arange(size, dtype=np.intp)
        self.all_rows.flags.writeable = False
        self._starts = np.array([member.share.start for member in self._members])
        self._results = [self.buffers.results.part(member.share) for member in self._members]

    def place(self, member: Member) -> Place:
        size, share = len(self.all_rows), member.share
        if isinstance(member, LocalMember):
            return Place(self.buffers, size, share)
        if self.shared:
            return Place(self._region, size, share)
        return Place(None, len(share), range(len(share)))

    def split(self, rows: Sequence[int] | Array) -> list[Part]:
        """The parts of the ascending `rows`."""
        rows = np.asarray(rows, np.intp)
        cuts = [*rows.searchsorted(self._starts).tolist(), len(rows)]
        parts = []
        for member, results, start, stop in zip(self._members, self._results, cuts, cuts[1:]):
            if start < stop:
                some = rows[start:stop]
                own = None if stop - start == len(member.share) else some - member.share.start
                parts.append(Part(member, results, slice(start, stop), some, own))
        return parts


def join_infos(pieces: Sequence[tuple[Array, Infos]], rows: Array) -> Infos:
    """The infos of the ascending `rows`, from pairs of some of those rows and their infos."""
    if len(pieces) == 1 and pieces[0][1].size == len(rows):
        return pieces[0][1]
    covered = np.concatenate([some for some, _ in pieces])
    if covered.tobytes() == rows.tobytes():
        return concatenate([infos for _, infos in pieces])
    return arrange(pieces, rows)
