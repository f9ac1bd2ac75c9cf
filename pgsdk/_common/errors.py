"""Every error that pgsdk raises. Each is also what torch's callers catch in its place."""

from collections.abc import Iterable

from torch.distributed import DistBackendError, DistError, DistNetworkError, DistStoreError


class Error(DistError, RuntimeError):
    """Base of all pgsdk errors. `ranks` holds the ranks at fault, if any are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(ranks)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.ranks), self.__dict__


class UsageError(Error, ValueError):
    """A call's own arguments are wrong, or it refused an object. The group is still usable."""


class PrefixInUseError(Error, DistStoreError):
    """Another group holds this prefix of the store."""


class RendezvousError(Error, DistNetworkError):
    """The ranks could not form a group."""


class MismatchError(Error, DistBackendError):
    """The ranks disagree about an operation. Its outputs were not written."""


class PeerError(Error, DistBackendError, DistNetworkError):
    """A peer died, left, or broke the protocol."""


class DeadlineError(Error, TimeoutError, DistBackendError, DistStoreError):
    """A call ran out of time."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        # torch has no class for a timeout, so its callers look for the word.
        named = "timeout" in message
        super().__init__(message if named else f"{message} The timeout has run out.", ranks)


class AbortedError(Error, DistBackendError):
    """A rank called `abort`, `shrink` or `reconfigure`, or left a `Join` with an exception."""


class ClosedError(Error, DistBackendError, DistNetworkError):
    """The group or store was used after `close()`."""


class StoreError(Error, DistStoreError, DistNetworkError):
    """The store is unreachable, or refused a request."""


class UnevenInputsError(Error):
    """`ranks` ran out of inputs before the others, in a Join with `throw_on_early_termination`."""
