"""The training state that a newcomer takes from a live worker."""

import copy
import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._common.fields import checked
from pgsdk._common.text import printable
from pgsdk._native import Group
from pgsdk._native.objects import is_plain
from pgsdk._torch_compat.replicas import is_zero


class State:
    def __init__(self, parts: Mapping[str, Any] | None, step: int) -> None:
        if not isinstance(parts, Mapping | None):
            raise UsageError('state must be a dict, such as {"model": model}.')
        self.step = step
        # It is set from a commit until the caller's loop has applied that step to the state.
        self.in_doubt = False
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

    def send(self, group: Group, ranks: Iterable[int]) -> None:
        saved = self._save()
        # torch's own format costs a copy, but also takes quantized tensors and registered classes.
        others = {name: saved.pop(name) for name in list(saved) if not is_plain(saved[name])}
        buffer = io.BytesIO()
        torch.save(others, buffer)
        message = saved, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), self.step
        for work in [group.send_object(message, rank) for rank in ranks]:
            work.wait()

    def receive(self, group: Group, source: int, may_go_back: bool) -> None:
        """Takes `source`'s state and step, wholly or not at all."""
        saved, others, step = group.recv_object(source).result()
        if checked(step, int, name="step") < self.step and not may_go_back:
            raise MismatchError(
                f"the job is at step {step}, but this worker has committed {self.step} steps of "
                "it. The job must have split, and this worker keeps its own state."
            )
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
        before = _host_copy(self._save())
        try:
            self._load(saved)
            self.step, self.in_doubt = step, False
        except BaseException:
            self._load(before)
            raise

    def _save(self) -> dict[str, Any]:
        return {
            name: part.detach() if isinstance(part, torch.Tensor) else part.state_dict()
            for name, part in self._parts.items()
        }

    def _load(self, saved: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if isinstance(part, torch.Tensor):
                part.detach().copy_(saved[name])
            else:
                part.load_state_dict(saved[name])


def _host_copy(saved: Any) -> Any:
    """A deep copy that takes no memory on a device."""
    copies: dict[int, Any] = {}

    def visit(value: object) -> None:
        if isinstance(value, torch.Tensor) and not is_lazy(value) and not value.is_meta:
            copies[id(value)] = value.detach().to("cpu", copy=True)
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                visit(item)

    visit(saved)
    return copy.deepcopy(saved, copies)


def _outline(parts: Mapping[str, Any]) -> list[str]:
    return sorted(
        f"{name}: {part.dtype}{list(part.shape)}" if isinstance(part, torch.Tensor) else f"{name}"
        for name, part in parts.items()
    )
