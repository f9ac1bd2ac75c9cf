"""The second group, which members and newcomers form beside the first. Both sides use this."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.fields import dump_json, load_json
from pgsdk._group.connection import Connection
from pgsdk._native import Group, Session
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.records import Member
from pgsdk._settings import Settings

_MEMBER_BYTES = 4096


def connect(
    store: dist.Store, rank: int, size: int, settings: Settings, check: Callable[[], None]
) -> tuple[Connection, Group]:
    silence = settings.heartbeat_timeout or settings.timeout
    connection = None
    try:
        try:
            connection = Connection.join(store, rank, size, settings, Deadline(2 * silence, check))
        finally:
            ClaimKey(store, settings.secret).delete()
        assert connection.membership is not None
        connection.membership.disown_prefix()
        session = Session(connection.communicator, settings.timeout, None)
        return connection, Group(store, session, lambda name, arguments: None)
    except BaseException:
        if connection is not None:
            connection.close(0)
        raise


def exchange_members(group: Group, member: Member) -> list[Member]:
    own = dump_json(member.fields()).ljust(_MEMBER_BYTES)
    everyone = bytearray(_MEMBER_BYTES * group.size())
    wide, narrow = (torch.frombuffer(b, dtype=torch.uint8) for b in (everyone, bytearray(own)))
    group.allgather(wide, narrow).wait()
    starts = range(0, len(everyone), _MEMBER_BYTES)
    return [Member.parse(load_json(bytes(everyone[i : i + _MEMBER_BYTES]))) for i in starts]
