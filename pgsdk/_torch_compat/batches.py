"""Has `batch_isend_irecv` tell our groups where a batch begins and ends, which NCCL must know."""

from collections.abc import Callable

import torch.distributed as dist

from pgsdk._torch_compat.adapter import find_adapter
from pgsdk._torch_compat.torch_private import groups


def batch_isend_irecv(
    original: Callable[..., list[dist.Work]], p2p_op_list: list[dist.P2POp]
) -> list[dist.Work]:
    # Whatever is not a list of operations is left for torch to refuse.
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    if not isinstance(first, dist.P2POp) or (adapter := find_adapter(first.group)) is None:
        return original(p2p_op_list)
    with groups.coalescing(adapter.group, first.tensor.device):
        return original(p2p_op_list)
