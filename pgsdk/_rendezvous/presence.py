"""A rank's listeners, which take its peers' connections and then show that it is alive."""

import contextlib
import dataclasses
import errno
import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from pgsdk._common.errors import RendezvousError
from pgsdk._common.limits import raise_if_shortage
from pgsdk._common.text import printable
from pgsdk._native import PROTOCOL_VERSION, GroupBootstrap
from pgsdk._rendezvous.addresses import is_loopback, source_towards
from pgsdk._rendezvous.records import Member
from pgsdk._rendezvous.sockets import Address, listen, listen_at, local_address, socket_for

_PROBE_SECONDS = 0.3


class Presence:
    def __init__(
        self,
        rank: int | None,
        size: int,
        backend: str,
        address: str | Sequence[str],
        shares_memory: bool,
    ) -> None:
        self._mesh: GroupBootstrap | None = None
        nonce = secrets.token_hex(16)
        addresses = [address] if isinstance(address, str) else address
        boot, network = _this_machine()
        with contextlib.ExitStack() as unless_made:
            try:
                self.tcp = unless_made.enter_context(listen_at(addresses))
            except OSError as error:
                raise RendezvousError(f"cannot listen on {addresses[0]}: {error}.") from None
            self.unix = unless_made.enter_context(listen(local_address(nonce)))
            self.member = Member(
                rank=rank,
                size=size,
                backend=backend,
                protocol=PROTOCOL_VERSION,
                nonce=nonce,
                address=addresses[0],
                port=self.tcp.getsockname()[1],
                shares_memory=shares_memory,
                hostname=printable(socket.gethostname()),
                pid=os.getpid(),
                boot=boot,
                network=network,
                cpus=f"{sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 4096):x}",
                others=tuple(addresses[1:]),
            )
            unless_made.pop_all()

    def hand_over(
        self,
        members: Sequence[Member],
        routes: Mapping[tuple[str, ...], str],
        rank: int,
        key: bytes,
    ) -> GroupBootstrap:
        """Gives the listeners to the core, which keeps them while any group of theirs is open.

        `routes` says which to use of a member's several addresses.
        """
        hosts: dict[object, int] = {}
        contacts = [
            (
                m.nonce,
                routes.get(m.addresses, m.address),
                m.port,
                hosts.setdefault(m.memory_domain, len(hosts)),
            )
            for m in members
        ]
        for member, (_, address, *_) in zip(members, contacts, strict=True):
            if self.member.others and not self.is_beside(member):
                self._prefer(source_towards(address))
                break
        with self.tcp, self.unix:
            self._mesh = GroupBootstrap(self.tcp.fileno(), self.unix.fileno(), key, contacts, rank)
        return self._mesh

    def _prefer(self, address: str | None) -> None:
        """Other backends are told only a rank's first address, so it is one that leads to peers."""
        first, *others = sorted(self.member.addresses, key=lambda each: each != address)
        self.member = dataclasses.replace(self.member, address=first, others=tuple(others))

    def close(self) -> None:
        self.tcp.close()
        self.unix.close()
        if self._mesh is not None:
            self._mesh.close()

    def sees_gone(self, other: Member, trusted: bool) -> bool:
        """Whether `other` has provably died or closed its groups: its listener refuses."""
        return self.knock(other, trusted) == errno.ECONNREFUSED

    def knock(self, other: Member, trusted: bool) -> int | None:
        """The error number of a connection to `other`'s listener, or None if none can be tried."""
        if self.is_beside(other):
            return _knock(other.unix)
        if not trusted or is_loopback(other.address):
            return None
        codes = {}
        for address in other.tcp.worth_trying():
            codes[address] = _knock((address, other.port))
            if codes[address] == 0:
                return 0
        # At a second choice another host may be refusing, which counts only if the rest fail too.
        if codes.get(other.address) == errno.ECONNREFUSED:
            return errno.ECONNREFUSED
        return min(codes.values(), key=lambda c: (c == errno.ENETUNREACH, c == errno.ECONNREFUSED))

    def is_beside(self, other: Member) -> bool:
        own = self.member
        return bool(own.boot) and (other.boot, other.network) == (own.boot, own.network)


def _knock(address: Address) -> int | None:
    try:
        with socket_for(address) as probe:
            if not isinstance(address, str):
                probe.settimeout(_PROBE_SECONDS)
            return probe.connect_ex(address)
    except OSError as error:
        raise_if_shortage(error)
        return None


def _this_machine() -> tuple[str, int]:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, os.stat("/proc/thread-self/ns/net").st_ino
    except OSError as error:
        raise_if_shortage(error)
        return "", 0
