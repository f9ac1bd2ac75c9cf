"""What the author of a backend works with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from pgsdk._build import source_root
from pgsdk.stores import Store


@dataclass(frozen=True)
class BackendContext:
    """What a backend's factory is called with, on each rank, at the backend's first use.

    A group's collectives share one backend. Its sends from one rank to another get one more, of
    size 2, where the sender is rank 0.
    """

    #: Keys that only this backend's ranks see. They are deleted when it is closed.
    store: Store
    rank: int
    size: int
    #: In seconds.
    timeout: float
    #: The group's `options["backend"]`.
    options: Mapping[str, Any]
    #: For each rank, the one that it has in the group that this was derived from.
    parent_ranks: Sequence[int]
    #: The device type, such as "cpu".
    device: str
    #: An address of this host that the other ranks can reach.
    host: str


#: Returns a `Backend`, a backend in C++, or a `Backend` or `ProcessGroup` of c10d.
Factory: TypeAlias = Callable[[BackendContext], object]
#: What `ProcessGroup` takes as `backend`.
Choice: TypeAlias = str | Factory | Mapping[str, str | Factory]


class Backend:
    """Base class of backends written in Python. A subclass is its own factory.

    Each method blocks until this rank's part is done. One that returns `NotImplemented`, as these
    do, has sent nothing and does so on every rank: the operation is then composed from `send` and
    `recv`. An exception fails the group.

    Calls come one at a time, in the same order on every rank, with arguments that all ranks agree
    on. Tensors are contiguous and have one dimension. A list has one for each rank, and their
    lengths may differ. `op` is a name, such as "sum".
    """

    #: If true, it gets a device's tensors where they are, queues its work on the current stream,
    #: and must not write to inputs. Otherwise it gets copies of its own in host memory.
    on_device = False

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self.store = context.store
        self.rank = context.rank
        self.size = context.size

    def send(self, tensor: Tensor, dst: int) -> object:
        """The nth send to a peer meets that peer's nth recv from this rank, and may wait for it."""
        return NotImplemented

    def recv(self, tensor: Tensor, src: int) -> object:
        """Fills `tensor` from `src`'s next send to this rank."""
        return NotImplemented

    def allreduce(self, tensor: Tensor, op: str) -> object:
        """Reduces `tensor` over all ranks, in place."""
        return NotImplemented

    def broadcast(self, tensor: Tensor, root: int) -> object:
        """Copies the root's `tensor` into every other rank's."""
        return NotImplemented

    def reduce(self, tensor: Tensor, root: int, op: str) -> object:
        """Reduces every rank's `tensor` into the root's."""
        return NotImplemented

    def allgather(self, outputs: list[Tensor], input: Tensor) -> object:
        """Fills `outputs[r]` with rank r's `input`."""
        return NotImplemented

    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: str) -> object:
        """Reduces every rank's `inputs[r]` into rank r's `output`."""
        return NotImplemented

    def gather(self, outputs: list[Tensor], input: Tensor, root: int) -> object:
        """`outputs` is empty off the root."""
        return NotImplemented

    def scatter(self, output: Tensor, inputs: list[Tensor], root: int) -> object:
        """`inputs` is empty off the root."""
        return NotImplemented

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor]) -> object:
        """Sends `inputs[r]` to rank r, and fills `outputs[r]` from it."""
        return NotImplemented

    def abort(self) -> None:
        """Called once the group has failed, maybe during another call, which it should end."""

    def close(self) -> None:
        """The last call. Other ranks may still be in their last operation."""


def get_include() -> str:
    """The folder to put on a compiler's include path, for `#include <pgsdk/backend.h>`."""
    return str(source_root())
