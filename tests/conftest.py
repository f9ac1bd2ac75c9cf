import signal

from pgsdk._build import built_extension


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart():
    """Compiling the core takes minutes, which must not count against the first test's limit."""
    built_extension()
