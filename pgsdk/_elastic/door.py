"""How newcomers reach a running job. They wait at rank 0's listener, and it looks between steps.

So a step makes no store call, and a newcomer's death shows as the end of its connection.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from pgsdk._common.deadline import Deadline
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Member
from pgsdk._rendezvous.sockets import Socket, connect, serve
from pgsdk._rendezvous.tasks import Loop

# A handshake that has begun may hold the step up this long, so that it need not take several.
_REPLY_SECONDS = 0.01
_HANDSHAKE_SECONDS = 0.05
_LOOK_AROUND_SECONDS = 0.2
_EXPECTED_AT_ONCE = 256


class Door:
    """A member's side."""

    def __init__(self, presence: Presence, key: bytes) -> None:
        self._key = key
        self._loop = Loop()
        self._loop.spawn(serve(self._loop, presence.tcp, _EXPECTED_AT_ONCE, self._greet))
        self._waiting: dict[Member, Channel] = {}

    def waiting(self, seconds: float = 0) -> list[Member]:
        """Those who wait, in order of arrival. It waits up to `seconds` for one more."""
        if self._loop.turn(seconds):
            budget = Deadline(_HANDSHAKE_SECONDS)
            while not budget.expired() and self._loop.turn(_REPLY_SECONDS):
                pass
        return list(self._waiting)

    def tell(self, newcomer: Member, message: dict[str, Any]) -> None:
        if newcomer in self._waiting:
            self._waiting[newcomer].send_last(message)

    def dismiss(self, newcomer: Member) -> None:
        if channel := self._waiting.pop(newcomer, None):
            channel.sock.close()

    def close(self) -> None:
        self._loop.close()
        for newcomer in list(self._waiting):
            self.dismiss(newcomer)

    async def _greet(self, sock: Socket) -> None:
        channel = Channel(sock)
        try:
            newcomer = Member.parse((await channel.admit(self._key, "door")).get("member"))
        except BROKEN:
            return sock.close()
        self._waiting[newcomer] = channel
        self._loop.spawn(self._watch(newcomer, channel))

    async def _watch(self, newcomer: Member, channel: Channel) -> None:
        with contextlib.suppress(*BROKEN):
            await channel.receive()
        self.dismiss(newcomer)


class Knock:
    """A newcomer's side."""

    def __init__(self, own: Member, host: Member, key: bytes) -> None:
        self._invitation: dict[str, Any] | None = None
        self._loop = Loop()
        self._task = self._visit(own, host, key)
        self._loop.spawn(self._task)

    def wait(self, still_right: Callable[[], bool]) -> dict[str, Any] | None:
        """The invitation, or None once the host is lost or `still_right` says no."""

        def answered() -> bool:
            return self._invitation is not None or not self._loop.running(self._task)

        while not self._loop.run(answered, Deadline(_LOOK_AROUND_SECONDS)) and still_right():
            pass
        return self._invitation

    def ended(self) -> bool:
        self._loop.turn(0)
        return not self._loop.running(self._task)

    def close(self) -> None:
        self._loop.close()

    async def _visit(self, own: Member, host: Member, key: bytes) -> None:
        with contextlib.suppress(*BROKEN), await connect(host.tcp) as sock:
            channel = Channel(sock)
            await channel.introduce(key, "door", {"member": own.fields()})
            self._invitation = await channel.receive()
            await channel.receive()
