"""What a job needs of its workers' state, whether that is replicated or sharded."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._native import Group
from pgsdk._rendezvous.records import Member
from pgsdk._reshard.slices import is_tensor_like
from pgsdk._torch_compat.process_group import ProcessGroup

Build = Callable[[ProcessGroup], Mapping[str, Any]]


class State(abc.ABC):
    """The methods that are not abstract are those of a state that needs no copies."""

    is_sharded = False
    copies = 0

    def __init__(self, parts: Mapping[str, Any] | None, step: int) -> None:
        self.parts = checked_parts({} if parts is None else parts, "state must be")
        self.step = step
        # It is set from a commit until the caller's loop has applied that step to the state.
        self.in_doubt = False
        # `reconcile` sets these two, alike on all members.
        self.is_ready = True  # If not, all must call `restore` before a step.
        self.is_lost = False

    @abc.abstractmethod
    def send(self, group: Group, ranks: Iterable[int]) -> None:
        """Gives newcomers what they need in order to become members."""

    @abc.abstractmethod
    def receive(self, group: Group, source: int, may_go_back: bool) -> None:
        """The newcomer's side of `send`."""

    @abc.abstractmethod
    def report(self, group: ProcessGroup) -> object:
        """Plain data that the members tell each other before a step."""

    @abc.abstractmethod
    def reconcile(self, group: ProcessGroup, answers: Sequence[Any]) -> bool:
        """Takes all members' reports. Returns False if they must report again."""

    def restore(self, group: ProcessGroup) -> None:
        """Makes the state usable in this membership."""
        return

    def start_copying(
        self, group: ProcessGroup, members: Sequence[Member], leaving: Iterable[int]
    ) -> bool:
        """Starts to give the ranks that stay enough copies. Returns False if they have them."""
        return False

    def finish_copying(self) -> None:
        """Waits until this worker has sent and received its copies."""
        return

    def rely_on_copies(self) -> None:
        """All members have agreed that they finished copying, so older copies can go."""
        return

    @property
    def has_copies(self) -> bool:
        """Whether there is a state to fall back on if a step fails."""
        return True

    def close(self) -> None:
        """Frees the copies."""
        return

    def _check_step(self, step: int, may_go_back: bool) -> None:
        if step < self.step and not may_go_back:
            raise MismatchError(
                f"the job has not passed step {step}, but this worker has committed {self.step} "
                "steps of it. The job must have split, and this worker keeps its own state."
            )


def checked_parts(parts: object, demand: str) -> dict[str, Any]:
    if not isinstance(parts, Mapping):
        raise UsageError(f'{demand} a dict, such as {{"model": model}}.')
    for name, part in parts.items():
        methods = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        if not methods and not is_tensor_like(part):
            raise UsageError(
                f"state[{name!r}] must be a tensor, or have state_dict and load_state_dict."
            )
    return dict(parts)
