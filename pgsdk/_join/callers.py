"""Tells a joinable's own collectives from plain ones, by the calls that led to them.

A wrong answer is never silent: the joined ranks' hooks then make a collective too many or too few.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from types import FrameType

from torch.distributed.algorithms.join import Join

from pgsdk._common.torch_private import GradBucket
from pgsdk._join.announcements import Kind
from pgsdk._join.parts import Parts

_NOTICE = Join.notify_join_context.__code__


class Callers:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._thread = threading.get_ident()
        self._outside: set[FrameType] = set()

    @contextlib.contextmanager
    def in_block(self) -> Iterator[None]:
        """The block itself may be in a joinable's method, which does not make its calls own."""
        self._outside = set(_outwards(inspect.currentframe()))
        try:
            yield
        finally:
            self._outside.clear()

    def kind(self, caller: FrameType | None) -> Kind | None:
        """ITERATION or OWN, or None for a plain call."""
        parts = self._parts
        if not parts.joinables:
            return None
        # DDP's reducer is C++, which the autograd engine calls.
        if parts.ddps and (caller is None or _module_of(caller).startswith("torch.autograd")):
            return Kind.OWN
        for frame in _outwards(caller):
            if frame in self._outside:
                return None
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            arguments = dict(zip(names, map(frame.f_locals.get, names), strict=True))
            if frame.f_code is _NOTICE:
                return Kind.ITERATION if arguments[names[0]] is parts.leader else None
            if any(arguments.get("self") is joinable for joinable in parts.joinables):
                return Kind.OWN
            if any(arguments.get("self") is ddp.module for ddp in parts.ddps):
                return None
            if parts.ddps and any(isinstance(each, GradBucket) for each in arguments.values()):
                return Kind.OWN  # A comm hook.
        # A comm hook's callbacks run on a thread of the group's.
        return Kind.OWN if parts.has_comm_hook and threading.get_ident() != self._thread else None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
