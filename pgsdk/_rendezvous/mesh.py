"""Connects a rank with each of the others, through shared memory where that works."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator, Sequence

from pgsdk._errors import RendezvousError
from pgsdk._native import Mesh, shm_segment_bytes
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Malformed, Member, checked
from pgsdk._rendezvous.sockets import Socket, connect, serve
from pgsdk._rendezvous.tasks import Loop, pause, readable

_TCP_LANES = 2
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
        for listener in (presence.tcp, presence.unix):
            loop.spawn(serve(loop, listener, _TCP_LANES * len(members), self._accept))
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
                if await self._introduce(sock, peer, 0, memory):
                    self.mesh.add_shm(peer, sock.fileno(), memory)
                    self.missing.discard(peer)
                    return True

    async def _reach_by_tcp(self, peer: int, lane: int) -> None:
        while True:
            with await connect(self.members[peer].tcp) as sock:
                if await self._introduce(sock, peer, lane, None):
                    return self._add_lane(peer, lane, sock)

    async def _introduce(self, sock: Socket, peer: int, lane: int, memory: int | None) -> bool:
        """False if the peer hung up, as it does when strangers crowd its listener."""
        channel = Channel(sock)
        try:
            await channel.introduce(self._key, f"rank {peer}", {"rank": self.rank, "lane": lane})
            if memory is not None:
                socket.send_fds(sock, [b"m"], [memory])
            await channel.receive()
        except (ConnectionResetError, BrokenPipeError):
            await pause(0.01)
            return False
        return True

    async def _accept(self, sock: Socket) -> None:
        local = sock.family == socket.AF_UNIX
        with sock, contextlib.suppress(*BROKEN):
            if local and not sock.peer_is_same_user():
                return
            channel = Channel(sock)
            message = await channel.admit(self._key, f"rank {self.rank}")
            peer = checked(message.get("rank"), int, range(self.rank, len(self.members)))
            lane = checked(message.get("lane"), int, range(_TCP_LANES))
            if peer not in self.missing or lane in self._lanes.get(peer, ()):
                return
            if local:
                await self._accept_memory(sock, peer)
            else:
                self._add_lane(peer, lane, sock)
            await channel.send({})

    async def _accept_memory(self, sock: Socket, peer: int) -> None:
        await readable(sock)
        _, fds, _, _ = socket.recv_fds(sock, 1, 1)
        if not fds:
            raise Malformed("no shared memory came")
        try:
            # A file that could shrink would let a peer crash this process.
            if fcntl.fcntl(fds[0], fcntl.F_GET_SEALS) & _SEALS != _SEALS:
                raise Malformed("the shared memory is not sealed")
            self.mesh.add_shm(peer, sock.fileno(), fds[0])
            self.missing.discard(peer)
        finally:
            os.close(fds[0])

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
