"""What a check of GPUs is given, in each of its processes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import pgsdk
from pgsdk._common.errors import Error

# NCCL takes several seconds to connect many GPUs.
TIMEOUT = 60


@dataclass(frozen=True)
class Setup:
    """A backend, and the device of each rank."""

    backend: str
    devices: tuple[torch.device, ...]


class Rank:
    def __init__(self, store: "pgsdk.Store", index: int, setup: Setup) -> None:
        self.store, self.index, self.setup = store, index, setup
        self.size, self.device = len(setup.devices), setup.devices[index]
        self.runtime: Any = torch.get_device_module(self.device)  # such as `torch.cuda`
        self.settings: dict[str, Any] = {
            "backend": {"cpu": "native", self.device.type: setup.backend},
            "options": {"host": "127.0.0.1"},
        }

    def group(self) -> "pgsdk.ProcessGroup":
        """A group that has made its backend, so that later calls need not wait for that."""
        place = self.store.prefix("doctor"), self.index, self.size
        group = pgsdk.ProcessGroup(*place, timeout=TIMEOUT, **self.settings)
        self.count(group)
        return group

    def count(self, group: "pgsdk.ProcessGroup") -> None:
        """Checks an allreduce of ones."""
        tensor = self.put(torch.ones(4))
        group.allreduce(tensor).wait(TIMEOUT)
        expect_values(tensor, torch.full((4,), float(group.size())), "an allreduce")

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, copy=True)

    def meet(self, name: str) -> None:
        """A barrier that needs no group."""
        self.store.set(f"{name} {self.index}", "")
        self.store.wait([f"{name} {other}" for other in range(self.size)])


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Error(otherwise)


def expect_values(
    got: torch.Tensor, expected: torch.Tensor, what: str, tolerance: float = 1e-5
) -> None:
    same = torch.allclose(got.detach().cpu(), expected, atol=tolerance)
    expect(same, f"{what} gave a wrong result.")


def expect_error(kind: type[Error], action: Callable[[], object], what: str) -> Error:
    try:
        action()
    except kind as error:
        return error
    raise Error(f"{what} did not raise {kind.__name__}.")
