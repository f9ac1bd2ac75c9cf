"""Finds the boxes of a checkpoint that a worker's loader reads, whatever the model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pgsdk._reshard import boxes
from pgsdk._reshard.boxes import Box
from pgsdk._reshard.slices import Spec
from pgsdk._weight_transfer.torch_private import DryRun

Load = Callable[[Iterable[tuple[str, Tensor]]], object]


def boxes_read_by(load: Load, specs: Mapping[str, Spec]) -> dict[str, list[Box]]:
    """Calls `load` with tensors that have no data. The boxes of one name do not overlap."""
    checkpoint = {name: on_meta(spec) for name, spec in specs.items()}
    with torch.no_grad(), (run := DryRun(checkpoint)):
        load(iter(checkpoint.items()))
    found = {}
    for name, views in run.reads.items():
        whole = checkpoint[name]
        read = {_box_around(view, whole): [0] for view in views if view.numel()}
        cells = boxes.cells(boxes.box_at([0] * whole.dim(), whole.shape), read)
        found[name] = [cell for cell, readers in cells.items() if readers]
    return found


def on_meta(spec: Spec) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device="meta")


def _box_around(view: Tensor, whole: Tensor) -> Box:
    """A box of the contiguous `whole` that holds `view`. For slices and transposes, it is exact."""
    shape = whole.shape
    everything = boxes.box_at([0] * len(shape), shape)
    if view.element_size() != whole.element_size():
        return everything
    first = last = _unravel(int(view.storage_offset()), shape)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        last = [
            at + (size - 1) * step for at, step in zip(last, _unravel(stride, shape), strict=True)
        ]
    if all(at < extent for at, extent in zip(last, shape, strict=True)):
        return tuple((start, end + 1) for start, end in zip(first, last, strict=True))
    # It runs on from one row into the next.
    end = sum(at * stride for at, stride in zip(last, whole.stride(), strict=True))
    return ((first[0], end // whole.stride(0) + 1), *everything[1:])


def _unravel(offset: int, shape: Sequence[int]) -> list[int]:
    index = []
    for dimension in range(len(shape)):
        at, offset = divmod(offset, math.prod(shape[dimension + 1 :]))
        index.append(at)
    return index
