"""Lowers this process's limits for a while."""

import contextlib
import os
import resource
import threading

from support.harness import memory


@contextlib.contextmanager
def limited(which, value):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


def lowest_free_descriptor():
    os.close(number := os.open(os.devnull, os.O_RDONLY))
    return number


@contextlib.contextmanager
def no_room_for_a_thread():
    """A thread's stack is address space, which limits root too."""
    over = threading.Event()
    with limited(resource.RLIMIT_AS, memory("VmSize") + (2 << 20)):
        with contextlib.suppress(RuntimeError):  # libc keeps the stacks of threads that have ended.
            while True:
                threading.Thread(target=over.wait, daemon=True).start()
        try:
            yield
        finally:
            over.set()
