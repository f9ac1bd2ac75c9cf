"""A rank's listeners, which take its peers' connections and then show that it is alive."""

import contextlib
import errno
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from pgsdk._errors import RendezvousError
from pgsdk._native import PROTOCOL_VERSION, Mesh
from pgsdk._rendezvous.records import Member
from pgsdk._rendezvous.sockets import is_loopback, listen, local_address, socket_for
from pgsdk._text import printable

_PROBE_SECONDS = 0.3


class Presence:
    def __init__(
        self, rank: int | None, size: int, backend: str, address: str, shares_memory: bool
    ) -> None:
        self._mesh: Mesh | None = None
        nonce = secrets.token_hex(16)
        try:
            self.tcp = listen((address, 0))
        except OSError as error:
            raise RendezvousError(f"cannot listen on {address}: {error}.") from None
        self.unix = listen(local_address(nonce))
        boot, network = _this_machine()
        self.member = Member(
            rank=rank,
            size=size,
            backend=backend,
            protocol=PROTOCOL_VERSION,
            nonce=nonce,
            address=address,
            port=self.tcp.getsockname()[1],
            shares_memory=shares_memory,
            hostname=printable(socket.gethostname()),
            pid=os.getpid(),
            boot=boot,
            network=network,
            cpus=f"{sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 4096):x}",
        )

    def hand_over(self, members: Sequence[Member], rank: int, key: bytes) -> Mesh:
        """Gives the listeners to the core, which keeps them while any group of theirs is open."""
        hosts: dict[object, int] = {}
        contacts = [
            (m.nonce, m.address, m.port, hosts.setdefault(m.memory_domain, len(hosts)))
            for m in members
        ]
        with self.tcp, self.unix:
            self._mesh = Mesh(self.tcp.fileno(), self.unix.fileno(), key, contacts, rank)
        return self._mesh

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
            address = other.unix
        elif trusted and not is_loopback(other.address):
            address = other.tcp
        else:
            return None
        with contextlib.suppress(OSError), socket_for(address) as probe:
            if not isinstance(address, str):
                probe.settimeout(_PROBE_SECONDS)
            return probe.connect_ex(address)
        return None

    def is_beside(self, other: Member) -> bool:
        own = self.member
        return bool(own.boot) and (other.boot, other.network) == (own.boot, own.network)


def _this_machine() -> tuple[str, int]:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, os.stat("/proc/thread-self/ns/net").st_ino
    except OSError:
        return "", 0
