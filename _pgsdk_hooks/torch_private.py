"""Puts a stand-in in the place of torch's `ProcessGroupGloo`.

Every Gloo group comes from that class, whether `init_process_group` and `new_group` call it or a
library does. `pgsdk` is imported only once a group is asked for, as that may build its core, and as
this runs inside `import torch`, which `import pgsdk` may have begun.
"""

import sys
import traceback
from typing import Any

import torch
import torch.distributed as dist

_REPLACEMENT = "pgsdk._torch_compat.gloo"


def replace_gloo() -> None:
    """It is idempotent. Gloo's own class stays in `torch._C`."""
    if not (dist.is_available() and dist.is_gloo_available()) or is_gloo_replaced():
        return
    stand_in = _stand_in_for(torch._C._distributed_c10d.ProcessGroupGloo)
    for module in dist, dist.distributed_c10d:
        vars(module)["ProcessGroupGloo"] = stand_in
    vars(sys.modules["torch.distributed.rendezvous"])["TCPStore"] = _open_job_store


def is_gloo_replaced() -> bool:
    return type(getattr(dist, "ProcessGroupGloo", None)).__module__ == __name__


def _stand_in_for(gloo: Any) -> type:
    """A subclass of `gloo`, so that it has the same options and static methods."""
    pybind_type: Any = type(gloo)

    class Replacing(pybind_type):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:  # A program's own subclass builds on the real Gloo.
                return super().__call__(*args, **kwargs)
            from pgsdk._torch_compat.gloo import make_replacement

            return make_replacement(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            if cls is not stand_in:
                return bool(super().__instancecheck__(value))
            ours = getattr(sys.modules.get(_REPLACEMENT), "REPLACEMENTS", ())
            return isinstance(value, (gloo, *ours))

    members = {"__module__": gloo.__module__, "__doc__": gloo.__doc__}
    stand_in: type = Replacing(gloo.__name__, (gloo,), members)
    return stand_in


def _open_job_store(*args: Any, **kwargs: Any) -> dist.Store:
    """The store of `init_process_group`, which does not wait for all ranks if pgsdk is about to.

    Otherwise rank 0 would wait for a missing rank before pgsdk knows of the job. Neither an error
    nor `inspect` could name that rank, and rank 0 itself would seem to be missing.
    """
    c10d: Any = dist.distributed_c10d
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is vars(c10d):
            backends = c10d.BackendConfig(frame.f_locals["backend"]).get_device_backend_map()
            kwargs["wait_for_workers"] = "gloo" not in backends.values()
            break
    return dist.TCPStore(*args, **kwargs)
