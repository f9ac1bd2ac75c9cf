"""Every error that pgsdk raises."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Base of all pgsdk errors. `ranks` holds the ranks at fault, if any are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(ranks)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.ranks), self.__dict__


class UsageError(Error, ValueError):
    """A call's own arguments are wrong, or it refused an object. The group is still usable."""


class PrefixInUseError(Error):
    """Another group holds this prefix of the store."""


class RendezvousError(Error):
    """The ranks could not form a group."""


class MismatchError(Error):
    """The ranks disagree about an operation. Its outputs were not written."""


class PeerError(Error):
    """A peer died, left, or broke the protocol."""


class DeadlineError(Error, TimeoutError):
    """A call ran out of time."""


class AbortedError(Error):
    """A rank called `abort`, `shrink` or `reconfigure`, or left a `Join` with an exception."""


class ClosedError(Error):
    """The group or store was used after `close()`."""


class StoreError(Error):
    """The store is unreachable, or refused a request."""


class UnevenInputsError(Error):
    """`ranks` ran out of inputs before the others, in a Join with `throw_on_early_termination`."""
