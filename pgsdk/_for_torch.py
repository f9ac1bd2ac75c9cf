"""pgsdk as a backend of `torch.distributed.init_process_group`."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from pgsdk._backends.api import Choice
from pgsdk._errors import UsageError
from pgsdk._group import ProcessGroup
from pgsdk._settings import Settings
from pgsdk.stores import PrefixStore


def register_with_torch(
    *,
    backend: Choice = "native",
    secret: str | bytes | None = None,
    options: Mapping[str, object] | None = None,
) -> None:
    """Lets `init_process_group("pgsdk")` make a `ProcessGroup`, and `new_group` too.

    They are made with these arguments. Calling it again sets those of later groups.
    """
    routes = Settings.check(backend, 1, secret, options).backend

    def create(made: Any, pg_options: object) -> ProcessGroup:
        if pg_options is not None:
            raise UsageError("pgsdk takes no pg_options. Pass options to register_with_torch().")
        return ProcessGroup(
            PrefixStore(f"torch group {made.group_id}", made.store),
            made.group_rank,
            made.group_size,
            backend=backend,
            timeout=made.timeout,
            secret=secret,
            options=options,
        )

    devices = [route.device for route in routes]
    dist.Backend.register_backend("pgsdk", create, extended_api=True, devices=devices)
