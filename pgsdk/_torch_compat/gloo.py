"""What a program gets for Gloo under `PGSDK_REPLACE_GLOO`. `_pgsdk_hooks` sends it here."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pgsdk._common.errors import DeadlineError
from pgsdk._settings import checked_switch
from pgsdk._torch_compat.registration import TorchMadeGroup
from pgsdk._torch_compat.torch_private import groups

# Like Gloo, it takes CUDA tensors through host memory, and never uses NCCL.
_BACKENDS = {"cpu": "native", "cuda": "native"}


class GlooReplacement(TorchMadeGroup):
    """A group that answers to Gloo's name."""

    def name(self) -> str:
        return "gloo"

    def _get_backend_name(self) -> str:
        return "gloo"

    @property
    def options(self) -> object:
        """torch takes this group for a Gloo backend as it makes it, and writes to its options."""
        return self._as_backend().options


# Instances of these pass for instances of `ProcessGroupGloo`.
REPLACEMENTS = GlooReplacement, GlooReplacement._Backend


def make_replacement(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: Any = dist.constants.default_pg_timeout,
    *,
    options: Any = None,
    enable_reconfigure: bool = False,  # Ours always can.
) -> object:
    """Takes the arguments of `ProcessGroupGloo`, whose fourth is a timeout or Gloo's options."""
    checked_switch("PGSDK_REPLACE_GLOO", default=False)
    if options is not None or not isinstance(timeout, timedelta | int | float):
        timeout = groups.timeout_in(options or timeout)
    request = groups.group_being_made()
    try:
        group = GlooReplacement(store, rank, size, timeout, request, backend=_BACKENDS)
    except DeadlineError as error:
        error.args = (f"{error}\nPGSDK_REPLACE_GLOO must be set for every rank, on every host.",)
        raise
    # A library that calls the class expects a backend, and so does torch in a mix of backends.
    return group if request and request.backends == {"gloo"} else group._as_backend()
