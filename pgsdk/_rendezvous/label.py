"""What a program calls a group that it makes, and the group's ranks."""

from collections.abc import Sequence
from typing import NamedTuple


class Label(NamedTuple):
    """It is only for errors and for `inspect`, so the ranks need not agree on it."""

    name: str
    # Each member's rank in the job, such as torch's global rank. None if the group is its own job.
    job_ranks: Sequence[int] | None = None


UNNAMED = Label("unnamed")
