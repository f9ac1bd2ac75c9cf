"""The methods of `ProcessGroup` that show what it is doing."""

import os
from collections.abc import Callable
from pathlib import Path

from pgsdk._common.errors import Error
from pgsdk._group.instrumentation import HookHandle, Instrumentation
from pgsdk._trace.records import Record, Stats


class IntrospectionMixin:
    _instrumentation: Instrumentation

    def records(self) -> list[Record]:
        """This rank's latest 1,024 operations and any older pending ones, in order of issue.

        `PGSDK_RECORDS` sets how many are kept. They outlast a failure, `shrink` and `close`.
        """
        return self._instrumentation.status().records

    def stats(self) -> Stats:
        """Counts, bytes and times since the group was made or reconfigured."""
        return self._instrumentation.status(0).stats

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Writes `records()` for `python -m pgsdk timeline`, and returns the file's path.

        If `path` is a folder or ends in a slash, each rank and group gets a file of its own there.
        """
        return self._instrumentation.save_trace(path)

    def on_start(self, hook: Callable[[Record], object]) -> HookHandle:
        """Calls `hook` just before each operation is issued, on the thread that issues it.

        What it raises is logged, and the operation goes on.
        """
        return self._instrumentation.add("start", hook)

    def on_end(self, hook: Callable[[Record], object]) -> HookHandle:
        """Calls `hook` after each operation has ended, well or badly, on a thread of the group's.

        No operation waits for it, and what it raises is logged.
        """
        return self._instrumentation.add("end", hook)

    def on_failure(self, hook: Callable[[Error], object]) -> HookHandle:
        """Calls `hook` with the error whenever the group fails from now on, even while it is idle.

        It runs as the hooks of `on_end` do, and may call `shrink`, `reconfigure` or `close`.
        """
        return self._instrumentation.add("failure", hook)
