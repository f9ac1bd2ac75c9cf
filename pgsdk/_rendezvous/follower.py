"""A rank that finds a forming claim follows the rank that wrote it. `leader` has the messages."""

import contextlib

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, RendezvousError
from pgsdk._common.fields import Fields, Malformed
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.channel import BROKEN, Message, connect, receive, send, wait
from pgsdk._rendezvous.claims import HeldClaim
from pgsdk._rendezvous.link_setup import LinkSetup
from pgsdk._rendezvous.participant import Participant, error_message, raise_if_error
from pgsdk._rendezvous.records import Claim
from pgsdk._rendezvous.restarts import is_superseded

# After its deadline, a follower waits this long for the leader to say who is late.
_SECONDS_TO_ANSWER = 0.5
# A leader that is silent for this long may be an earlier run's, on a host that has vanished.
_SECONDS_TO_DOUBT = 1.0


class LeaderLost(Exception):
    """The leader cannot be reached, or hung up before it assigned the ranks."""

    def __init__(self, reason: object, reached: bool) -> None:
        super().__init__(str(reason))
        self.reached = reached


class Follower:
    def __init__(self, participant: Participant, claim: Claim) -> None:
        self._participant = participant
        self._own = participant.endpoint.member
        self._forming = claim
        self._leader = claim.members[0]
        self._key = claim.key(participant.secret)
        self._channel = connect(self._leader, self._key)
        self._present: list[int | None] | None = None
        self._live: Claim | None = None
        self._formed = False

    def run(self) -> HeldClaim:
        if self._forming.lobby_port:
            raise LeaderLost("it has an older version of pgsdk", reached=False)
        with contextlib.closing(self._channel):
            seen = sorted(self._participant.seen)
            send(self._channel, {"member": self._own.fields(), "seen": seen})
            if self._participant.supervised:
                self._await_handshake()
            while self._live is None:
                if self._participant.deadline.expired():
                    raise self._overdue()
                self._read(self._participant.deadline.next_wait())
            try:
                return self._connect(self._live)
            except (OSError, RuntimeError) as error:
                send(self._channel, error_message(error, self._own))
                raise

    def _await_handshake(self) -> None:
        """Gives a silent leader up once this rank may take its claim over, or another one has."""
        participant, deadline = self._participant, self._participant.deadline
        record, doubt = self._forming.encode(participant.secret), Deadline(_SECONDS_TO_DOUBT)
        while not self._channel.authenticated() and not deadline.expired():
            if doubt.expired():
                superseded = is_superseded(self._forming, participant.endpoint)
                if superseded or participant.key.read(deadline) != record:
                    raise LeaderLost("it does not answer", reached=True)
                doubt = Deadline(_SECONDS_TO_DOUBT)
            self._read(min(deadline.next_wait(), doubt.remaining()))

    def _read(self, seconds: float) -> None:
        wait([self._channel], seconds)
        try:
            if (message := receive(self._channel)) is not None:
                self._take(message)
        except BROKEN as error:
            if self._live is None:
                raise LeaderLost(error, reached=bool(self._channel.address())) from None
            text = f"{self._leader} died or gave up while the ranks connected."
            raise RendezvousError(text, self._leader.ranks) from None

    def _take(self, message: Message) -> None:
        raise_if_error(message)
        fields = Fields(message)
        if "present" in fields:
            self._present = [rank for _, rank in fields.items("present")]
            self._participant.seen.update(fields.ranks("seen"))
        elif "claim" in fields:
            record = fields.get("claim", str).encode(errors="replace")
            live, _ = Claim.decode(record, self._participant.secret)
            if self._own.nonce not in (member.nonce for member in live.members):
                raise Malformed("the table of ranks lacks this one")
            self._live = live
        else:
            self._formed = True

    def _overdue(self) -> DeadlineError:
        if self._channel.authenticated():
            self._present, patience = None, Deadline(_SECONDS_TO_ANSWER)
            send(self._channel, {"who": "is present"})
            with contextlib.suppress(LeaderLost):
                while not self._present and not patience.expired():
                    self._read(patience.remaining())
            if self._present:
                return self._participant.overdue(self._present, self._leader)
        return DeadlineError(
            f"{self._leader} gathers the ranks, but did not answer at {self._leader.where} within "
            f"the timeout of {self._participant.deadline.seconds:g} s. Look for a frozen process "
            f"or a firewall. {REACH_ADVICE}",
            self._leader.ranks,
        )

    def _connect(self, live: Claim) -> HeldClaim:
        participant, deadline = self._participant, self._participant.deadline
        with contextlib.closing(LinkSetup(participant.endpoint, live.members, self._key)) as links:
            while links.missing:
                if deadline.expired():
                    raise participant.unconnected(links.missing, live.members)
                if links.wait([self._channel], deadline.next_wait()):
                    self._read(0)
        send(self._channel, {"connected": True})
        while not self._formed:
            if deadline.expired():
                raise DeadlineError(
                    f"the other ranks did not connect within the timeout of {deadline.seconds:g} s."
                )
            self._read(deadline.next_wait())
        return HeldClaim(live, links.bootstrap, participant.key, participant.endpoint)
