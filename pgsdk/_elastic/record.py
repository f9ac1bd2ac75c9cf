"""The job's one record in the store: who may hold the state, and whom newcomers should ask."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pgsdk._common.fields import Fields, load_json
from pgsdk._rendezvous import read_claim
from pgsdk._rendezvous.records import Claim, Member

_MAX_ABSENT = 32


@dataclass(frozen=True)
class JobRecord(Claim):
    """A claim with more fields, which other readers of claims ignore. Their names are stored."""

    founded: int = 0  # When it started, in nanoseconds. Of two jobs, the older keeps the prefix.
    generation: int = 0  # It rises with each change.
    absent: tuple[Member, ...] = ()  # The latest former members, who may not know that they left.

    def with_members(self, members: Sequence[Member]) -> "JobRecord":
        staying = set(members)
        absent = [m for m in (*self.absent, *self.members) if m not in staying]
        return dataclasses.replace(self, members=tuple(members), absent=(*absent[-_MAX_ABSENT:],))

    def encode(self, secret: bytes) -> bytes:
        plain = dataclasses.replace(self, absent=[m.fields() for m in self.absent])  # type: ignore[arg-type]
        return Claim.encode(plain, secret)


def read_record(record: bytes, secret: bytes) -> tuple[JobRecord, bool]:
    """The record, and whether it was written with this secret."""
    claim, trusted = read_claim(record, secret)
    stored = load_json(record.split(b" ", 2)[2]) if trusted else {}
    fields = Fields({"founded": 0, "generation": 0, "absent": [], **stored})
    job = JobRecord(
        **vars(claim),
        founded=fields.get("founded", int),
        generation=fields.get("generation", int),
        absent=tuple(Member.parse(value, path) for path, value in fields.items("absent")),
    )
    return job, trusted
