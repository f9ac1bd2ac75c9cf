"""The conformance suites' assertions, which need no pytest."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def raises(kind: type[BaseException], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert text in str(error), f"expected {text!r} in: {error}"
    else:
        raise AssertionError(f"expected {kind.__name__}")


def equal(got: object, expected: object) -> None:
    # pytest does not explain a failed assert outside a test module.
    assert got == expected, f"got {got!r:.200}, expected {expected!r:.200}"
