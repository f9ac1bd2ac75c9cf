"""`Join`: lets ranks with uneven numbers of batches finish together.

Inside a Join, each collective of the group is intercepted before it is issued. An active rank first
announces it to the others (`active`). A rank that has joined reads the announcements, and answers
each by shadowing the call, or with the next collective of its hooks (`joined`).
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.algorithms import join as torch_join
from typing_extensions import Self

from pgsdk._common.errors import UsageError
from pgsdk._join.active import Active
from pgsdk._join.announcements import Announcements
from pgsdk._join.joinables import Joinables
from pgsdk._join.joined import Joined
from pgsdk._torch_compat.process_group import ProcessGroup

__all__ = ["Join", "JoinHook", "Joinable"]

_Argument = torch_join.Joinable | ProcessGroup | tuple[torch_join.Joinable, Mapping[str, Any]]


class JoinHook(torch_join.JoinHook):
    """What a rank does for one joinable after its own inputs have run out."""

    def main_hook(self) -> None:
        """Makes the collectives that the joinable makes in one iteration of the active ranks."""

    def post_hook(self, is_last_joiner: bool) -> None:
        """Runs on every rank once all have joined. Several ranks may have joined last."""


class Joinable(torch_join.Joinable):
    """A class whose methods make collectives in each iteration, and whose hook can shadow them.

    It defines `join_hook(**kwargs)` and the property `join_process_group`, and calls
    `Join.notify_join_context(self)` before each iteration's collectives.
    """

    def __init__(self) -> None:
        super().__init__()

    @property
    def join_device(self) -> torch.device:
        """Where `notify_join_context` makes its tensor."""
        return torch.device("cpu")


class Join:
    """A block that each rank leaves only when all have reached its end. All ranks enter it alike.

    Until then, a rank that is done runs the main hook of each of `joinables`, in order, for each
    iteration of the others. It also takes part in their plain `allreduce` and `barrier` calls,
    adding nothing: "avg" divides by the ranks that are still active. Name the group itself if there
    is no joinable. Every `join_hook` gets `kwargs`, and a pair `(joinable, {...})` adds its own.

    With `throw_on_early_termination`, all ranks instead raise `UnevenInputsError` once one is done
    and another is not. With `enable=False` it does nothing. Any other exception that leaves the
    block aborts the group, so that no rank waits for this one.
    """

    last_joiners: tuple[int, ...]
    """After the block: the ranks that were active to the end."""

    def __init__(
        self,
        joinables: Iterable[_Argument] | torch_join.Joinable | ProcessGroup,
        enable: bool = True,
        throw_on_early_termination: bool = False,
        **kwargs: Any,
    ) -> None:
        self._joinables = Joinables(joinables, kwargs)
        self._enable, self._throws = enable, bool(throw_on_early_termination)
        self._block: contextlib.AbstractContextManager[None] | None = None
        self.last_joiners = ()

    @staticmethod
    def notify_join_context(joinable: torch_join.Joinable) -> torch.distributed.Work | None:
        """Marks the start of an iteration. Outside a Join it does nothing.

        The first joinable gets a `Work` whose result is the number of active ranks.
        """
        work: torch.distributed.Work | None = torch_join.Join.notify_join_context(joinable)
        return work

    def __enter__(self) -> Self:
        if self._enable:
            block = self._run()
            block.__enter__()
            self._block = block
        return self

    def __exit__(self, *raised: Any) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(*raised)

    @contextlib.contextmanager
    def _run(self) -> Iterator[None]:
        joinables, session = self._joinables, self._joinables.group._session
        if session.call_hook is not None:
            raise UsageError("The group is in a Join already. List all its joinables in one.")
        hooks = joinables.make_hooks()
        announcements = Announcements(joinables.group, self._throws)
        active = Active(joinables, announcements)
        with announcements.aborting_on_error():
            with contextlib.ExitStack() as stack:
                stack.callback(setattr, session, "call_hook", None)
                stack.callback(joinables.disable)
                joinables.enable(notifying=True)
                session.call_hook = active.intercept
                with active.running():
                    yield
                joinables.enable(notifying=False)
                joined = Joined(joinables, hooks, announcements)
                session.call_hook = joined.intercept
                self.last_joiners = joined.shadow()
            for hook in hooks:
                hook.post_hook(joinables.group.rank() in self.last_joiners)
