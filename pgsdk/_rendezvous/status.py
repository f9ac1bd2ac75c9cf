"""Asks a member of a live group how its groups stand."""

import hmac
import secrets
import struct

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, PeerError
from pgsdk._common.fields import Malformed
from pgsdk._native import PROTOCOL_VERSION
from pgsdk._rendezvous.channel import BROKEN, NONCE_BYTES, PROOF_BYTES, Channel, verify
from pgsdk._rendezvous.records import Claim, Member
from pgsdk._rendezvous.sockets import connect
from pgsdk._rendezvous.tasks import Loop

MAX_STATUS_BYTES = 64 << 20

_GREETING = b"pgsdk\1" + struct.pack("<H", PROTOCOL_VERSION)
_STATUS_REQUEST = bytes(24)
_LENGTH = struct.Struct("<I")


def ask_status(claim: Claim, member: Member, secret: bytes, deadline: Deadline) -> list[bytes]:
    """One text for the claim's group, unless `member` has closed it, and one for each subgroup.

    The member answers without its GIL. If it does not, the error is a `DeadlineError`. If it is
    gone, or is not of this claim and secret, it is a `PeerError`.
    """
    ranks = [] if member.rank is None else [member.rank]
    texts: list[bytes] = []
    loop, task = Loop(), _ask(member, claim.key(secret), texts)
    loop.spawn(task)
    try:
        answered = loop.run(lambda: not loop.running(task), deadline)
    except BROKEN as error:
        raise PeerError(f"{member} gave no status at {member.where}: {error}.", ranks) from None
    finally:
        loop.close()
    if not answered:
        raise DeadlineError(f"{member} did not answer within {deadline.seconds:g} s.", ranks)
    return texts


async def _ask(member: Member, key: bytes, texts: list[bytes]) -> None:
    with await connect(member.tcp) as sock:
        channel = Channel(sock)
        hello = _GREETING + secrets.token_bytes(NONCE_BYTES)
        await channel.write(hello)
        transcript = member.nonce.encode() + hello + await channel.read(NONCE_BYTES)
        expected = hmac.digest(key, b"listener" + transcript, "sha256")
        verify(await channel.read(PROOF_BYTES), expected)
        proof = hmac.digest(key, b"caller" + transcript + _STATUS_REQUEST, "sha256")
        await channel.write(_STATUS_REQUEST + proof)
        await channel.read(1)
        room = MAX_STATUS_BYTES
        while length := _LENGTH.unpack(await channel.read(_LENGTH.size))[0]:
            if (room := room - _LENGTH.size - length) < 0:
                raise Malformed(f"its status is over the limit of {MAX_STATUS_BYTES} bytes")
            texts.append(await channel.read(length))
