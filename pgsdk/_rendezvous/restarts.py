"""Recognizes the claims that an earlier run of this job left, where a launcher restarts all ranks.

The ranks of a host that has vanished cannot be proved dead, and torchrun gives its runs no name
that all hosts agree on. But it ends one run before it starts the next, and within a run each prefix
is used by the same processes with the same ranks. So a claim that already lists a process with this
one's rank must be from an earlier run.
"""

import os

from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import LIVE, Claim
from pgsdk.stores._store import View


class SupervisedStore(View):
    """Marks the prefix of a group in such a job."""


def is_superseded(claim: Claim, endpoint: Endpoint) -> bool:
    """Whether this rank may take `claim` over.

    A claim that is not live may be this run's, so only the successor of its writer may.
    """
    # This process, or a parent whose variables it inherited, may hold the claim in this very run.
    own_pids = (os.getpid(), os.getppid())
    related = [m for m in claim.members if m.pid in own_pids and endpoint.is_local(m)]
    if not all(endpoint.sees_gone(member, trusted=True) for member in related):
        return False
    holder, own = claim.members[0], endpoint.member
    return claim.state == LIVE or holder.rank == own.rank or holder.size != own.size
