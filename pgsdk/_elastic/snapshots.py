"""A copy of a worker's state in one buffer, and the filling of new objects from such copies."""

import copy
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._common.fields import dump_json
from pgsdk._common.text import printable
from pgsdk._elastic.parts import Part, Saved, Units, is_sharded
from pgsdk._native.objects import dtype_named
from pgsdk._reshard import boxes
from pgsdk._reshard.catalog import digest
from pgsdk._reshard.slices import Slices, TensorSlice, is_tensor_like, slices_of
from pgsdk._torch_compat.process_group import ProcessGroup

_ALIGNMENT = 64


class Snapshot(NamedTuple):
    """Some units of one worker's state. Snapshots of one step with the same key are replicas."""

    # JSON: the names of the units, and the name, shape, dtype, box and place of each piece of data.
    contents: bytes
    # What `torch.save` makes of: the names of the parts, the units with None for each tensor, and
    # the `Saved` of each tensor. It is the same on most workers.
    skeleton: bytes
    data: Tensor


def take_snapshots(parts: Sequence[Part], allocate: Callable[[int], Tensor]) -> dict[str, Snapshot]:
    """By key. What every worker has is a snapshot of its own, so that it need not travel."""
    names, shared, own = sorted(part.name for part in parts), _Packer(), _Packer()
    for part in parts:
        for unit, value in part.save().items():
            skeleton, tensors = _without_tensors(value, unit)
            alone = part.has_alone(unit) or any(map(is_sharded, tensors.values()))
            (own if alone else shared).add(unit, skeleton, tensors)
    snapshots = [each.pack(names, allocate) for each in ([shared, own] if own.units else [shared])]
    return {digest(snapshot.contents).hex(): snapshot for snapshot in snapshots}


class _Packer:
    def __init__(self) -> None:
        self.units: Units = {}
        self._saved: dict[str, tuple[Any, ...]] = {}
        self._slices: dict[str, Slices] = {}

    def add(self, unit: str, skeleton: object, tensors: dict[str, Any]) -> None:
        if unit in self.units or not self._slices.keys().isdisjoint(tensors):
            raise UsageError(f"two entries of the state have the name {unit!r}.")
        self.units[unit] = skeleton
        for name, tensor in tensors.items():
            try:
                spec, parts = slices_of(tensor)
            except UsageError as error:
                raise UsageError(f"{name!r} of the state {error}") from None
            self._slices[name] = Slices(spec, parts)
            on_cpu = all(part.is_cpu for _, part in parts)
            self._saved[name] = *spec, on_cpu, is_sharded(tensor)

    def pack(self, part_names: list[str], allocate: Callable[[int], Tensor]) -> Snapshot:
        pieces, tensors, size = [], [], 0
        for name, (spec, parts) in self._slices.items():
            for box, tensor in parts:
                pieces.append((name, spec.shape, str(spec.dtype), box, size))
                tensors.append((tensor, size))
                size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        data, skeleton = allocate(size), io.BytesIO()
        for tensor, start in tensors:
            _view(data, start, tensor.shape, tensor.dtype).copy_(tensor)
        torch.save((part_names, self.units, self._saved), skeleton)
        return Snapshot(dump_json([list(self.units), pieces]), skeleton.getvalue(), data)


def fill(group: ProcessGroup, parts: Sequence[Part], snapshots: Sequence[Snapshot]) -> None:
    """All workers call it, to load their `parts` from the `snapshots` that any of them has."""
    skeletons, saved = _gather_skeletons(group, parts, snapshots)
    target: dict[str, Any] = {}
    loads = [(part, _empty_units(part, skeletons, saved, target)) for part in parts]
    group.reshard(_source(snapshots), target).wait()
    for part, units in loads:
        part.load(units)


def told_first(group: ProcessGroup, keys: Iterable[Any]) -> set[Any]:
    """All workers call it. Returns those of `keys` that no lower rank has passed."""
    told = group.allgather_object(own := set(keys)).result()
    return own.difference(*told[: group.rank()])


def _gather_skeletons(
    group: ProcessGroup, parts: Sequence[Part], snapshots: Sequence[Snapshot]
) -> tuple[Units, dict[str, tuple[Any, ...]]]:
    """Where they differ, this worker's own count, and else those of the lowest rank."""
    own = {digest(snapshot.skeleton): snapshot.skeleton for snapshot in snapshots}
    told = group.allgather_object([own[key] for key in told_first(group, own)]).result()
    others = [skeleton for each in reversed(told) for skeleton in each]
    names, skeletons, saved = sorted(part.name for part in parts), {}, {}
    for skeleton in [each for each in others if each not in own.values()] + [*own.values()]:
        # As with objects, nothing that a peer sends is ever run.
        part_names, units, tensors = torch.load(io.BytesIO(skeleton), weights_only=True)
        if part_names != names:
            raise MismatchError(
                f"the job's state is {printable(part_names)}, but this worker's is {names}. Every "
                "worker must build the same state."
            )
        skeletons.update(units)
        saved.update(tensors)
    return skeletons, saved


def _empty_units(
    part: Part, skeletons: Units, saved: dict[str, tuple[Any, ...]], target: dict[str, Any]
) -> Units:
    """The units that `part` will load. Their tensors are yet to be filled, and go in `target`."""
    built, units = part.save(), {}
    for unit in {*built, *(each for each in part.optional_units() if each in skeletons)}:
        if unit not in skeletons:
            raise MismatchError(
                f"this worker has built {unit!r}, but the job's state has no such entry. Every "
                "worker must build the same state."
            )
        own = _without_tensors(built.get(unit), unit)[1]

        def with_room(name: str, leaf: object, unit: str = unit, own: Any = own) -> object:
            if leaf is not None or name not in saved:
                return leaf
            room = part.room_for(unit, name, Saved(*saved[name]), own.get(name))
            if 0 not in saved[name][0]:
                target[name] = room
            return room

        units[unit] = _map_leaves(skeletons[unit], unit, with_room)
    return units


def _source(snapshots: Sequence[Snapshot]) -> dict[str, set[TensorSlice]]:
    source = defaultdict[str, set[TensorSlice]](set)
    for snapshot in snapshots:
        for name, shape, dtype, box, start in json.loads(snapshot.contents)[1]:
            kind = dtype_named(dtype.removeprefix("torch."))
            tensor = _view(snapshot.data, start, boxes.extents(box), kind)
            source[name].add(TensorSlice(tensor, [offset for offset, _ in box], shape))
    return source


def _view(data: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


def _without_tensors(value: object, name: str) -> tuple[object, dict[str, Any]]:
    """A copy of `value` with None for each tensor, and those tensors by their dotted names."""
    tensors: dict[str, Any] = {}

    def taken_out(name: str, leaf: object) -> object:
        if not is_tensor_like(leaf):
            return leaf
        tensors[name] = leaf
        return None

    return _map_leaves(value, name, taken_out), tensors


def _map_leaves(value: Any, name: str, function: Callable[[str, object], object]) -> Any:
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = _map_leaves(item, f"{name}.{key}", function)
        return mapped
    if type(value) in (list, tuple):
        items = enumerate(value)
        return type(value)(_map_leaves(item, f"{name}.{key}", function) for key, item in items)
    return function(name, value)
