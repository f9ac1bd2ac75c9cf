"""Carries out a rank's messages, a bounded number at a time."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgsdk._common.errors import DeadlineError
from pgsdk._common.text import name_ranks
from pgsdk._group.base import BaseProcessGroup
from pgsdk._native import Work
from pgsdk._reshard.boxes import extents
from pgsdk._reshard.entries import Entries
from pgsdk._reshard.planner import MAX_MESSAGE_BYTES, Message
from pgsdk._reshard.slices import Slices

# The most that a rank holds in buffers, for what it must pack, convert or take off a device.
MAX_STAGED_BYTES = 16 << 20
_MAX_UNDER_WAY = 256


class _UnderWay(NamedTuple):
    work: Work
    message: Message
    buffer: Tensor | None = None


class Transfer:
    """Fills `tensors` from the sources of all ranks. `remaining` gives each operation's timeout.

    If `run` raises, the caller must fail the group, which ends whatever is still under way.
    """

    def __init__(
        self,
        group: BaseProcessGroup,
        source: Entries,
        tensors: Mapping[str, Slices],
        remaining: Callable[[], float],
    ) -> None:
        self._group, self._rank, self._remaining = group, group.rank(), remaining
        self._source, self._tensors = source, tensors
        self._under_way: deque[_UnderWay] = deque()
        self._staged_bytes = 0
        self._values: dict[str, Any] = {}

    def run(self, messages: Iterable[Message]) -> dict[str, Any]:
        """Returns the wanted values that are not tensors."""
        for message in messages:
            while (
                len(self._under_way) >= _MAX_UNDER_WAY
                or self._staged_bytes + MAX_MESSAGE_BYTES > MAX_STAGED_BYTES
            ):
                self._finish_oldest()
            if message.sender == message.receiver:
                self._copy(message)
            else:
                start = self._send if message.sender == self._rank else self._receive
                self._under_way.append(start(message))
        while self._under_way:
            self._finish_oldest()
        return self._values

    def _copy(self, message: Message) -> None:
        for name in message.names:
            if message.dtype is None:
                self._values[name] = copy.deepcopy(self._source.values[name])
            else:
                own = self._source.tensors[name].view(message.box)
                self._tensors[name].view(message.box).copy_(own)

    def _send(self, message: Message) -> _UnderWay:
        peer, timeout = message.receiver, self._remaining()
        if message.dtype is None:
            values = [self._source.values[name] for name in message.names]
            return _UnderWay(self._group.send_object(values, peer, timeout=timeout), message)
        views = [self._source.tensors[name].view(message.box) for name in message.names]
        if (buffer := self._buffer_for(message, views[0])) is not None:
            for row, view in zip(buffer, views, strict=True):
                row.copy_(view)
        work = self._group.send(views[0] if buffer is None else buffer, peer, timeout=timeout)
        return _UnderWay(work, message, buffer)

    def _receive(self, message: Message) -> _UnderWay:
        peer, timeout = message.sender, self._remaining()
        if message.dtype is None:
            return _UnderWay(self._group.recv_object(peer, timeout=timeout), message)
        first = self._tensors[message.names[0]].view(message.box)
        buffer = self._buffer_for(message, first)
        work = self._group.recv(first if buffer is None else buffer, peer, timeout=timeout)
        return _UnderWay(work, message, buffer)

    def _buffer_for(self, message: Message, first: Tensor) -> Tensor | None:
        """None if the message can go straight from the tensor, or into it."""
        if len(message.names) == 1 and first.is_cpu and first.dtype == message.dtype:
            return None
        shape = len(message.names), *extents(message.box)
        buffer = torch.empty(shape, dtype=message.dtype, device="cpu")
        self._staged_bytes += buffer.nbytes
        return buffer

    def _finish_oldest(self) -> None:
        work, message, buffer = self._under_way.popleft()
        finish(self._group, work)
        self._staged_bytes -= 0 if buffer is None else buffer.nbytes
        if message.receiver != self._rank:
            return
        if message.dtype is None:
            self._values.update(zip(message.names, work.result(), strict=True))
        elif buffer is not None:
            for name, row in zip(message.names, buffer, strict=True):
                self._tensors[name].view(message.box).copy_(row)


def finish(group: BaseProcessGroup, work: Work) -> None:
    """Waits for a send or a recv."""
    try:
        work.wait()
    except DeadlineError as error:
        if group.errored() is not None:
            raise
        # The recv was only withdrawn, and its error says that the group is still usable.
        late = name_ranks(list(error.ranks))
        raise DeadlineError(f"reshard was still waiting for {late}.", error.ranks) from None
