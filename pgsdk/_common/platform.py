"""Refuses a platform that pgsdk cannot run on, before some import fails obscurely."""

import platform
import re
import sys

_OLDEST_TORCH = (2, 11)


def _obstacle() -> str | None:
    if not sys.platform.startswith("linux"):
        way_out = "WSL 2" if sys.platform in ("win32", "cygwin") else "a Linux container"
        return f"runs only on Linux, and this is {sys.platform}. Use {way_out}."
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        return f"needs a 64-bit, little-endian Python, and this one ({platform.machine()}) is not."
    if sys.implementation.name != "cpython":
        return f"needs CPython, and this is {sys.implementation.name}."

    import torch

    if tuple(map(int, re.findall("[0-9]+", torch.__version__)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return f"needs torch {oldest} or later, and this is {torch.__version__}. Upgrade torch."
    if not torch.distributed.is_available():
        return "needs torch.distributed, which this torch lacks. Build it with USE_DISTRIBUTED=1."
    return None


if _reason := _obstacle():
    raise ImportError(f"pgsdk {_reason}", name="pgsdk")
