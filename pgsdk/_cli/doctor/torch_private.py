"""What the checks of GPUs need of torch's private API."""

from typing import Any

import torch
import torch.distributed as dist


def keep_busy(device: torch.device, cycles: int) -> None:
    """Queues a kernel that does nothing for a while on the current stream."""
    module: Any = torch.get_device_module(device)
    module._sleep(cycles)


def has_context(device: torch.device) -> bool:
    """Whether this process has started to use `device`, which costs hundreds of MB there."""
    return bool(getattr(torch._C, f"_{device.type}_hasPrimaryContext")(device.index))


def coalesced_allreduce(group: dist.ProcessGroup, tensor: torch.Tensor) -> Any:
    """The Work of a batch that holds one allreduce."""
    group._start_coalescing(tensor.device)
    group.allreduce(tensor)
    return group._end_coalescing(tensor.device)
