"""Connects a rank with each of the others, through shared memory where that works."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from hmac import compare_digest

from pgsdk._errors import RendezvousError
from pgsdk._native import Mesh, shm_segment_bytes
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Member, checked, sign
from pgsdk._rendezvous.sockets import Socket, connect, serve
from pgsdk._rendezvous.tasks import Loop, pause, readable

_TCP_LANES = 2
_RANKS = struct.Struct("<HH")
_TICKET_BYTES = _RANKS.size + 32
# A peer hangs up on unfinished handshakes when strangers crowd its listener.
_CROWDED_OUT = (ConnectionResetError, BrokenPipeError)
_RETRY_SECONDS = 0.01
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL

REACH_ADVICE = 'If that is the wrong address, set PGSDK_HOST or options={"host": ...} there.'


class MeshBuilder:
    """Each rank connects to the lower ranks, and listens for the higher ones."""

    def __init__(self, loop: Loop, presence: Presence, members: Sequence[Member], key: bytes):
        self.members = members
        self.rank = [member.nonce for member in members].index(presence.member.nonce)
        self.mesh = Mesh(self.rank, len(members))
        self.missing = set(range(len(members))) - {self.rank}
        self._key = key
        self._lanes: dict[int, dict[int, Socket]] = {}
        loop.spawn(serve(loop, presence.tcp, _TCP_LANES * len(members), self._accept_by_tcp))
        loop.spawn(serve(loop, presence.unix, len(members), self._accept_locally))
        for peer in range(self.rank):
            loop.spawn(self._reach(peer))

    def close(self) -> None:
        for lanes in self._lanes.values():
            for sock in lanes.values():
                sock.close()

    def _may_share_memory(self, peer: int) -> bool:
        return self.members[peer].shares_memory and self.members[self.rank].shares_memory

    async def _reach(self, peer: int) -> None:
        try:
            if not (self._may_share_memory(peer) and await self._reach_locally(peer)):
                for lane in range(_TCP_LANES):
                    await self._reach_by_tcp(peer, lane)
        except BROKEN as error:
            raise RendezvousError(
                f"rank {self.rank} cannot connect to rank {peer} at {self.members[peer].where}: "
                f"{error}. {REACH_ADVICE}",
                [peer],
            ) from None

    async def _reach_locally(self, peer: int) -> bool:
        """Whether two ranks share a host is found out by trying."""
        while True:
            try:
                sock = await connect(self.members[peer].unix)
            except (ConnectionRefusedError, PermissionError):
                return False
            with sock, _shared_memory(len(self.members)) as memory:
                if not sock.peer_is_same_user():
                    return False
                with contextlib.suppress(*_CROWDED_OUT):
                    socket.send_fds(sock, [self._ticket(self.rank, peer)], [memory])
                    self.mesh.add_shm(peer, sock.fileno(), memory)
                    self.missing.discard(peer)
                    return True
            await pause(_RETRY_SECONDS)

    def _ticket(self, connector: int, listener: int) -> bytes:
        """Nobody can overhear a Unix socket, so a proof that is good once needs no challenge."""
        ranks = _RANKS.pack(connector, listener)
        return ranks + sign(self._key, b"shared memory", ranks)

    async def _accept_locally(self, sock: Socket) -> None:
        with sock, contextlib.suppress(OSError), contextlib.ExitStack() as received:
            if not sock.peer_is_same_user():
                return
            await readable(sock)
            ticket, fds, _, _ = socket.recv_fds(sock, _TICKET_BYTES, 1)
            for fd in fds:
                received.callback(os.close, fd)
            peer, _ = _RANKS.unpack_from(ticket.ljust(_RANKS.size))
            if peer not in self.missing or not compare_digest(
                ticket, self._ticket(peer, self.rank)
            ):
                return
            # A file that could shrink would let a peer crash this process.
            if not fds or fcntl.fcntl(fds[0], fcntl.F_GET_SEALS) & _SEALS != _SEALS:
                raise RendezvousError(
                    f"rank {self.rank} got no usable shared memory from rank {peer}. "
                    "It may have run out of descriptors.",
                    [self.rank],
                )
            self.mesh.add_shm(peer, sock.fileno(), fds[0])
            self.missing.discard(peer)

    async def _reach_by_tcp(self, peer: int, lane: int) -> None:
        while True:
            with await connect(self.members[peer].tcp) as sock, contextlib.suppress(*_CROWDED_OUT):
                channel = Channel(sock)
                await channel.introduce(
                    self._key, f"rank {peer}", {"rank": self.rank, "lane": lane}
                )
                await channel.receive()
                return self._add_lane(peer, lane, sock)
            await pause(_RETRY_SECONDS)

    async def _accept_by_tcp(self, sock: Socket) -> None:
        with sock:
            channel = Channel(sock)
            try:
                message = await channel.admit(self._key, f"rank {self.rank}")
                peer = checked(message.get("rank"), int, range(self.rank, len(self.members)))
                lane = checked(message.get("lane"), int, range(_TCP_LANES))
            except BROKEN:
                return
            if peer in self.missing and lane not in self._lanes.get(peer, ()):
                channel.send_last({})
                self._add_lane(peer, lane, sock)

    def _add_lane(self, peer: int, lane: int, sock: Socket) -> None:
        lanes = self._lanes.setdefault(peer, {})
        lanes[lane] = Socket(sock.family, os.dup(sock.fileno()))
        if len(lanes) == _TCP_LANES:
            with lanes[0], lanes[1]:
                self.mesh.add_tcp(
                    peer, lanes[0].fileno(), lanes[1].fileno(), *self.members[peer].tcp
                )
            self.missing.discard(peer)


@contextlib.contextmanager
def _shared_memory(size: int) -> Iterator[int]:
    """A file with no name, so that nothing is left behind and a small /dev/shm does not matter."""
    fd = os.memfd_create("pgsdk", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, shm_segment_bytes(size))
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
        yield fd
    finally:
        os.close(fd)
