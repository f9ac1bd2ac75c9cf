"""pgsdk as a backend of `torch.distributed.init_process_group`."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from pgsdk._backends.api import Choice
from pgsdk._common.deadline import MAX_SECONDS, Timeout
from pgsdk._common.errors import Error
from pgsdk._common.text import printable
from pgsdk._native import Roster
from pgsdk._rendezvous.label import Label
from pgsdk._rendezvous.launchers import as_launched
from pgsdk._settings import Settings
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.torch_private import groups
from pgsdk._torch_compat.torch_private.groups import GroupRequest
from pgsdk.stores import PrefixStore

_RANKS_NAMED = 8


def register_with_torch(
    *,
    backend: Choice = "native",
    secret: str | bytes | None = None,
    options: Mapping[str, object] | None = None,
) -> None:
    """Lets `init_process_group("pgsdk")` make a `ProcessGroup`, and `new_group` too.

    They are made with these arguments. Calling it again sets those of later groups. In a mix
    such as "cpu:pgsdk,cuda:nccl", the group is torch's own, with pgsdk as one of its backends.
    torch 2.14 calls it by itself, with no arguments, if the program has not.
    """
    specs = Settings.check(backend, 1, secret, options).backend

    def create(given: Any, _pg_options: object) -> object:
        # The options are for NCCL. Gloo ignores them too.
        request = groups.group_being_made()
        place = given.store, given.group_rank, given.group_size
        group = TorchMadeGroup(
            *place, given.timeout, request, backend=backend, secret=secret, options=options
        )
        if request is None or request.backends == {"pgsdk"}:
            return group
        # Given a whole group, torch would use it instead of its own, and drop the other backends.
        groups.default_to_plug_in(request.prepared)
        return group._as_backend()

    devices = [spec.device for spec in specs]
    dist.Backend.register_backend("pgsdk", create, extended_api=True, devices=devices)


class TorchMadeGroup(ProcessGroup):
    """A group that torch asks for. Its errors use torch's `group_desc` and global ranks.

    `request` is None if a library makes the group without `init_process_group` or `new_group`.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Timeout,
        request: GroupRequest | None,
        **settings: Any,
    ) -> None:
        prefix = _prefix(request.id, request.global_ranks) if request else "torch group"
        if request is not None:
            name = printable(request.description or prefix)
            self._label = Label(name, request.global_ranks or None)
        try:
            super().__init__(
                as_launched(PrefixStore(prefix, store)),
                rank,
                size,
                timeout=timeout or MAX_SECONDS,  # To torch, zero means none.
                **settings,
            )
        except Error as error:
            if request is not None:
                error.args = (f"{error}{_legend(request.global_ranks, error.ranks)}",)
            raise
        if self._settings.patches_torch:
            patches.install(Need.GROUP_IS_DEFAULT)


def _prefix(group_id: str, ranks: Sequence[int]) -> str:
    """Each process counts its own groups, so ones with other members may have the same id."""
    members = ",".join(map(str, ranks))
    if len(ranks) > _RANKS_NAMED:
        digest = hashlib.blake2b(members.encode(), digest_size=8).hexdigest()
        members = f"{ranks[0]},{ranks[1]},...,{ranks[-1]} #{digest}"
    return f"torch group {group_id}" + (f" [{members}]" if ranks else "")


def _legend(global_ranks: Sequence[int], blamed: Sequence[int]) -> str:
    """For a group that has failed to form. The default group knows its processes, if it is ours."""
    world = groups.torch_default_group()
    members = world._membership.context.root.members if isinstance(world, ProcessGroup) else ()
    known = {member.rank: member.process for member in members}
    rows = [(rank, outer, known.get(outer, "")) for rank, outer in enumerate(global_ranks)]
    return Roster("", rows).legend(blamed)
