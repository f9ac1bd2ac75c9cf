"""Says which boxes of a whole a plain tensor, a DTensor or a `TensorSlice` holds."""

import functools
import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgsdk._common.errors import UsageError
from pgsdk._native.objects import is_dtensor
from pgsdk._reshard import torch_private
from pgsdk._reshard.boxes import Box, box_at, index_within
from pgsdk._reshard.torch_private import Sharding
from pgsdk._settings import checked_integer


@dataclass(frozen=True, eq=False)
class TensorSlice:
    """Tells `reshard` that `tensor` is the box at `offsets` in a whole tensor of `shape`.

    `tensor` may be any view. A set of slices stands for several boxes of the same whole.
    """

    tensor: Tensor
    offsets: Sequence[int]
    shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor) or is_dtensor(self.tensor):
            raise UsageError(f"A TensorSlice takes a plain tensor, not {_kind(self.tensor)}.")
        for name in ("offsets", "shape"):
            if not isinstance(given := getattr(self, name), Iterable):
                raise UsageError(f"{name} must have an integer for each dimension, not {given!r}.")
            numbers = tuple(checked_integer(f"each of {name}", number) for number in given)
            object.__setattr__(self, name, numbers)
        own, whole = self.tensor.shape, box_at([0] * len(self.shape), self.shape)
        alike = len(own) == len(self.offsets) == len(whole)
        if not alike or index_within(whole, box_at(self.offsets, own)) is None:
            raise UsageError(
                f"A tensor of shape {list(own)} at the offsets {list(self.offsets)} does not lie "
                f"within a whole of shape {list(self.shape)}."
            )


class Spec(NamedTuple):
    """A whole tensor. A value that is not a tensor has no dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return "a plain value" if self.dtype is None else f"{name}{list(self.shape)}"


class Slices(NamedTuple):
    """The parts of one tensor that a rank has or wants. None of them is empty."""

    spec: Spec
    parts: list[tuple[Box, Tensor]]

    def view(self, box: Box) -> Tensor:
        for held, tensor in self.parts:
            if held == box:
                return tensor
            if (index := index_within(held, box)) is not None:
                return tensor[index]
        raise LookupError(f"no part holds {box}")


def is_tensor_like(value: object) -> bool:
    if isinstance(value, Set):
        return any(isinstance(each, TensorSlice) for each in value)
    return isinstance(value, Tensor | TensorSlice)


def slices_of(value: Any) -> Slices:
    """Takes whatever `is_tensor_like`. Its errors read on from the value's name."""
    if isinstance(value, Set):
        each = [slices_of(item) for item in value if isinstance(item, TensorSlice)]
        if len(each) != len(value) or any(item.spec != each[0].spec for item in each):
            raise UsageError("is a set, which must hold only slices of one shape and dtype.")
        parts = sorted((part for item in each for part in item.parts), key=lambda part: part[0])
        return Slices(each[0].spec, parts)
    if isinstance(value, TensorSlice):
        local = _plain(value.tensor)
        parts = [(box_at(value.offsets, local.shape), local)]
    elif is_dtensor(value):
        local = _plain(torch_private.local_tensor_of(value))
        parts = _parts_of_dtensor(value, local)
    else:
        local = _plain(value)
        parts = [(tuple((0, extent) for extent in local.shape), local)]
    return Slices(Spec(tuple(value.shape), local.dtype), [p for p in parts if p[1].numel()])


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UsageError(f"is {_kind(tensor)}, which wraps its data. Pass a TensorSlice of that.")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise UsageError("has no memory, as it is a meta or a lazy tensor.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UsageError("is sparse, nested or quantized. Only dense tensors can be resharded.")
    return tensor.detach()


def _parts_of_dtensor(dtensor: Any, local: Tensor) -> list[tuple[Box, Tensor]]:
    if any(placement.is_partial() for placement in dtensor.placements):
        raise UsageError("is a DTensor with a Partial placement. Redistribute it first.")
    if (shardings := torch_private.shardings_of(dtensor)) is None:
        return []
    shape, boxes = _boxes_of_shard(tuple(dtensor.shape), shardings)
    if local.shape != shape and (local.numel() or boxes):
        raise UsageError(
            f"is a DTensor whose placements give this rank a shard of shape {list(shape)}, but it "
            f"has one of shape {list(local.shape)}. Pass a TensorSlice of that."
        )
    return [(box, local if len(boxes) == 1 else local[index]) for box, index in boxes]


@functools.lru_cache(maxsize=1024)
def _boxes_of_shard(
    shape: tuple[int, ...], shardings: tuple[Sharding, ...]
) -> tuple[tuple[int, ...], list[tuple[Box, tuple[slice, ...]]]]:
    """A shard's shape, and each of its boxes with the index of that box in the shard."""
    kept: list[Sequence[int]] = [range(extent) for extent in shape]
    for dimension, groups, chunks, position in shardings:
        each = [_chunk(_chunk(kept[dimension], groups, g), chunks, position) for g in range(groups)]
        kept[dimension] = each[0] if groups == 1 else [*itertools.chain(*each)]
    boxes = [
        (tuple(span for span, _ in runs), tuple(index for _, index in runs))
        for runs in itertools.product(*map(_runs, kept))
    ]
    return tuple(map(len, kept)), boxes


def _chunk(indices: Sequence[int], count: int, position: int) -> Sequence[int]:
    """As `torch.chunk` cuts, so the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[position * size : (position + 1) * size]


def _runs(indices: Sequence[int]) -> list[tuple[tuple[int, int], slice]]:
    """The start and stop of each run of consecutive indices, and where it lies among them."""
    count = len(indices)
    later = () if isinstance(indices, range) else range(1, count)
    edges = sorted({0, count, *(at for at in later if indices[at] != indices[at - 1] + 1)})
    return [
        ((indices[start], indices[stop - 1] + 1), slice(start, stop))
        for start, stop in itertools.pairwise(edges)
    ]
