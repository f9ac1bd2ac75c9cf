"""A group's links and its communicator, made by a rendezvous or derived from a parent group."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from pgsdk._common.closing import close_wholly
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import Error, RendezvousError
from pgsdk._common.limits import explain
from pgsdk._common.text import printable
from pgsdk._group.progress import Progress
from pgsdk._native import Communicator, GroupBootstrap, MemoryFile, Roster
from pgsdk._rendezvous import join_group
from pgsdk._rendezvous.claims import HeldClaim
from pgsdk._rendezvous.cores import Cores, cores_of
from pgsdk._rendezvous.label import UNNAMED, Label
from pgsdk._rendezvous.records import Member
from pgsdk._settings import Settings
from pgsdk._trace.job_file import add_record, create_job_file
from pgsdk.stores._introspect import prefix_name


@dataclass(frozen=True, eq=False)
class Root:
    """What a root group passes on to all its subgroups."""

    store: dist.Store
    address: str
    cores: Cores
    members: Sequence[Member]
    job_ranks: Sequence[int]

    def roster(self, name: str, root_ranks: Iterable[int]) -> Roster:
        """What the errors of a group of these members call them."""
        return Roster(name, [(r, self.job_ranks[r], self.members[r].process) for r in root_ranks])


@dataclass(eq=False, repr=False)
class GroupContext:
    """A `shrink` keeps this object, and a `reconfigure` replaces it."""

    store: dist.Store
    name: str
    unique_id: str  # That of the group's first membership.
    root: Root
    bootstrap: GroupBootstrap
    communicator: Communicator
    claim: HeldClaim | None = None  # A subgroup holds no claim in the store.
    job_file: MemoryFile | None = None
    released: bool = False
    _claiming: "threading.RLock" = field(default_factory=threading.RLock)

    @classmethod
    def join(
        cls,
        store: dist.Store,
        rank: int | None,
        size: int,
        settings: Settings,
        deadline: Deadline,
        label: Label | None = None,
    ) -> "GroupContext":
        label = label or Label(printable(prefix_name(store)) or UNNAMED.name)
        name, job_ranks = label.name, label.job_ranks or range(size)
        file, claim, communicator = None, None, None
        try:
            with making(name):
                file = create_job_file(store, settings.secret)
                claim = join_group(store, rank, size, settings, deadline, label)
                add_record(file, claim.first.encode(settings.secret))
                own = claim.endpoint.member
                root = Root(
                    store, own.address, cores_of(own, claim.members), claim.members, job_ranks
                )
                roster, silence = root.roster(name, range(size)), settings.heartbeat_timeout
                communicator = claim.bootstrap.start(roster, root.cores, silence)
            return cls(store, name, claim.nonce, root, claim.bootstrap, communicator, claim, file)
        except BaseException:
            if file is not None:
                file.close()
            if communicator is not None:
                communicator.close(0)
            if claim is not None:
                claim.release()
            raise

    def derive(
        self,
        progress: Progress,
        name: str,
        unique_id: str,
        root_ranks: list[int],
        settings: Settings,
    ) -> "GroupContext":
        """Makes a subgroup's context. It waits for no peer, and makes no store call."""
        root = self.root
        # torch's PrefixStore is far cheaper to make than ours, and accepts a closed store.
        store = dist.PrefixStore(f"pgsdk.subgroup.{unique_id}", root.store)
        bootstrap = progress.once(
            "bootstrap", self.bootstrap.derive, bytes.fromhex(unique_id), root_ranks
        )
        roster, silence = root.roster(name, root_ranks), settings.heartbeat_timeout
        communicator = progress.once("communicator", bootstrap.start, roster, root.cores, silence)
        return GroupContext(store, name, unique_id, root, bootstrap, communicator)

    def renew_claim(self, initial_ranks: Sequence[int]) -> None:
        """Rewrites the claim to list only the survivors, given by their ranks when it was made."""
        with self._claiming:
            if self.claim is not None:
                self.claim.keep(initial_ranks)

    def release(self) -> None:
        with self._claiming:
            if self.job_file is not None:
                self.job_file.close()
            if self.claim is None:
                self.bootstrap.close()
            else:
                self.claim.release()
            self.released = True

    def close(self, linger: float | None) -> None:
        """Pending work is aborted after `linger` seconds, or else runs to its own deadline."""
        close_wholly([lambda _: self.release(), self.communicator.close], linger)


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
