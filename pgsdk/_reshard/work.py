"""The `Work` of a reshard, which a thread of its own carries out."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from pgsdk._common.deadline import Timeout, to_seconds
from pgsdk._common.errors import DeadlineError

Outcome = concurrent.futures.Future[Any]


def wait_for_end(outcome: Outcome, seconds: float | None = None) -> bool:
    """Whether it has ended in time, well or badly."""
    with contextlib.suppress(concurrent.futures.TimeoutError, concurrent.futures.CancelledError):
        outcome.exception(seconds)
    return outcome.done()


class ReshardWork(dist.Work):
    """It has the members of `pgsdk.Work`. Its result is the target."""

    def __init__(self, outcome: Outcome, fail: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._outcome, self._fail = outcome, fail

    def wait(self, timeout: Timeout | None = None) -> bool:
        # To torch, a timedelta of zero means no timeout.
        seconds = None if timeout in (None, timedelta(0)) else to_seconds(timeout)
        if not wait_for_end(self._outcome, seconds):
            self._fail(DeadlineError(f"the wait for reshard did not end within {seconds:g} s."))
        self._outcome.result()
        return True

    def result(self) -> Any:
        return self._outcome.result()

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self.is_completed() else None

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future()

        def complete(outcome: Outcome) -> None:
            if isinstance(error := outcome.exception(), Exception):
                future.set_exception(error)
            else:
                future.set_result(outcome.result())

        self._outcome.add_done_callback(complete)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        # Cancelling the task leaves the reshard pending, as it does other collectives.
        return asyncio.shield(asyncio.wrap_future(self._outcome)).__await__()

    def __repr__(self) -> str:
        state = "done" if self.is_success() else "failed" if self.is_completed() else "pending"
        return f"<pgsdk.Work reshard(), {state}>"
