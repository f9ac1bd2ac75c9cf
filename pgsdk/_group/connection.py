"""A group's links and their core, won in a rendezvous or derived from a parent."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from pgsdk._common.closing import close_wholly
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import Error, RendezvousError
from pgsdk._common.text import printable
from pgsdk._common.threads import explain
from pgsdk._group.progress import Progress
from pgsdk._native import Communicator, GroupBootstrap
from pgsdk._rendezvous import join_group
from pgsdk._rendezvous.membership import Membership
from pgsdk._settings import Settings
from pgsdk.stores._introspect import prefix_name


@dataclass(frozen=True, eq=False)
class Family:
    """What a root group passes on to all its subgroups."""

    store: dist.Store
    address: str
    crowded: bool


class Connection:
    """It outlasts a `shrink`, while a `reconfigure` replaces it."""

    def __init__(
        self,
        store: dist.Store,
        name: str,
        unique_id: str,
        family: Family,
        mesh: GroupBootstrap,
        communicator: Communicator,
        membership: Membership | None = None,
    ) -> None:
        self.store = store
        self.name = name
        self.unique_id = unique_id  # that of its first membership
        self.family = family
        self.address = family.address
        self.communicator = communicator
        self.membership = membership  # A subgroup holds no claim in the store.
        self.released = False
        self._mesh = mesh
        self._claiming = threading.RLock()

    @classmethod
    def join(
        cls, store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
    ) -> "Connection":
        name = printable(prefix_name(store)) or "unnamed"
        place, communicator = None, None
        try:
            with making(name):
                place = join_group(store, rank, size, settings, deadline)
                family = Family(store, place.presence.member.address, place.crowded)
                communicator = place.mesh.start(name, family.crowded, settings.heartbeat_timeout)
            return cls(store, name, place.nonce, family, place.mesh, communicator, place)
        except BaseException:
            if communicator is not None:
                communicator.close(0)
            if place is not None:
                place.release()
            raise

    def derive(
        self, progress: Progress, name: str, unique_id: str, seats: list[int], settings: Settings
    ) -> "Connection":
        """A subgroup's. It waits for no peer, and makes no store call."""
        family = self.family
        # torch's class, which costs far less to make than ours, and takes a closed store too.
        store = dist.PrefixStore(f"pgsdk.subgroup.{unique_id}", family.store)
        mesh = progress.once("mesh", self._mesh.derive, bytes.fromhex(unique_id), seats)
        communicator = progress.once(
            "communicator", mesh.start, name, family.crowded, settings.heartbeat_timeout
        )
        return Connection(store, name, unique_id, family, mesh, communicator)

    def renew_claim(self, seats: Sequence[int]) -> None:
        """Makes the prefix that of the survivors in `seats` alone."""
        with self._claiming:
            if self.membership is not None:
                self.membership.keep(seats)

    def release(self) -> None:
        with self._claiming:
            if self.membership is None:
                self._mesh.close()
            else:
                self.membership.release()
            self.released = True

    def close(self, patience: float | None) -> None:
        """Pending work is aborted after `patience` seconds, or else runs to its own deadline."""
        close_wholly([lambda _: self.release(), self.communicator.close], patience)


@contextlib.contextmanager
def making(name: str) -> Iterator[None]:
    """Names the group in errors. A lack of descriptors, threads or memory is a RendezvousError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if type(error) in (Error, RuntimeError, MemoryError):
            raise RendezvousError(f'group "{name}": {explain(error)}') from error
        if isinstance(error, Error):
            error.args = (f'group "{name}": {error}',)
        raise
