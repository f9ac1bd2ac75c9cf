"""One worker's view of its job, which joining, admitting and recovering all read and change."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from pgsdk._common.errors import DeadlineError
from pgsdk._elastic.admission import AdmissionServer
from pgsdk._elastic.record_keeper import RecordKeeper, log
from pgsdk._elastic.registry import JobRegistry
from pgsdk._elastic.state import State
from pgsdk._group.context import GroupContext
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Member
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk.stores import MemoryStore
from pgsdk.stores._introspect import prefix_name

T = TypeVar("T")


def lone_store(job: dist.Store) -> dist.Store:
    """Where a worker forms a group of one, which has the job's name and none of its keys."""
    name = prefix_name(job)
    return MemoryStore().prefix(name) if name else MemoryStore()


class Worker:
    def __init__(
        self, group: ProcessGroup, store: dist.Store, sizes: range, state: State, name: str | None
    ) -> None:
        self.group, self.store, self.sizes = group, store, sizes
        self.state, self.settings = state, group._settings
        self.registry = JobRegistry(store, self.settings.secret, name)
        self.members: list[Member] = []  # By rank. It is empty while this worker is not one.
        self.wants_to_leave = False  # A signal handler may set it, between any two bytecodes.
        self.finished_at: int | None = None  # The last step of a run that ended without it.
        self.job_has_run = False
        self.job_nonce: str | None = None  # That of the job in which this worker has taken steps.
        # It is set while the members decide something. If that is cut short, this worker cannot
        # know the outcome, and must join again.
        self.deciding = False
        self.faults = 0  # Failures that lost no worker, since the last commit or loss.
        self.admission_error = ""  # Why the last admission failed, as a sentence for later errors.
        self.record_due: float | None = None  # When rank 0 must next write the job's record.
        self.server: AdmissionServer | None = None  # Only rank 0 has one.
        # Earlier groups stay open for a while. A member that is still in one would otherwise take
        # its end for the death of all the others.
        self.former: list[GroupContext] = []
        self._endpoint: Endpoint | None = None
        self._keeper: RecordKeeper | None = None

    @property
    def endpoint(self) -> Endpoint:
        assert self._endpoint is not None
        return self._endpoint

    @endpoint.setter
    def endpoint(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @property
    def keeper(self) -> RecordKeeper:
        assert self._keeper is not None
        return self._keeper

    @keeper.setter
    def keeper(self, keeper: RecordKeeper) -> None:
        self._keeper = keeper

    def vote(self, vote: Callable[[], T]) -> T:
        """Begins a decision. The caller clears `deciding` once it has acted on the outcome."""
        self.deciding = True
        try:
            return vote()
        except DeadlineError:
            # Nothing has changed here. If the others did decide, the next operation shows it.
            self.deciding = False
            raise

    def go_on_with(self, members: list[Member]) -> None:
        """Ends a decision that left these members."""
        self.members = members
        self.keeper.follow(members)
        self.record_due, self.deciding = 0, False

    def settle(self) -> None:
        """Gets back to a known state after a decision was cut short."""
        if len(self.members) != 1:
            return self.drop_out("a change of the job was cut short here.")
        # The only member must stay in the job, as nobody else has the state.
        self.group.reconfigure(lone_store(self.store), 0, 1)
        self.go_on_with(self.members)

    def drop_out(self, cause: object) -> None:
        """Leaves the job, and makes the group one of this worker alone. With no `cause`, it
        leaves by its own choice."""
        self.deciding = True
        if self.members and cause is not None:
            log.warning("This worker is out, and must join again, after: %s", cause)
        self.leave()
        self.group.reconfigure(lone_store(self.store), 0, 1)
        self.deciding = False

    def leave(self) -> None:
        self.members, self.faults = [], 0
        self.close_former()
        self.close_server()
        for part in (self._keeper, self._endpoint):
            if part is not None:
                part.close()
        self._keeper = None

    def close(self) -> None:
        self.leave()
        self.state.close()
        endpoint, self._endpoint = self._endpoint, None
        if endpoint is not None:
            self.registry.clean_up(endpoint.member)

    def close_former(self) -> None:
        while self.former:
            self.former.pop().close(0)

    def close_server(self) -> None:
        server, self.server = self.server, None
        if server is not None:
            server.close()
