"""A plain allreduce in which some ranks have nothing to add."""

import json
import math
from collections.abc import Sequence

import torch

from pgsdk._native.work import Work
from pgsdk._torch_compat.process_group import ProcessGroup


def describe(tensors: Sequence[torch.Tensor], op: str) -> str:
    kinds = [
        (
            str(t.dtype).removeprefix("torch."),
            t.device.type,
            t.shape,
            t.is_sparse and t.sparse_dim(),
        )
        for t in tensors
    ]
    return json.dumps([op, kinds])


def shadow(group: ProcessGroup, description: str) -> None:
    """Takes part in the call with terms that change nothing."""
    op, kinds = json.loads(description)
    tensors = [_identity(op, getattr(torch, dtype), *rest) for dtype, *rest in kinds]
    group.allreduce(tensors, _op_for_some(tensors, op)).wait()


def average(
    group: ProcessGroup, tensors: Sequence[torch.Tensor], active: int, timeout: float | None
) -> Work:
    """Averages over the active ranks only, and waits. A failure leaves the tensors unchanged."""
    op = _op_for_some(tensors, "avg")
    divisor = active if op == "sum" else active / group.size()
    work = group.allreduce(tensors, op, timeout, restore=True)
    work.wait()
    for tensor in tensors:
        values = tensor.data.values() if tensor.is_sparse else tensor.data  # Unseen by autograd.
        with torch.inference_mode(tensor.is_inference()):
            if values.is_floating_point() or values.is_complex():
                values.copy_((values.float() if _is_narrow(values) else values) / divisor)
            else:
                values.div_(active, rounding_mode="trunc")
    return work


def _op_for_some(tensors: Sequence[torch.Tensor], op: str) -> str:
    """A sum of narrow floats may overflow, so they take the whole group's average, scaled up."""
    return "sum" if op == "avg" and not any(map(_is_narrow, tensors)) else op


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize < 4


def _identity(
    op: str, dtype: torch.dtype, device: str, shape: list[int], sparse_dimensions: int
) -> torch.Tensor:
    if sparse_dimensions:
        indices = torch.empty(sparse_dimensions, 0, dtype=torch.int64)
        values = torch.empty(0, *shape[sparse_dimensions:], dtype=dtype)
        return torch.sparse_coo_tensor(
            indices, values, shape, device=device, check_invariants=False
        )
    element = torch.tensor(_identity_value(op, dtype), dtype=dtype, device=device)
    return element.expand(shape).contiguous()


def _identity_value(op: str, dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return op in ("product", "min", "band")
    if op == "product":
        return 1
    if op == "band":
        return -1 if dtype.is_signed else torch.iinfo(dtype).max
    if op not in ("min", "max"):
        return -0.0 if dtype.is_floating_point else 0  # Adding +0.0 would change a -0.0.
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
    has_infinity = torch.tensor(math.inf, device="cpu").to(dtype).float().isinf()
    largest = math.inf if has_infinity else torch.finfo(dtype).max
    return largest if op == "min" else -largest
