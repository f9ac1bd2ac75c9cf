"""`Work`, with what lets asyncio await it, and `PreparedCall`."""

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any

from pgsdk._native import PreparedCall, Work

__all__ = ["PreparedCall", "Work"]


async def _result(work: Work) -> Any:
    if not work.is_completed():
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have closed since.
                loop.call_soon_threadsafe(ended.set)

        try:
            work._call_at_end(wake)
            await ended.wait()
        except BaseException:
            work._cancel()
            raise
    return work.result()


def _await(work: Work) -> Generator[Any, None, Any]:
    """Gives `result()`. Cancelling the task withdraws a recv, and leaves all else pending."""
    return _result(work).__await__()


Work.__await__ = _await  # type: ignore[method-assign,assignment]
Work.__module__ = PreparedCall.__module__ = "pgsdk"
