"""The rank that wins the claim gathers the others in its lobby, and deals out the ranks."""

import contextlib
from typing import Any

from pgsdk._common.errors import Error, RendezvousError
from pgsdk._common.fields import checked_ranks
from pgsdk._rendezvous.attempt import Applicant, Formed, error_message, raise_if_error
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.mesh import MeshBuilder
from pgsdk._rendezvous.records import LIVE, Claim, Member
from pgsdk._rendezvous.sockets import Socket, serve
from pgsdk._rendezvous.tasks import Loop


class Host:
    def __init__(self, applicant: Applicant, claim: Claim, lobby: Socket) -> None:
        self._applicant = applicant
        self._own = applicant.presence.member
        self._forming = claim
        self._key = claim.key(applicant.secret)
        self._lobby = lobby
        self._loop = Loop()
        self._guests: dict[Channel, Member] = {}
        self._unconnected: set[Channel] | None = None  # None until the ranks are dealt out

    def run(self) -> Formed:
        try:
            self._gather()
            return self._connect(self._deal())
        except BaseException as error:
            # Released first, so that the guests find the prefix free.
            if self._applicant.key.release(self._applicant.claims, self._own):
                self._applicant.claims.clear()
            # A guest has its own deadline, and goes on with a new host until then.
            told = isinstance(error, RendezvousError) or self._unconnected is not None
            last = self._roster()
            if told and isinstance(error, OSError | RuntimeError):
                last = error_message(error, self._own)
            for channel in self._guests:
                channel.send_last(last)
            raise
        finally:
            self._loop.close()
            for channel in self._guests:
                channel.sock.close()

    def _members(self) -> list[Member]:
        return [self._own, *self._guests.values()]

    def _full(self) -> bool:
        return len(self._guests) + 1 == self._own.size

    def _roster(self) -> dict[str, Any]:
        present = [member.rank for member in self._members()]
        return {"present": present, "seen": sorted(self._applicant.seen)}

    def _gather(self) -> None:
        door = serve(self._loop, self._lobby, self._own.size, self._admit)
        self._loop.spawn(door)
        if not self._loop.run(self._full, self._applicant.deadline):
            present = [member.rank for member in self._members()]
            raise self._applicant.overdue(present, self._forming.lobby)
        self._loop.cancel(door)

    async def _admit(self, sock: Socket) -> None:
        channel = Channel(sock)
        try:
            message = await channel.admit(self._key, "lobby")
            member = Member.parse(message.get("member"))
            self._applicant.seen.update(checked_ranks(message.get("seen")))
        except BROKEN:
            return sock.close()
        conflict = _conflict(self._members(), member)
        self._guests[channel] = member
        if conflict:
            raise conflict
        self._loop.spawn(self._attend(channel))

    async def _attend(self, channel: Channel) -> None:
        try:
            while True:
                message = await channel.receive()
                raise_if_error(message)
                if self._unconnected is None:
                    await channel.send(self._roster())
                elif "connected" in message:
                    self._unconnected.discard(channel)
        except Error:  # A guest's DeadlineError is an OSError too.
            raise
        except BROKEN:
            channel.sock.close()
        member = self._guests.pop(channel)
        if self._unconnected is not None:
            ranks = [] if member.rank is None else [member.rank]
            raise RendezvousError(f"{member} died or gave up while the ranks connected.", ranks)

    def _deal(self) -> Claim:
        """Gives the free ranks out in order of arrival, and marks the claim as live."""
        taken = {member.rank for member in self._members()}
        free = (rank for rank in range(self._own.size) if rank not in taken)
        dealt = [m.with_rank(next(free)) if m.rank is None else m for m in self._members()]
        self._guests = dict(zip(self._guests, dealt[1:], strict=True))
        forming, secret = self._forming, self._applicant.secret
        live = Claim(LIVE, forming.nonce, tuple(sorted(dealt, key=lambda m: m.rank or 0)))
        self._applicant.claims.append(live)
        record = live.encode(secret)
        held = self._applicant.key.swap(forming.encode(secret), record, self._applicant.deadline)
        if held != record:
            raise RendezvousError("the group's claim was changed or deleted while it formed.")
        self._applicant.claims.remove(forming)
        self._lobby.close()
        return live

    def _connect(self, live: Claim) -> Formed:
        self._unconnected = unconnected = set(self._guests)
        table = {"claim": live.encode(self._applicant.secret).decode()}
        for channel in self._guests:
            self._loop.spawn(_send_if_alive(channel, table))
        builder = MeshBuilder(self._loop, self._applicant.presence, live.members, self._key)
        deadline = self._applicant.deadline
        if not self._loop.run(lambda: not builder.missing and not unconnected, deadline):
            waiting = {self._guests[channel].rank or 0 for channel in unconnected}
            raise self._applicant.unconnected(builder.missing or waiting, live.members)
        for channel in self._guests:
            channel.send_last({"formed": True})
        return Formed(live, builder.mesh)


async def _send_if_alive(channel: Channel, message: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # The task that reads the channel reports its end.
        await channel.send(message)


def _conflict(members: list[Member], new: Member) -> RendezvousError | None:
    def quarrel(old: Member, what: str, detail: str, advice: str) -> RendezvousError:
        sides = [f"  {member}{detail.format(member)}\n" for member in (old, new)]
        ranks = sorted({member.rank for member in (old, new) if member.rank is not None})
        return RendezvousError(f"{what}.\n{''.join(sides)}{advice}", ranks)

    first = members[0]
    if new.protocol != first.protocol:
        advice = "Install the same version of pgsdk everywhere."
        return quarrel(first, "the ranks differ in protocol", ": version {0.protocol}", advice)
    if new.size != first.size:
        return quarrel(first, "the ranks differ in size", "", "Every rank must pass the same size.")
    if new.backend != first.backend:
        advice = "Every rank must pass the same backend."
        return quarrel(first, "the ranks differ in backend", ": {0.backend}", advice)
    for old in members:
        if new.rank is not None and old.rank == new.rank:
            advice = "Give each process its own rank, and each job its own prefix."
            return quarrel(old, f"two processes claim rank {new.rank}", "", advice)
    return None
