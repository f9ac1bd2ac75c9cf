"""A rank inside a Join's block: it announces each collective that it makes."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pgsdk._common.errors import UsageError
from pgsdk._join import allreduce
from pgsdk._join.announcements import Announcements, Kind
from pgsdk._join.callers import Callers
from pgsdk._join.joinables import Joinables
from pgsdk._join.zero import send_gradients
from pgsdk._native.work import Work


class Active:
    def __init__(self, joinables: Joinables, announcements: Announcements) -> None:
        self._joinables, self._announcements = joinables, announcements
        self._callers = Callers(joinables)

    def intercept(
        self, name: str, tensors: list[torch.Tensor], op: str, timeout: float | None
    ) -> Work | None:
        """Returns a Work that replaces the call, or None to let the call go ahead."""
        announcements = self._announcements
        if announcements.is_internal:
            return None
        kind = self._callers.kind(sys._getframe().f_back)
        if kind is Kind.OWN:
            announcements.announce(kind, timeout=timeout)
        elif name == "barrier":
            announcements.announce(Kind.BARRIER, timeout=timeout)
        elif name != "allreduce":
            announcements.announce(Kind.OTHER, name, wait=True, timeout=timeout)
        else:
            call = kind or Kind.ALLREDUCE, allreduce.describe(tensors, op)
            if active := announcements.announce(*call, wait=op == "avg", timeout=timeout):
                with announcements.internal():
                    return allreduce.average(self._joinables.group, tensors, len(active), timeout)
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._callers.in_block())
            for index, zero in enumerate(self._joinables.zeros):
                hook = functools.partial(self._before_step, index)
                stack.callback(zero.register_step_pre_hook(hook).remove)
            yield

    def _before_step(self, index: int, zero: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args[1:], kwargs.get("closure")))):
            raise UsageError(
                "Join cannot shadow a step of ZeroRedundancyOptimizer that takes a closure. "
                "Compute the gradients first, then call step()."
            )
        if active := self._announcements.announce(Kind.STEP, str(index), wait=True):
            with self._announcements.internal():
                send_gradients(self._joinables.group, zero, active)
