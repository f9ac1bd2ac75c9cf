"""Distinguishes a joinable's own collectives from plain ones, by looking at the call stack.

Any method of a user's class may lead to a collective, so there is no function to wrap instead. A
wrong answer is never silent: the joined ranks' hooks then make too many collectives or too few.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from types import FrameType

from torch.distributed.algorithms.join import Join

from pgsdk._join.announcements import Kind
from pgsdk._join.joinables import Joinables
from pgsdk._torch_compat.torch_private.training import GradBucket

_NOTIFY = Join.notify_join_context.__code__


class Callers:
    def __init__(self, joinables: Joinables) -> None:
        self._joinables = joinables
        self._thread = threading.get_ident()
        self._outside: set[FrameType] = set()

    @contextlib.contextmanager
    def in_block(self) -> Iterator[None]:
        """Ignores the frames around the `with` block, which may be in a joinable's method."""
        self._outside = set(_outwards(inspect.currentframe()))
        try:
            yield
        finally:
            self._outside.clear()

    def kind(self, caller: FrameType | None) -> Kind | None:
        """ITERATION or OWN, or None for a plain call."""
        joinables = self._joinables
        if not joinables.all:
            return None
        # DDP's reducer is C++, which the autograd engine calls.
        if joinables.ddps and (caller is None or _module_of(caller).startswith("torch.autograd")):
            return Kind.OWN
        for frame in _outwards(caller):
            if frame in self._outside:
                return None
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            arguments = dict(zip(names, map(frame.f_locals.get, names), strict=True))
            if frame.f_code is _NOTIFY:
                return Kind.ITERATION if arguments[names[0]] is joinables.first else None
            if any(arguments.get("self") is joinable for joinable in joinables.all):
                return Kind.OWN
            if any(arguments.get("self") is ddp.module for ddp in joinables.ddps):
                return None
            if joinables.ddps and any(isinstance(each, GradBucket) for each in arguments.values()):
                return Kind.OWN  # A comm hook.
        # A comm hook's callbacks run on a thread of the group's.
        return (
            Kind.OWN if joinables.has_comm_hook and threading.get_ident() != self._thread else None
        )


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
