"""Extends torch's `_World`, the object that holds its default group and its tables of groups."""

import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pgsdk._torch_compat.torch_private.groups import group_named
from pgsdk._torch_compat.torch_private.patching import Undo

_c10d: Any = dist.distributed_c10d


class WorldView(NamedTuple):
    """The callbacks that answer for our groups. `owns` says whether an object is one of them."""

    default_group: Callable[[dist.ProcessGroup | None], dist.ProcessGroup | None]  # given torch's
    after_reset: Callable[[], None]  # `destroy_process_group` has emptied the registry of names
    owns: Callable[[object], bool]
    backend: Callable[[str], str]  # what to call the backend of that name, of any group
    ranks: Callable[[Any], Iterable[int]]


class _Table(MutableMapping[Any, Any]):
    """One of torch's tables, plus entries for our groups. Those are computed on each lookup, and
    are not listed, so the table keeps no group alive."""

    def __init__(
        self, real: dict[Any, Any], owns: Callable[[Any], bool], entry: Any, amend: Any
    ) -> None:
        self._real, self._owns, self._entry, self._amend = real, owns, entry, amend

    def __getitem__(self, key: Any) -> Any:
        value = self._entry(key) if key not in self._real and self._owns(key) else self._real[key]
        return self._amend(*value) if self._amend else value

    def __contains__(self, key: object) -> bool:
        return key in self._real or self._owns(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._real[key] = value

    def __delitem__(self, key: Any) -> None:
        if key in self._real or not self._owns(key):
            del self._real[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def copy(self) -> dict[Any, Any]:
        return self._real.copy()


@functools.cache
def _extended_class(base: Any, view: WorldView) -> type:
    def table(
        name: str, entry: Callable[[Any], object], owns: Any = view.owns, amend: Any = None
    ) -> property:
        inherited = getattr(base, name).fget

        def get(world: object) -> object:
            # torch.compile can trace the plain dict, and must go on doing so for torch's groups.
            if torch.compiler.is_dynamo_compiling():
                return inherited(world)
            return _Table(inherited(world), owns, entry, amend)

        return getattr(base, name).getter(get)  # type: ignore[no-any-return]

    def tagged(tag: str) -> list[dist.ProcessGroup]:
        group = group_named(tag.removeprefix("ptd:"))
        return [group] if group is not None and view.owns(group) else []

    def backends(group: Any) -> str:
        return ",".join(f"{device.type}:pgsdk" for device in group._device_types)

    def set_count(self: object, count: int) -> None:
        base.group_count.fset(self, count)
        if count == 0:
            view.after_reset()

    members = {
        "default_pg": base.default_pg.getter(
            lambda world: view.default_group(base.default_pg.fget(world))
        ),
        "group_count": base.group_count.setter(set_count),
        "pg_map": table(
            "pg_map",
            lambda group: ("pgsdk", group.get_group_store()),
            amend=lambda backend, store: (view.backend(backend), store),
        ),
        "pg_names": table("pg_names", lambda group: group.group_name),
        "pg_backend_config": table("pg_backend_config", backends),
        "pg_group_ranks": table(
            "pg_group_ranks", lambda group: {outer: n for n, outer in enumerate(view.ranks(group))}
        ),
        "pg_to_tag": table("pg_to_tag", lambda group: f"ptd:{group.group_name}"),
        "tags_to_pg": table("tags_to_pg", tagged, lambda tag: bool(tagged(tag))),
    }
    return type("_World", (base,), members)


def extend_world(view: WorldView) -> Undo:
    # Other modules import the object by name, so it stays the same and only its class changes.
    world = _c10d._world
    before: Any = type(world)
    world.__class__ = ours = _extended_class(before, view)

    def undo() -> None:
        if type(world) is ours:  # Otherwise someone else's class stays, and ours has no groups.
            world.__class__ = before

    return undo
