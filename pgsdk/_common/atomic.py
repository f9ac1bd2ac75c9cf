"""Makes steps atomic, although Ctrl-C can raise an exception between any two bytecodes."""

import collections
import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

Step = Callable[[], object]


def atomically(*steps: Step) -> None:
    """Calls `steps` with no bytecode between them, so no signal handler or thread can come between.

    Each must be a native function that keeps the GIL and does not fail, or a `partial` of one.
    """
    collections.deque(map(operator.methodcaller("__call__"), steps), maxlen=0)


def appending(results: list[T], function: Callable[..., T], *arguments: Any) -> Step:
    """A step that calls `function`, and appends the result before an interrupt can lose it."""
    return partial(results.extend, itertools.starmap(function, [arguments]))


def repeat_if_interrupted(step: Step) -> None:
    """If `step` is interrupted, calls it again before raising. It must be idempotent."""
    try:
        step()
    except BaseException:
        step()
        raise
