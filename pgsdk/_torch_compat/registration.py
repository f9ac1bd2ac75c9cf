"""pgsdk as a backend of `torch.distributed.init_process_group`."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from pgsdk._backends.api import Choice
from pgsdk._common.deadline import MAX_SECONDS
from pgsdk._rendezvous.launchers import as_launched
from pgsdk._settings import Settings
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.torch_private import groups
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
    """
    specs = Settings.check(backend, 1, secret, options).backend

    def create(request: Any, _pg_options: object) -> object:
        # The options are for NCCL. Gloo ignores them too.
        prefix = _prefix(request.group_id, request.global_ranks_in_group)
        group = ProcessGroup(
            as_launched(PrefixStore(prefix, request.store)),
            request.group_rank,
            request.group_size,
            backend=backend,
            timeout=request.timeout or MAX_SECONDS,  # To torch, zero means none.
            secret=secret,
            options=options,
        )
        if group._settings.patches_torch:
            patches.install(Need.GROUP_IS_DEFAULT)
        prepared = groups.group_being_made()
        if prepared is None or prepared[1] == {"pgsdk"}:
            return group
        # Given a whole group, torch would use it instead of its own, and drop the other backends.
        groups.default_to_plug_in(prepared[0])
        return group._as_backend()

    devices = [spec.device for spec in specs]
    dist.Backend.register_backend("pgsdk", create, extended_api=True, devices=devices)


def _prefix(group_id: str, ranks: Sequence[int]) -> str:
    """Each process counts its own groups, so ones with other members may have the same id."""
    members = ",".join(map(str, ranks))
    if len(ranks) > _RANKS_NAMED:
        digest = hashlib.blake2b(members.encode(), digest_size=8).hexdigest()
        members = f"{ranks[0]},{ranks[1]},...,{ranks[-1]} #{digest}"
    return f"torch group {group_id}" + (f" [{members}]" if ranks else "")
