"""The last stage of a rendezvous: each rank waits until the core has linked it to its partners."""

from collections.abc import Sequence

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import RendezvousError
from pgsdk._common.limits import shortage
from pgsdk._native import GroupBootstrap
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.channel import BROKEN, Channel, connect, receive, wait
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Member

_TRIALS_AT_ONCE = 16
# A peer that gives up stops listening too. Its reason comes through the leader, a little later.
_SECONDS_TO_HEAR_WHY = 1.0


class LinkSetup:
    """Call `wait` until no rank is `missing`, and then take `bootstrap`.

    Where a host has offered several addresses, a trial connection to one of its ranks first shows
    which of them works.
    """

    def __init__(self, endpoint: Endpoint, members: Sequence[Member], key: bytes) -> None:
        self._endpoint, self._members, self._key = endpoint, members, key
        self._rank = [member.nonce for member in members].index(endpoint.member.nonce)
        in_doubt = {
            member.addresses: rank
            for rank, member in enumerate(members)
            if member.others and not endpoint.is_local(member)
        }
        self.missing = set(in_doubt.values())
        self._untried = list(self.missing)
        self._trials: dict[Channel, int] = {}
        self._reachable: dict[tuple[str, ...], str] = {}
        self._root: GroupBootstrap | None = None
        self._failure: tuple[RendezvousError, Deadline] | None = None
        self._advance()

    @property
    def bootstrap(self) -> GroupBootstrap:
        assert self._root is not None
        return self._root

    def wait(self, channels: Sequence[Channel], seconds: float) -> list[Channel]:
        """Waits for the links and for `channels`, and returns those that may have a message."""
        if self._failure is not None:
            error, grace = self._failure
            if grace.expired():
                raise error
            return wait(channels, min(seconds, grace.remaining()))
        event_fd = -1 if self._root is None else self._root.event_fd()
        ready = wait([*channels, *self._trials], seconds, event_fd)
        ready = [channel for channel in ready if channel not in self._trials]
        self._advance()
        return ready

    def close(self) -> None:
        for trial in self._trials:
            trial.close()

    def _advance(self) -> None:
        if self._root is None:
            self._try_addresses()
            if self.missing:
                return
            self._root = self._endpoint.make_root(
                self._members, self._reachable, self._rank, self._key
            )
        errors = dict(self._root.missing())
        self.missing = set(errors)
        for peer, error in errors.items():
            if error:
                return self._fail(peer, error)

    def _try_addresses(self) -> None:
        for trial, peer in list(self._trials.items()):
            try:
                receive(trial)
            except BROKEN as error:
                if not trial.address():
                    return self._fail(peer, str(error))
            if trial.address():
                self._reachable[self._members[peer].addresses] = trial.address()
                self.missing.remove(self._trials.pop(trial))
                trial.close()
        while self._untried and len(self._trials) < _TRIALS_AT_ONCE:
            peer = self._untried.pop()
            self._trials[connect(self._members[peer], self._key)] = peer

    def _fail(self, peer: int, reason: str) -> None:
        """Raises the error only after a pause, in which a better one may come."""
        # The core words this rank's shortage as the system does, and a peer's in its own words.
        if shortage(reason):
            raise RuntimeError(reason)
        advice = "" if "ulimit" in reason else f" {REACH_ADVICE}"
        where = f"({self._members[peer].process}) at {self._members[peer].where}"
        text = f"rank {self._rank} cannot connect to rank {peer} {where}: {reason}.{advice}"
        self._failure = RendezvousError(text, [peer]), Deadline(_SECONDS_TO_HEAR_WHY)
