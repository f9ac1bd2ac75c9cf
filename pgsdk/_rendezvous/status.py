"""Asks a member of a live group for the state of its groups."""

import contextlib

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, PeerError
from pgsdk._rendezvous.channel import BROKEN, connect, wait
from pgsdk._rendezvous.records import Claim, Member

MAX_STATUS_BYTES = 64 << 20


def ask_status(claim: Claim, member: Member, secret: bytes, deadline: Deadline) -> list[bytes]:
    """One text for the claim's group, unless `member` has closed it, and one for each subgroup.

    The member answers without its GIL. If it does not, the error is a `DeadlineError`. If it is
    gone, or is not of this claim and secret, it is a `PeerError`.
    """
    texts: list[bytes] = []
    room = MAX_STATUS_BYTES
    with contextlib.closing(connect(member, claim.key(secret), for_status=True)) as channel:
        while not deadline.expired():
            wait([channel], deadline.next_wait())
            try:
                text = channel.receive(room)
            except BROKEN as error:
                reason = f"{member} gave no status at {member.where}: {error}."
                raise PeerError(reason, member.ranks) from None
            if text == b"":
                return texts
            if text is not None:
                texts.append(text)
                room -= len(text)
    raise DeadlineError(f"{member} did not answer within {deadline.seconds:g} s.", member.ranks)
