"""State of which each worker has only a part, and which outlives a worker through copies.

Before each step, every worker takes snapshots of its state. Together they are a generation. Copies
travel to their keepers while the step runs, and the step's commit makes that generation the one to
fall back on. So a worker has two at most: the committed one, and the one under way.

After a change of members, the workers take the newest generation that they still have all of, build
their objects anew, and fill them from it. Generations are never mixed, so all are at one step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgsdk._common.errors import UsageError
from pgsdk._common.fields import checked
from pgsdk._elastic.keepers import choose_keepers
from pgsdk._elastic.parts import Part, parts_of
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.snapshots import Snapshot, fill, take_snapshots, told_first
from pgsdk._elastic.state import Build, State, checked_parts
from pgsdk._native import Group
from pgsdk._rendezvous.records import Member
from pgsdk._reshard import ReshardWork
from pgsdk._torch_compat.process_group import ProcessGroup

Sizes = dict[str, int]  # The bytes of each snapshot, by key.


@dataclass
class _Generation:
    step: int
    total: int  # How many different snapshots it has, on all workers together.
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    copying: ReshardWork | None = None

    def held(self) -> dict[str, Snapshot]:
        """With the copies that have arrived, even in a step that then failed."""
        if self.copying is not None and self.copying.is_success():
            for key, arrived in self.copying.result().items():
                self.snapshots[key] = Snapshot(**arrived)
            self.copying = None
        return self.snapshots


class _Report(NamedTuple):
    step: int
    latest: int  # The number of the latest generation that this worker has heard of.
    committed: int
    taken: Sizes | None  # Its new snapshots, if its objects are fit for a step.
    # If its loop was left after a commit: how many optimizer steps it has begun, and ended.
    updates: tuple[int, int] | None
    generations: dict[int, tuple[int, int, Sizes]]  # The step, total and snapshots, by number.


class ShardedState(State):
    is_sharded = True

    def __init__(
        self, parts: Mapping[str, Any] | None, step: int, build: Build, copies: int
    ) -> None:
        super().__init__(parts, step)
        self.copies = copies
        self._given, self._build = self.parts, build
        self._parts: list[Part] = []
        self._built_for: str | None = None  # The id of the membership that they can be used in.
        self._updates = _UpdateCounter([])
        self._generations: dict[int, _Generation] = {}  # They are numbered from 1.
        self._latest = self._committed = 0
        self._taken: dict[str, Snapshot] = {}
        # The generation of the present step, and which of its snapshots each rank has.
        self._current: int | None = None
        self._holdings: list[Sizes] = []
        self._spare = defaultdict[int, list[Tensor]](list)  # Buffers to use again, by size.

    def send(self, group: Group, ranks: Iterable[int]) -> None:
        """A newcomer gets its data once all have built their objects for the new membership."""
        for work in [group.send_object((self.step, self._committed), rank) for rank in ranks]:
            work.wait()

    def receive(self, group: Group, source: int, may_go_back: bool) -> None:
        step, committed = group.recv_object(source).result()
        # The job may have gone back by a step when it lost this worker.
        self._check_step(checked(step, int, name="step") + 1, may_go_back)
        self._generations, self._built_for, self._latest = {}, None, 0
        self.step, self._committed = step, checked(committed, int, name="generation")

    def report(self, group: ProcessGroup) -> object:
        self._taken = {}
        if usable := self._built_for == group._membership.unique_id and group.errored() is None:
            self._keep_only([self._committed])
            self._taken = take_snapshots(self._parts, lambda size: self._buffer(group, size))
        report = _Report(
            self.step,
            self._latest,
            self._committed,
            _sizes(self._taken) if usable else None,
            self._updates.counts if self.in_doubt else None,
            {n: (g.step, g.total, _sizes(g.held())) for n, g in self._generations.items()},
        )
        return tuple(report)

    def reconcile(self, group: ProcessGroup, answers: Sequence[Any]) -> bool:
        reports = [_Report(*each) for each in answers]
        self._committed = max(report.committed for report in reports)
        self._latest = max(self._committed, *(report.latest for report in reports))
        self.is_ready = _are_in_step(reports)
        if self.is_ready:
            self._holdings = [report.taken or {} for report in reports]
            self._latest = self._current = self._latest + 1
            total = len(set().union(*self._holdings))
            self._generations[self._latest] = _Generation(self.step, total, self._taken)
            self.in_doubt = False
        else:
            self._built_for = None
            self._fall_back(reports)
        self._taken = {}
        self.is_lost = self._current is None and self._committed > 0
        return True

    def _fall_back(self, reports: Sequence[_Report]) -> None:
        """Finds the newest generation whose snapshots are all still there."""
        known = {n: each[:2] for report in reports for n, each in report.generations.items()}
        self._current = None
        for number, (step, total) in sorted(known.items(), reverse=True):
            holdings = [report.generations.get(number, (0, 0, {}))[2] for report in reports]
            if number >= self._committed and len(set().union(*holdings)) == total:
                if step < self.step:
                    log.warning("Going back to step %d, whose state the workers still have.", step)
                self._current, self._holdings, self.step = number, holdings, step
                self._generations.setdefault(number, _Generation(step, total))
                return self._keep_only([self._committed, number])

    def restore(self, group: ProcessGroup) -> None:
        self._spare.clear()
        self._updates.close()
        self.parts, self._parts = self._given, []  # The old objects' memory is freed first.
        built = checked_parts(self._build(group), "build must return")
        if both := built.keys() & self._given.keys():
            raise UsageError(f"{min(both)!r} is both in state and in what build returns.")
        parts = parts_of(objects := {**self._given, **built})
        if self._current is None:
            # Replicas may have been built with different seeds, so all take those of the first.
            own = take_snapshots(parts, lambda size: self._buffer(group, size))
            fill(group, parts, [own[key] for key in told_first(group, own)])
        else:
            fill(group, parts, list(self._generations[self._current].held().values()))
        self.parts, self._parts, self._updates = objects, parts, _UpdateCounter(objects.values())
        self.in_doubt, self._built_for = False, group._membership.unique_id

    def start_copying(
        self, group: ProcessGroup, members: Sequence[Member], leaving: Iterable[int]
    ) -> bool:
        if self._current is None:
            return False
        holdings = tuple(map(tuple, self._holdings))
        places = tuple((member.boot or member.hostname, member.network) for member in members)
        moves = choose_keepers(holdings, places, frozenset(leaving), self.copies)
        generation, rank = self._generations[self._current], group.rank()
        source, target = {}, {}
        for key, (sender, keepers) in moves.items():
            if rank == sender:
                source[key] = generation.held()[key]._asdict()
            elif rank in keepers:
                room = self._buffer(group, self._holdings[sender][key])
                target[key] = Snapshot(b"", b"", room)._asdict()
        generation.copying = group.reshard(source, target) if moves else None
        return bool(moves)

    def finish_copying(self) -> None:
        if self._current is not None and (work := self._generations[self._current].copying):
            work.wait()

    def rely_on_copies(self) -> None:
        if self._current is not None:
            self._committed = self._current
            self._keep_only([self._current])

    @property
    def has_copies(self) -> bool:
        return self._committed > 0

    def close(self) -> None:
        self._updates.close()
        self._generations, self._taken, self._current = {}, {}, None
        self._spare.clear()

    def _keep_only(self, numbers: list[int]) -> None:
        for number in self._generations.keys() - numbers:
            self._spare.clear()
            for snapshot in self._generations.pop(number).held().values():
                self._spare[len(snapshot.data)].append(snapshot.data)

    def _buffer(self, group: ProcessGroup, size: int) -> Tensor:
        """New memory costs more than the copy into it. A keeper on this host reads it directly."""
        spare = self._spare[size]
        with torch.inference_mode(False):
            return spare.pop() if spare else group.empty(size, dtype=torch.uint8)


class _UpdateCounter:
    """Counts the steps that optimizers have begun and ended."""

    def __init__(self, objects: Iterable[object]) -> None:
        counts = self._counts = [0, 0]

        def counting(place: int) -> Callable[..., None]:
            def hook(*_: object) -> None:
                counts[place] += 1

            return hook

        optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
        self._hooks = [each.register_step_pre_hook(counting(0)) for each in optimizers]
        self._hooks += [each.register_step_post_hook(counting(1)) for each in optimizers]

    @property
    def counts(self) -> tuple[int, int]:
        return self._counts[0], self._counts[1]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _sizes(snapshots: Mapping[str, Snapshot]) -> Sizes:
    return {key: len(snapshot.data) for key, snapshot in snapshots.items()}


def _are_in_step(reports: Sequence[_Report]) -> bool:
    """Whether the workers' objects are together the state of one step.

    A worker that left its loop after a commit may have applied any part of that step. That is
    accepted only if all left it, between the same two optimizer steps.
    """
    first = reports[0]
    return all(
        report.taken is not None and (report.step, report.updates) == (first.step, first.updates)
        for report in reports
    ) and (first.updates is None or first.updates[0] == first.updates[1])
