"""One reshard, from its turn to its end, over a subgroup that carries nothing else.

1. The ranks compare digests of their layouts, and make a plan unless they have one for those.
2. They move the data. An atomic reshard puts it in a second copy of the target.
3. An atomic reshard then passes a barrier, and votes on whether it did. So the vote can succeed
   only if all ranks have all of their data. The survivors copy it to their targets if it does.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import AbortedError, DeadlineError, Error, MismatchError
from pgsdk._group.base import BaseProcessGroup
from pgsdk._native import Work
from pgsdk._reshard import planner
from pgsdk._reshard.catalog import Catalog, Layout, digest
from pgsdk._reshard.entries import Entries
from pgsdk._reshard.planner import Message, Requests
from pgsdk._reshard.slices import Slices
from pgsdk._reshard.transfer import Transfer, finish

_PLANS_KEPT = 8
# An operation that starts past the deadline gets this long, as a timeout cannot be zero.
_LAST_SECONDS = 0.001

# The latest plans, by the digest of all ranks' layouts. Every rank keeps the same ones.
Plans = OrderedDict[bytes, list[Message]]


class _Refusal(Exception):
    """Carries a mismatch that all ranks have found at the same point, so the group is sound."""


@dataclass
class Reshard:
    group: BaseProcessGroup
    plans: Plans
    source: Entries
    target: Entries
    atomic: bool
    deadline: Deadline
    fail: Callable[[BaseException], None]  # Fails `group`, and the group that the user called.

    @torch.inference_mode()  # The targets may be inference tensors.
    def run(self, turn: Work) -> None:
        try:
            turn.wait()
            messages = self._plan()
            self._wait_for_devices()
            filled = _second_copy(self.target) if self.atomic else self.target.tensors
            values = Transfer(self.group, self.source, filled, self._remaining).run(messages)
        except _Refusal as refusal:
            raise MismatchError(*refusal.args) from None
        except BaseException as error:
            self.fail(error)
            if self.atomic:
                with contextlib.suppress(Error):
                    self.group.agree(False)  # Those who have reached the barrier wait for this.
            raise
        if self.atomic:
            self._vote()
            for own, new in zip(self.target.memory(), Entries(filled).memory(), strict=True):
                own.copy_(new)
        for name, (container, key) in self.target.values.items():
            container[key] = values[name]
        self._wait_for_devices()

    def _remaining(self) -> float:
        return max(self.deadline.remaining(), _LAST_SECONDS)

    def _gather(self, own: object) -> list[Any]:
        return list(self.group.allgather_object(own, self._remaining()).result())

    def _plan(self) -> list[Message]:
        layout = Layout.of(self.source, self.target)
        outline = digest(layout.outline)
        digests = self._gather((outline, digest((layout.held, layout.wanted))))
        if (key := digest(digests)) not in self.plans:
            self.plans[key] = self._make_plan(layout, [each for each, _ in digests])
            if len(self.plans) > _PLANS_KEPT:
                self.plans.popitem(last=False)
        self.plans.move_to_end(key)
        return self.plans[key]

    def _make_plan(self, layout: Layout, outlines: list[bytes]) -> list[Message]:
        rank = self.group.rank()
        is_first = outlines.index(outlines[rank]) == rank
        told = self._gather((layout.outline if is_first else None, layout.held))
        catalog = Catalog(
            {key: outline for key, (outline, _) in zip(outlines, told, strict=True) if outline},
            [(key, held) for key, (_, held) in zip(outlines, told, strict=True)],
        )
        incoming: Requests = {}
        problem = None
        try:
            incoming = planner.choose_holders(catalog, rank, layout.wanted)
        except MismatchError as error:
            problem = f"reshard: {error} Nothing was written.", error.ranks
        problems, asked = zip(*self._gather((problem, list(incoming))), strict=True)
        if problem := next(filter(None, problems), None):
            raise _Refusal(*problem)
        askers = [peer for peer, holders in enumerate(asked) if rank in holders and peer != rank]
        return planner.schedule(catalog, rank, len(told), incoming, self._ask(incoming, askers))

    def _ask(self, incoming: Requests, askers: list[int]) -> Requests:
        """Tells the holders what to send, and learns what the `askers` want of this rank."""
        group, timeout = self.group, self._remaining()
        sends = [
            group.send_object(pieces, holder, timeout=timeout)
            for holder, pieces in incoming.items()
            if holder != group.rank()
        ]
        receives = {peer: group.recv_object(peer, timeout=timeout) for peer in askers}
        for work in (*sends, *receives.values()):
            finish(group, work)
        return {peer: work.result() for peer, work in receives.items()}

    def _vote(self) -> None:
        """Returns if the survivors have agreed to take the new state."""
        try:
            try:
                arrived = self.group.barrier(self._remaining()).wait()
            except Error:
                arrived = False
            agreed = self.group.agree(arrived, self.deadline.seconds).result()
        except BaseException as error:
            self.fail(error)
            if isinstance(error, DeadlineError):
                unknown = "This rank's target is unchanged, but the others may have changed theirs."
                raise DeadlineError(f"{error} {unknown}", error.ranks) from None
            raise
        failure = self.group.errored()
        if failure is not None or not agreed:
            self.fail(failure := failure or AbortedError("reshard was cut short on another rank."))
            if not agreed:
                raise failure

    def _wait_for_devices(self) -> None:
        """This thread does not use the caller's streams."""
        memory = self.source.memory() + self.target.memory()
        for device in {tensor.device for tensor in memory if not tensor.is_cpu}:
            torch.accelerator.synchronize(device)


def _second_copy(target: Entries) -> dict[str, Slices]:
    return {
        name: Slices(spec, [(box, torch.empty_like(own, device="cpu")) for box, own in parts])
        for name, (spec, parts) in target.tensors.items()
    }
