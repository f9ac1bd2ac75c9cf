"""What the members tell each other before each try at a step, so that all begin it alike."""

from typing import NamedTuple

from pgsdk._elastic.state import State
from pgsdk._torch_compat.process_group import ProcessGroup


class Decision(NamedTuple):
    """What rank 0 has decided, from the waiting newcomers and the job's record."""

    newcomers: int = 0  # How many to admit now.
    admission_id: int = 0  # It names the prefix on which they meet the members.
    generation: int = 0  # That of the record that lists them.
    excluded: bool = False  # The record no longer lists these workers, so all must drop out.


def synchronize(
    group: ProcessGroup, state: State, faults: int, decision: Decision
) -> tuple[int, Decision | None]:
    """The highest count of faults, and rank 0's decision, which is None if a member was behind.

    A member that left its loop in the middle may lack the last step, and takes another's state.
    """
    # An object goes over the group's own links, whatever its backends are.
    answers = group.allgather_object((state.step, not state.in_doubt, faults, *decision)).result()
    progress = [each[:2] for each in answers]
    source, rank = progress.index(max(progress)), group.rank()
    whole = progress[source][0], True
    behind = [other for other, each in enumerate(progress) if each != whole and other != source]
    if rank == source:
        state.in_doubt = False
        if behind:
            state.send(group, behind)
    elif rank in behind:
        state.receive(group, source, may_go_back=False)
    return max(each[2] for each in answers), None if behind else Decision(*answers[0][3:])
