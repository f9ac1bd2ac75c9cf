"""Process groups for PyTorch as plain objects, with no global world."""

from pgsdk._errors import (
    AbortedError,
    ClosedError,
    DeadlineError,
    Error,
    MismatchError,
    PeerError,
    PrefixInUseError,
    RendezvousError,
    StoreError,
    UsageError,
)

__all__ = [
    "AbortedError",
    "ClosedError",
    "DeadlineError",
    "Error",
    "MismatchError",
    "PeerError",
    "PrefixInUseError",
    "RendezvousError",
    "StoreError",
    "UsageError",
]
