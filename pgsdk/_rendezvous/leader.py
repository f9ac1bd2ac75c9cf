"""The rank that wins the claim leads the rendezvous: it gathers the others and assigns the ranks.

A follower sends      The leader answers
`member`, `seen`      `claim`, the live record with all ranks, once they have all arrived
`connected`           `formed`, once all ranks have their links
anything else         `present` and `seen`, so that a follower can say who is late

`inspect` is not a follower. It sends `inspect`, and gets the label and the `members` so far.
Either side may send `error` instead, and then gives up.
"""

import contextlib
from dataclasses import replace

from pgsdk._common.errors import RendezvousError
from pgsdk._common.fields import Fields
from pgsdk._rendezvous.channel import BROKEN, Channel, ChannelServer, Message, receive, send
from pgsdk._rendezvous.claims import HeldClaim
from pgsdk._rendezvous.link_setup import LinkSetup
from pgsdk._rendezvous.participant import Participant, conflict, error_message, raise_if_error
from pgsdk._rendezvous.records import LIVE, Claim, Member


class Leader:
    def __init__(self, participant: Participant, claim: Claim) -> None:
        self._participant = participant
        self._own = participant.endpoint.member
        self._forming = claim
        self._key = claim.key(participant.secret)
        self._server = ChannelServer(participant.endpoint.manager, self._key, self._own.size)
        self._followers: dict[Channel, Member] = {}
        self._unconnected: set[Channel] | None = None  # It is None until the ranks are assigned.

    def run(self) -> HeldClaim:
        try:
            self._gather()
            return self._connect(self._assign_ranks())
        except BaseException as error:
            # The claim is released first, so that the followers find the prefix free.
            if self._participant.key.release(self._participant.claims, self._own):
                self._participant.claims.clear()
            # If this rank only timed out or was interrupted while it gathered, the followers go on
            # with a new leader until their own deadlines.
            fatal = isinstance(error, RendezvousError) or self._unconnected is not None
            if fatal and isinstance(error, OSError | RuntimeError):
                self._tell_all(error_message(error, self._own))
            else:
                self._tell_all(self._progress())
            raise
        finally:
            self._server.close()

    def _members(self) -> list[Member]:
        return [self._own, *self._followers.values()]

    def _full(self) -> bool:
        return len(self._followers) + 1 == self._own.size

    def _progress(self) -> Message:
        present = [member.rank for member in self._members()]
        return {"present": present, "seen": sorted(self._participant.seen)}

    def _arrivals(self) -> Message:
        members = [member.fields() for member in self._members()]
        return {"members": members, **self._participant.label._asdict()}

    def _tell_all(self, message: Message) -> None:
        for channel in self._followers:
            send(channel, message)

    def _gather(self) -> None:
        deadline = self._participant.deadline
        while not self._full():
            if deadline.expired():
                raise self._participant.overdue(self._progress()["present"], self._own)
            for channel in self._server.wait(deadline.next_wait()):
                if not self._full():
                    self._read(channel)

    def _read(self, channel: Channel) -> None:
        try:
            if (message := receive(channel)) is None:
                return
            if "inspect" in message:
                return send(channel, self._arrivals())
            if channel not in self._followers:
                return self._register(channel, message)
            raise_if_error(message)
            if self._unconnected is None:
                send(channel, self._progress())
            elif "connected" in message:
                self._unconnected.discard(channel)
        except BROKEN:
            self._server.drop(channel)
            member = self._followers.pop(channel, None)
            if member is not None and self._unconnected is not None:
                text = f"{member} died or gave up while the ranks connected."
                raise RendezvousError(text, member.ranks) from None

    def _register(self, channel: Channel, message: Message) -> None:
        member = Member.parse(message.get("member"))
        self._participant.seen.update(Fields(message).ranks("seen"))
        error = conflict(self._members(), member)
        self._followers[channel] = member  # It must hear of a conflict too.
        if error is not None:
            raise error

    def _assign_ranks(self) -> Claim:
        """Gives the free ranks out in order of arrival, and marks the claim as live."""
        participant, forming = self._participant, self._forming
        taken = {member.rank for member in self._members()}
        free = (rank for rank in range(self._own.size) if rank not in taken)
        ranked = [replace(m, rank=next(free)) if m.rank is None else m for m in self._members()]
        self._followers = dict(zip(self._followers, ranked[1:], strict=True))
        live = Claim(LIVE, forming.nonce, tuple(sorted(ranked, key=lambda m: m.rank or 0)))
        participant.claims.append(live)
        old, new = forming.encode(participant.secret), live.encode(participant.secret)
        if participant.key.swap(old, new, participant.deadline) != new:
            raise RendezvousError("the group's claim was changed or deleted while it formed.")
        participant.claims.remove(forming)
        # Those who came too late now look at the store again, and find the prefix in use.
        self._server.close(but=list(self._followers))
        return live

    def _connect(self, live: Claim) -> HeldClaim:
        participant, deadline = self._participant, self._participant.deadline
        self._unconnected = set(self._followers)
        # The links are set up first, so that this rank is ready when the first follower connects.
        with contextlib.closing(LinkSetup(participant.endpoint, live.members, self._key)) as links:
            self._tell_all({"claim": live.encode(participant.secret).decode()})
            while links.missing or self._unconnected:
                if deadline.expired():
                    waiting = {self._followers[channel].rank or 0 for channel in self._unconnected}
                    raise participant.unconnected(links.missing or waiting, live.members)
                for channel in links.wait(list(self._followers), deadline.next_wait()):
                    self._read(channel)
        self._tell_all({"formed": True})
        return HeldClaim(live, links.bootstrap, participant.key, participant.endpoint)
