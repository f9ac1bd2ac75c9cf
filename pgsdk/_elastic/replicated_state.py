"""State that every worker has all of, so that a newcomer can take it from any live worker."""

import copy
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._common.fields import checked
from pgsdk._common.text import printable
from pgsdk._elastic.parts import is_sharded
from pgsdk._elastic.state import State
from pgsdk._native import Group
from pgsdk._native.objects import is_plain
from pgsdk._reshard.slices import is_tensor_like
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.replicas import is_zero


class ReplicatedState(State):
    def __init__(self, parts: Mapping[str, Any] | None, step: int) -> None:
        super().__init__(parts, step)
        for name, part in self.parts.items():
            if is_zero(part) or (is_tensor_like(part) and is_sharded(part)):
                raise UsageError(
                    f"state[{name!r}] is sharded, so no one worker can hand it to a newcomer. Make "
                    "it in a function, and pass that as build, or use a ProcessGroup with resync."
                )

    def report(self, group: ProcessGroup) -> object:
        return self.step, not self.in_doubt

    def reconcile(self, group: ProcessGroup, answers: Sequence[Any]) -> bool:
        """A member that left its loop in the middle may lack the last step, and takes another's."""
        source = answers.index(max(answers))
        whole = answers[source][0], True
        behind = [rank for rank, each in enumerate(answers) if each != whole and rank != source]
        if group.rank() == source:
            self.in_doubt = False
            if behind:
                self.send(group, behind)
        elif group.rank() in behind:
            self.receive(group, source, may_go_back=False)
        return not behind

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
        self._check_step(checked(step, int, name="step"), may_go_back)
        data = bytearray(len(others))
        torch.frombuffer(data, dtype=torch.uint8).copy_(others)
        del others
        # As with objects, nothing that a peer sends is ever run.
        saved |= torch.load(io.BytesIO(data), weights_only=True)
        if _outline(saved) != _outline(self.parts):
            raise MismatchError(
                f"the job's state is {printable(_outline(saved))}, but this worker's is "
                f"{_outline(self.parts)}. Every worker must pass the same state."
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
            for name, part in self.parts.items()
        }

    def _load(self, saved: Mapping[str, Any]) -> None:
        for name, part in self.parts.items():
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
