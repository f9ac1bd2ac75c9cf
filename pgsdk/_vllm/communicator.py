"""vLLM's device communicator for the CPU, with its tensors on pgsdk's groups."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.logger import init_logger

from pgsdk._common.errors import Error
from pgsdk._torch_compat.process_group import ProcessGroup

# vLLM prints only the loggers under its own name.
_log = init_logger("vllm.pgsdk")


class PgsdkCommunicator(CpuCommunicator):  # type: ignore[misc]
    """It takes the path that vLLM has for ranks on different hosts, which uses torch's groups."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name = self.unique_name
        # vLLM's stateless and split groups are torch's own, with pgsdk as their backend.
        self._direct = self.device_group if isinstance(self.device_group, ProcessGroup) else None

        def report(error: Error) -> None:
            _log.error("The group %s has failed: %s", name, error)

        if isinstance(self.cpu_group, ProcessGroup):
            # A worker that is idle makes no call that could raise, and vLLM soon ends it.
            self.cpu_group.on_failure(report)
        _log.info("The group %s sends its tensors through pgsdk.", name)

    def _all_group_ranks_share_shm_group_name(self) -> bool:
        """vLLM sets up its own shared memory only if this holds."""
        return False

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        # This runs twice in each layer, so it skips torch's Python unless that is being traced.
        if torch.compiler.is_compiling() or self._direct is None:
            dist.all_reduce(input_, group=self.device_group)
        else:
            self._direct.allreduce(input_).wait()
        return input_
