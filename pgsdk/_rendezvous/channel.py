"""JSON messages over the core's channels. The core connects, authenticates and frames them."""

from collections.abc import Sequence
from typing import Any

from pgsdk import _native
from pgsdk._common.fields import Malformed, dump_json, load_json
from pgsdk._rendezvous.addresses import worth_trying
from pgsdk._rendezvous.records import MAX_RECORD_BYTES, Member

Channel = _native.Channel
Message = dict[str, Any]

# What `receive` raises if the other end is gone, or is not a sound member.
BROKEN = (_native.ChannelError, Malformed)


def connect(
    member: Member, key: bytes, purpose: _native.Purpose = _native.Purpose.CHANNEL
) -> Channel:
    """Starts to connect. Messages can be sent at once, and `receive` reports a failure."""
    return Channel(key, member.nonce, worth_trying(member.addresses), member.port, purpose)


def send(channel: Channel, message: Message) -> None:
    """Never blocks or fails. What cannot be sent at once goes with later calls of `receive`."""
    channel.send(dump_json(message))


def receive(channel: Channel) -> Message | None:
    """The next message, or None if it has not arrived yet."""
    data = channel.receive(MAX_RECORD_BYTES)
    return None if data is None else load_json(data)


def wait(channels: Sequence[Channel], seconds: float, event_fd: int = -1) -> list[Channel]:
    """The channels on which `receive` can make progress. `event_fd` ends the wait too."""
    return [channels[index] for index in _native.wait_for_channels(channels, event_fd, seconds)]


class ChannelServer:
    """The channels that peers who know `key` have opened to this rank."""

    def __init__(self, manager: _native.ConnectionManager, key: bytes, expected: int) -> None:
        self._manager = manager
        self._channels: list[Channel] = []
        self._event_fd = manager.accept_channels(key, expected)

    def wait(self, seconds: float) -> list[Channel]:
        """The channels that may have a message, new ones included, in order of arrival."""
        ready = wait(self._channels, seconds, self._event_fd)
        new = self._manager.take_channels()
        self._channels += new
        return ready + new

    def drop(self, channel: Channel) -> None:
        self._channels.remove(channel)
        channel.close()

    def close(self, but: Sequence[Channel] = ()) -> None:
        """Accepts no more channels, and closes all but these, which become the caller's."""
        self._manager.refuse_channels()
        for channel in set(self._channels).difference(but):
            channel.close()
