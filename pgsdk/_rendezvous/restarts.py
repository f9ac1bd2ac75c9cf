"""Tells the claims that an earlier run of this job left, where its launcher restarts it whole.

The ranks of a host that has vanished cannot be proved dead, and torchrun gives its runs no name
that all hosts agree on. But it ends one run before it starts the next, and within a run a prefix
always has the same processes in the same places.
"""

import os

from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import LIVE, Claim
from pgsdk.stores._prefix import View


class SupervisedStore(View):
    """The prefix of one group of such a job."""


def is_superseded(claim: Claim, presence: Presence) -> bool:
    """Whether this rank may take `claim` over. Of one that is not live, only one rank may."""
    # A child has its parent's variables, and must not pass for its successor.
    family = (os.getpid(), os.getppid())
    kin = [m for m in claim.members if m.pid in family and presence.is_beside(m)]
    if not all(presence.sees_gone(member, trusted=True) for member in kin):
        return False
    holder, own = claim.members[0], presence.member
    return claim.state == LIVE or holder.rank == own.rank or holder.size != own.size
