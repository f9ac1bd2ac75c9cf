"""A rank that finds the prefix being claimed goes to the claimant's lobby."""

import contextlib

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error, RendezvousError
from pgsdk._common.fields import Malformed, checked, checked_list, checked_ranks
from pgsdk._common.limits import raise_if_shortage
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.attempt import Applicant, Formed, error_message, raise_if_error
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.mesh import MeshBuilder
from pgsdk._rendezvous.records import Claim
from pgsdk._rendezvous.restarts import is_superseded
from pgsdk._rendezvous.sockets import connect
from pgsdk._rendezvous.tasks import Loop

_SECONDS_TO_ANSWER = 0.5
# A lobby that is silent for this long may be an earlier run's, on a host that has vanished.
_SECONDS_TO_DOUBT = 1.0


class HostLost(Exception):
    """The lobby cannot be reached, or closed before it dealt out the ranks."""

    def __init__(self, reason: object, reached: bool) -> None:
        super().__init__(str(reason))
        self.reached = reached


class Guest:
    def __init__(self, applicant: Applicant, claim: Claim) -> None:
        self._applicant = applicant
        self._forming = claim
        self._host = claim.members[0]
        self._blamed = [] if self._host.rank is None else [self._host.rank]
        self._key = claim.key(applicant.secret)
        self._loop = Loop()
        self._channel: Channel | None = None
        self._admitted = False
        self._present: list[int | None] | None = None
        self._live: Claim | None = None
        self._formed = False

    def run(self) -> Formed:
        try:
            self._loop.spawn(self._visit())
            if self._applicant.supervised:
                self._await_admission()
            if not self._loop.run(lambda: self._live, self._applicant.deadline):
                raise self._overdue()
            return self._connect()
        finally:
            self._loop.close()
            if self._channel:
                self._channel.sock.close()

    def _await_admission(self) -> None:
        """Gives a silent lobby up once this rank may take its claim over, or another one has."""
        applicant, doubt = self._applicant, Deadline(_SECONDS_TO_DOUBT)
        record = self._forming.encode(applicant.secret)
        while not self._admitted and not applicant.deadline.expired():
            self._loop.turn(min(applicant.deadline.next_wait(), doubt.remaining()))
            if self._admitted or not doubt.expired():
                continue
            superseded = is_superseded(self._forming, applicant.presence)
            if superseded or applicant.key.read(applicant.deadline) != record:
                raise HostLost("it does not answer", reached=True)
            doubt = Deadline(_SECONDS_TO_DOUBT)

    async def _visit(self) -> None:
        applicant = self._applicant
        try:
            self._channel = Channel(await connect(self._forming.lobby))
            bid = {"member": applicant.presence.member.fields(), "seen": sorted(applicant.seen)}
            await self._channel.introduce(self._key, "lobby", bid)
            self._admitted = True
            while not self._formed:
                self._take(await self._channel.receive())
        except Error:
            raise
        except BROKEN as error:
            if isinstance(error, OSError):
                raise_if_shortage(error)
            if self._live is None:
                raise HostLost(error, self._channel is not None) from None
            raise RendezvousError(
                f"{self._host} died or gave up while the ranks connected.", self._blamed
            ) from None

    def _take(self, message: dict[str, object]) -> None:
        raise_if_error(message)
        if "present" in message:
            self._present = checked_list(message["present"])
            self._applicant.seen.update(checked_ranks(message.get("seen")))
        elif "claim" in message:
            record = checked(message["claim"], str).encode(errors="replace")
            live, _ = Claim.decode(record, self._applicant.secret)
            if self._applicant.presence.member.nonce not in (m.nonce for m in live.members):
                raise Malformed("the table of ranks lacks this one")
            self._live = live
        else:
            self._formed = True

    def _overdue(self) -> DeadlineError:
        if self._channel and self._admitted:
            self._present = None
            self._channel.send_last({"who": "is there"})
            with contextlib.suppress(HostLost):
                self._loop.run(lambda: self._present, Deadline(_SECONDS_TO_ANSWER))
            if self._present:
                return self._applicant.overdue(self._present, self._forming.lobby)
        return DeadlineError(
            f"{self._host} gathers the ranks, but did not answer at {self._forming.lobby} within "
            f"the timeout of {self._applicant.deadline.seconds:g} s. Look for a frozen process or "
            f"a firewall. {REACH_ADVICE}",
            self._blamed,
        )

    def _connect(self) -> Formed:
        assert self._live and self._channel
        deadline, presence = self._applicant.deadline, self._applicant.presence
        try:
            builder = MeshBuilder(self._loop, presence, self._live.members, self._key)
            if not self._loop.run(lambda: not builder.missing, deadline):
                raise self._applicant.unconnected(builder.missing, self._live.members)
            self._channel.send_last({"connected": True})
            if not self._loop.run(lambda: self._formed, deadline):
                raise DeadlineError(
                    f"the other ranks did not connect within the timeout of {deadline.seconds:g} s."
                )
        except (OSError, RuntimeError) as error:
            self._channel.send_last(error_message(error, presence.member))
            raise
        return Formed(self._live, builder.mesh)
