"""A rank inside a Join's block: it announces each collective that it makes."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pgsdk._common.errors import UsageError
from pgsdk._join import mirror
from pgsdk._join.announcements import Announcements, Kind
from pgsdk._join.callers import Callers
from pgsdk._join.parts import Parts
from pgsdk._join.zero import lend_gradients
from pgsdk._native.work import Work


class Active:
    def __init__(self, parts: Parts, announcements: Announcements) -> None:
        self._parts, self._announcements = parts, announcements
        self._callers = Callers(parts)

    def gate(
        self, name: str, tensors: list[torch.Tensor], op: str, timeout: float | None
    ) -> Work | None:
        """Gives a Work to stand in for the call's, or None to let the call go ahead."""
        announcements = self._announcements
        if announcements.is_ungated:
            return None
        kind = self._callers.kind(sys._getframe().f_back)
        if kind is Kind.OWN:
            announcements.tell(kind, timeout=timeout)
        elif name == "barrier":
            announcements.tell(Kind.BARRIER, timeout=timeout)
        elif name != "allreduce":
            announcements.tell(Kind.OTHER, name, ask=True, timeout=timeout)
        else:
            call = kind or Kind.ALLREDUCE, mirror.describe(tensors, op)
            if active := announcements.tell(*call, ask=op == "avg", timeout=timeout):
                with announcements.ungated():
                    return mirror.average(self._parts.group, tensors, len(active), timeout)
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._callers.in_block())
            for index, zero in enumerate(self._parts.zeros):
                hook = functools.partial(self._before_step, index)
                stack.callback(zero.register_step_pre_hook(hook).remove)
            yield

    def _before_step(self, index: int, zero: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args[1:], kwargs.get("closure")))):
            raise UsageError(
                "Join cannot shadow a step of ZeroRedundancyOptimizer that takes a closure. "
                "Compute the gradients first, then call step()."
            )
        if active := self._announcements.tell(Kind.STEP, str(index), ask=True):
            with self._announcements.ungated():
                lend_gradients(self._parts.group, zero, active)
