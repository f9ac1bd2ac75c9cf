"""Closes the parts of a group in turn, so that one Ctrl-C is enough for them all."""

from collections.abc import Callable, Iterable


def close_each(closers: Iterable[Callable[[float | None], None]], patience: float | None) -> None:
    """Calls each with `patience`. Once one has raised, the rest wait for no pending work."""
    rest = iter(closers)
    try:
        for close in rest:
            close(patience)
    except BaseException:
        close_each(rest, 0)
        raise
