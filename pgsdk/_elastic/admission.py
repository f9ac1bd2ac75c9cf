"""How newcomers get into a running job.

A newcomer opens a channel to rank 0 and waits. Rank 0 looks at its channels between steps, so a
step makes no store call, and a newcomer's death shows as the end of its channel.

Once rank 0 has invited them, newcomers and members form a second group beside the first, and the
state is sent over it. The members then agree, in the first group, whether to move to the second. A
newcomer becomes a member only once a barrier in the second group has shown that all of them did.
Until then it leaves at any failure, and never votes.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    PeerError,
    PrefixInUseError,
    RendezvousError,
    StoreError,
)
from pgsdk._common.fields import dump_json, load_json
from pgsdk._group.context import GroupContext
from pgsdk._native import Group, Session
from pgsdk._rendezvous.channel import (
    BROKEN,
    Channel,
    ChannelServer,
    Message,
    connect,
    receive,
    send,
    wait,
)
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Member
from pgsdk._settings import Settings

# The errors that the loss of a worker can cause. Any other is a mistake, and is raised.
LOSSES = (PeerError, DeadlineError, AbortedError)
# After one of these, the job goes on and the newcomer tries again.
FAILED_ADMISSION = (*LOSSES, RendezvousError, PrefixInUseError, StoreError)

# The pause of a worker that has nothing to do but wait for another.
IDLE_SECONDS = 0.05

_EXPECTED_AT_ONCE = 256
# How often a waiting newcomer checks that it is still waiting at the right worker.
_RECHECK_SECONDS = 0.2
_MEMBER_BYTES = 4096


class AdmissionServer:
    """Rank 0's end of the newcomers' channels."""

    def __init__(self, endpoint: Endpoint, key: bytes) -> None:
        self._server = ChannelServer(endpoint.manager, key, _EXPECTED_AT_ONCE)
        self._waiting: dict[Channel, Member] = {}

    def waiting(self, seconds: float = 0) -> list[Member]:
        """The newcomers, in order of arrival. It waits up to `seconds` for a change."""
        for channel in self._server.wait(seconds):
            try:
                if (message := receive(channel)) is not None:
                    self._waiting[channel] = Member.parse(message.get("member"))
            except BROKEN:
                self._drop(channel)
        return list(self._waiting.values())

    def invite(self, newcomer: Member, invitation: Message) -> None:
        for channel in self._channels_of([newcomer]):
            send(channel, invitation)

    def dismiss(self, newcomers: list[Member]) -> None:
        for channel in self._channels_of(newcomers):
            self._drop(channel)

    def close(self) -> None:
        self._server.close()

    def _channels_of(self, newcomers: list[Member]) -> list[Channel]:
        return [channel for channel, member in self._waiting.items() if member in newcomers]

    def _drop(self, channel: Channel) -> None:
        self._waiting.pop(channel, None)
        self._server.drop(channel)


class AdmissionClient:
    """A newcomer's channel to rank 0."""

    def __init__(self, own: Member, leader: Member, key: bytes) -> None:
        self._channel = connect(leader, key)
        self._invitation: Message | None = None
        send(self._channel, {"member": own.fields()})

    def await_invitation(self, keep_waiting: Callable[[], bool]) -> Message | None:
        """Returns None once the channel has ended, or `keep_waiting` says no."""
        recheck = Deadline(_RECHECK_SECONDS)
        while not self.ended() and self._invitation is None:
            if recheck.expired():
                if not keep_waiting():
                    break
                recheck = Deadline(_RECHECK_SECONDS)
            wait([self._channel], recheck.remaining())
        return self._invitation

    def ended(self) -> bool:
        try:
            self._invitation = receive(self._channel) or self._invitation
        except BROKEN:
            return True
        return False

    def close(self) -> None:
        self._channel.close()


def form_second_group(
    store: dist.Store, rank: int, size: int, settings: Settings, check: Callable[[], None]
) -> tuple[GroupContext, Group]:
    """`check` is called while it waits, and may raise. The group keeps no claim in the store."""
    silence = settings.heartbeat_timeout or settings.timeout
    context = None
    try:
        try:
            context = GroupContext.join(store, rank, size, settings, Deadline(2 * silence, check))
        finally:
            ClaimKey(store, settings.secret).delete()
        assert context.claim is not None
        context.claim.disown_prefix()
        session = Session(context.communicator, settings.timeout, None)
        return context, Group(store, session, lambda name, arguments: None)
    except BaseException:
        if context is not None:
            context.close(0)
        raise


def exchange_members(group: Group, member: Member) -> list[Member]:
    """Each rank's `member`, by rank."""
    own = dump_json(member.fields()).ljust(_MEMBER_BYTES)
    everyone = bytearray(_MEMBER_BYTES * group.size())
    wide, narrow = (torch.frombuffer(b, dtype=torch.uint8) for b in (everyone, bytearray(own)))
    group.allgather(wide, narrow).wait()
    starts = range(0, len(everyone), _MEMBER_BYTES)
    return [Member.parse(load_json(bytes(everyone[i : i + _MEMBER_BYTES]))) for i in starts]
