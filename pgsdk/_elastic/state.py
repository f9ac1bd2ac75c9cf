"""The training state that a newcomer takes from a live worker."""

import io
from collections.abc import Mapping
from typing import Any

import torch

from pgsdk._errors import MismatchError, UsageError
from pgsdk._native import Group
from pgsdk._objects import is_plain
from pgsdk._stack import is_zero
from pgsdk._text import printable


class State:
    def __init__(self, parts: Mapping[str, Any] | None) -> None:
        if not isinstance(parts, Mapping | None):
            raise UsageError('state must be a dict, such as {"model": model}.')
        self._parts = dict(parts or {})
        for name, part in self._parts.items():
            methods = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
            if not methods and not isinstance(part, torch.Tensor):
                raise UsageError(
                    f"state[{name!r}] must be a tensor, or have state_dict and load_state_dict."
                )
            if is_zero(part):
                raise UsageError(
                    f"state[{name!r}] is sharded, so no one worker can hand it to a newcomer. Use "
                    "a plain optimizer, or a ProcessGroup with shrink and resync."
                )

    def send(self, group: Group, ranks: range, extras: dict[str, Any]) -> None:
        saved = {
            name: part.detach() if isinstance(part, torch.Tensor) else part.state_dict()
            for name, part in self._parts.items()
        }
        # torch's own format costs a copy, but also takes quantized tensors and registered classes.
        others = {name: saved.pop(name) for name in list(saved) if not is_plain(saved[name])}
        buffer = io.BytesIO()
        torch.save(others, buffer)
        message = saved, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), extras
        for work in [group.send_object(message, rank) for rank in ranks]:
            work.wait()

    def receive(self, group: Group) -> dict[str, Any]:
        """Loads rank 0's state, and returns the extras that came with it."""
        saved, others, extras = group.recv_object(0).result()
        data = bytearray(len(others))
        torch.frombuffer(data, dtype=torch.uint8).copy_(others)
        del others
        # As with objects, nothing that a peer sends is ever run.
        saved |= torch.load(io.BytesIO(data), weights_only=True)
        if _outline(saved) != _outline(self._parts):
            raise MismatchError(
                f"the job's state is {printable(_outline(saved))}, but this worker's is "
                f"{_outline(self._parts)}. Every worker must pass the same state."
            )
        for name, part in self._parts.items():
            if isinstance(part, torch.Tensor):
                part.detach().copy_(saved[name])
            else:
                part.load_state_dict(saved[name])
        return dict(extras)


def _outline(parts: Mapping[str, Any]) -> list[str]:
    return sorted(
        f"{name}: {part.dtype}{list(part.shape)}" if isinstance(part, torch.Tensor) else f"{name}"
        for name, part in parts.items()
    )
