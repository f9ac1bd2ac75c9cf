"""Tells when an error comes from a limit on this process, and names that limit."""

import errno
import os
import resource

_NO_THREAD = ("can't start new thread", os.strerror(errno.EAGAIN))


def shortage(error: object) -> str | None:
    """A sentence on the limit that `error` ran into, if any.

    It reads the message, because errors from the core, torch and stores do not keep an errno.
    """
    text = str(error)
    if os.strerror(errno.ENFILE) in text:
        return "This machine has run out of file descriptors: raise fs.file-max."
    if os.strerror(errno.EMFILE) in text:
        limit = _limit(resource.RLIMIT_NOFILE)
        return f"This process has run out of file descriptors: raise `ulimit -n`, which is {limit}."
    if any(words in text for words in _NO_THREAD):
        return (
            "This process cannot start a thread: raise `ulimit -u`, which is "
            f"{_limit(resource.RLIMIT_NPROC)}, its cgroup's pids.max, or `ulimit -v`."
        )
    if os.strerror(errno.ENOMEM) in text:
        return "This process has run out of memory: raise `ulimit -v`, or its cgroup's memory.max."
    return None


def explain(error: BaseException) -> str:
    """The message of a system error, with advice if it ran into one of the process's limits."""
    text = os.strerror(errno.ENOMEM) if isinstance(error, MemoryError) else str(error).rstrip(".")
    advice = None if "ulimit" in text else shortage(text)
    return f"{text}. {advice}" if advice else f"{text}."


def raise_if_shortage(error: OSError) -> None:
    """Raises `error` if a local limit caused it, so that no peer or network is blamed."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        raise error


def _limit(kind: int) -> str:
    soft, _ = resource.getrlimit(kind)
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)
