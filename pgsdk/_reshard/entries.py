"""Flattens a rank's source and target into entries with dotted names."""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pgsdk._common.errors import UsageError
from pgsdk._common.text import printable
from pgsdk._native.objects import is_plain
from pgsdk._reshard.boxes import Box
from pgsdk._reshard.slices import Slices, is_tensor_like, slices_of

# As for objects. It also stops the walk through a container that holds itself.
_MAX_DEPTH = 64


@dataclass
class Entries:
    """One side of a rank's call."""

    tensors: dict[str, Slices] = field(default_factory=dict)
    # For a source, a copy of each value that is not a tensor. For a target, its container and key.
    values: dict[str, Any] = field(default_factory=dict)

    def memory(self) -> list[Tensor]:
        return [tensor for slices in self.tensors.values() for _, tensor in slices.parts]


def read_entries(source: object, target: object) -> tuple[Entries, Entries]:
    has, wants = _flatten("source", source), _flatten("target", target)
    for name, (container, key) in has.values.items():
        if not is_plain(value := container[key]):
            raise UsageError(
                f"reshard: {printable(name)!r} of the source is a {type(value).__name__}, which "
                "is neither a tensor nor plain data."
            )
        has.values[name] = copy.deepcopy(value)
    for name, (container, _) in wants.values.items():
        if not isinstance(container, MutableMapping | list):
            raise UsageError(
                f"reshard: {printable(name)!r} of the target is in a {type(container).__name__}, "
                "where it cannot be replaced."
            )
    _drop_filled_parts(has, wants)
    return has, wants


def _flatten(side: str, state: object) -> Entries:
    if not isinstance(state, Mapping | None):
        raise UsageError(
            f"reshard: the {side} must be a state dict or None, not a {type(state).__name__}."
        )
    entries = Entries()
    for name, container, key in _leaves(state or {}, "", 0):
        try:
            if name in entries.tensors or name in entries.values:
                raise UsageError("is the name of two entries.")
            if is_tensor_like(value := container[key]):
                entries.tensors[name] = slices_of(value)
            else:
                entries.values[name] = container, key
        except UsageError as error:
            raise UsageError(f"reshard: {printable(name)!r} of the {side} {error}") from None
    return entries


def _leaves(container: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    """Enters every dict, and the lists and tuples that hold tensors."""
    for key, value in _items(container, depth):
        if isinstance(value, Mapping) or (
            isinstance(value, list | tuple) and _holds_tensors(value, depth + 1)
        ):
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", container, key


def _holds_tensors(value: object, depth: int) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(_holds_tensors(item, depth + 1) for _, item in _items(value, depth))
    return is_tensor_like(value)


def _items(container: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    if depth > _MAX_DEPTH:
        raise UsageError(f"reshard: a state dict is nested deeper than the limit of {_MAX_DEPTH}.")
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _drop_filled_parts(has: Entries, wants: Entries) -> None:
    """A part of the target needs no data if it is the source's own, or is tied to an earlier one.
    Its name stays wanted, so that a mistake in it is still reported."""
    seen = set()
    for name, (spec, parts) in wants.tensors.items():
        own = has.tensors.get(name)
        seen |= {(own.spec, _identity(*part)) for part in own.parts} if own else set()
        unfilled = []
        for part in parts:
            if (identity := (spec, _identity(*part))) not in seen:
                seen.add(identity)
                unfilled.append(part)
        parts[:] = unfilled


def _identity(box: Box, tensor: Tensor) -> object:
    return box, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
