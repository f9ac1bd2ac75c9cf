"""What the members tell each other before each try at a step, so that all begin it alike."""

from typing import NamedTuple

from pgsdk._elastic.state import State
from pgsdk._torch_compat.process_group import ProcessGroup


class News(NamedTuple):
    """What rank 0 has learnt from the door and the store."""

    newcomers: int = 0
    ticket: int = 0
    generation: int = 0
    excluded: bool = False


def call_roll(
    group: ProcessGroup, state: State, faults: int, news: News
) -> tuple[int, News | None]:
    """The highest count of faults, and rank 0's news, or None if a member had to catch up first.

    A member that left its loop in the middle may lack the last step, and takes another's state.
    """
    # An object goes over the group's own links, whatever its backends are.
    answers = group.allgather_object((state.step, not state.in_doubt, faults, *news)).result()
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
    return max(each[2] for each in answers), None if behind else News(*answers[0][3:])
