"""A rank's listening sockets. They take its peers' connections, and show that it is alive."""

import dataclasses
import errno
import os
import secrets
import socket
from collections.abc import Mapping, Sequence

from pgsdk._common.errors import RendezvousError
from pgsdk._common.limits import raise_if_shortage
from pgsdk._common.text import printable
from pgsdk._native import PROTOCOL_VERSION, ConnectionManager, GroupBootstrap, check_listener
from pgsdk._rendezvous.addresses import is_loopback, listening_address, source_towards, worth_trying
from pgsdk._rendezvous.cores import numa_node_of, own_cpus
from pgsdk._rendezvous.records import Member

_CHECK_SECONDS = 0.3


class Endpoint:
    """`member` describes this process to its peers, and says where `manager` listens."""

    def __init__(
        self,
        rank: int | None,
        size: int,
        backend: str,
        addresses: Sequence[str],
        shares_memory: bool,
        parallel: Sequence[str] = (),
        streams: int = 1,
    ) -> None:
        self._root: GroupBootstrap | None = None
        nonce = secrets.token_hex(16)
        boot, network = _this_machine()
        cpus = own_cpus()
        try:
            self.manager = ConnectionManager(nonce, [listening_address(addresses), *parallel])
        except RuntimeError as error:
            raise RendezvousError(f"cannot listen on {addresses[0]}: {error}.") from None
        self.member = Member(
            rank=rank,
            size=size,
            backend=backend,
            protocol=PROTOCOL_VERSION,
            nonce=nonce,
            address=addresses[0],
            port=self.manager.port(),
            shares_memory=shares_memory,
            hostname=printable(socket.gethostname()),
            pid=os.getpid(),
            boot=boot,
            network=network,
            cpus=f"{cpus:x}",
            others=tuple(addresses[1:]),
            parallel=tuple(parallel),
            streams=streams,
            numa_node=numa_node_of(cpus),
        )

    def make_root(
        self,
        members: Sequence[Member],
        reachable: Mapping[tuple[str, ...], str],
        rank: int,
        key: bytes,
    ) -> GroupBootstrap:
        """Starts to link this rank to its partners among `members`.

        `reachable` says which one to use of a member's several addresses.
        """
        addresses = [reachable.get(member.addresses, member.address) for member in members]
        domains: dict[object, int] = {}
        contacts = [
            (
                m.nonce,
                address,
                m.port,
                domains.setdefault(m.memory_domain, len(domains)),
                m.numa_node,
                [address, *m.parallel] * m.streams,
            )
            for m, address in zip(members, addresses, strict=True)
        ]
        remote = [a for m, a in zip(members, addresses, strict=True) if not self.is_local(m)]
        if remote and self.member.others:
            self._prefer(source_towards(remote[0]))
        self._root = self.manager.make_root(key, contacts, rank)
        return self._root

    def _prefer(self, address: str | None) -> None:
        """Other backends are told only a rank's first address, so that must lead to its peers."""
        first, *others = sorted(self.member.addresses, key=lambda each: each != address)
        self.member = dataclasses.replace(self.member, address=first, others=tuple(others))

    def close(self) -> None:
        """The sockets stay open until the root group and all its subgroups have closed too."""
        self.manager.close()
        if self._root is not None:
            self._root.close()

    def sees_gone(self, other: Member, trusted: bool) -> bool:
        """Whether `other` has provably died or closed its groups: its listener refuses."""
        return self.check(other, trusted) == errno.ECONNREFUSED

    def check(self, other: Member, trusted: bool) -> int | None:
        """The errno of a connection to `other`, zero if it was made, or None if none can be tried.

        An address is only connected to if it comes from a `trusted` record.
        """
        if self.is_local(other):
            return check_listener(other.nonce, "", 0, _CHECK_SECONDS)
        if not trusted or is_loopback(other.address):
            return None
        codes = {}
        for address in worth_trying(other.addresses):
            codes[address] = check_listener(other.nonce, address, other.port, _CHECK_SECONDS)
            if codes[address] == 0:
                return 0
        if codes.get(other.address) == errno.ECONNREFUSED:
            return errno.ECONNREFUSED
        # A refusal at a later address may be another host's. It counts only if the rest refuse too,
        # or have no route.
        return min(codes.values(), key=lambda c: (c == errno.ENETUNREACH, c == errno.ECONNREFUSED))

    def is_local(self, other: Member) -> bool:
        """Whether `other` is on this machine, and in this network namespace."""
        own = self.member
        return bool(own.boot) and (other.boot, other.network) == (own.boot, own.network)


def _this_machine() -> tuple[str, int]:
    """The ids of the running kernel and of this thread's network namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            boot = file.read().decode().strip()
        return boot, os.stat("/proc/thread-self/ns/net").st_ino
    except OSError as error:
        raise_if_shortage(error)
        return "", 0
