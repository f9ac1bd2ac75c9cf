"""Other systems to run a command in. Each gives the words to put before that command."""

import contextlib
import errno
import os
import secrets
import struct
import time
from pathlib import Path

import pytest
from environments import Environment, run
from support import ROOT

USER = 54321  # As in many containers, no account has this number.
HOME = "/home/user"
SHM_BYTES = 64 << 20
QUOTA_CORES = 0.75
# On x86-64: ptrace, process_vm_readv, process_vm_writev, kcmp and pidfd_getfd.
TRACING_CALLS = (101, 310, 311, 312, 438)

_TOOLS = Environment("tools", "bubblewrap bash coreutils")
_PERIOD_MICROSECONDS = 100_000


def _bubblewrap(*options):
    """Namespaces with only loopback, an empty /tmp, and what `options` mount. They end with it."""
    bwrap = _TOOLS.fetch() / "bin/bwrap"
    apart = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent"]
    if (trial := run(bwrap, *apart, "--ro-bind", "/", "/", "true", check=False)).returncode:
        pytest.skip(f"this user cannot make namespaces: {trial.stdout.strip()}")
    mounts = ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
    mounts += ["--setenv", "TMPDIR", "/tmp", *_read_only("/sys", "/etc")]
    # Made one by one, the folders above the checkout are open to every user.
    mounts += [word for parent in reversed(ROOT.parents[:-1]) for word in ("--dir", parent)]
    return [bwrap, *apart, *mounts, *options]


def _read_only(*paths):
    return [word for path in paths for word in ("--ro-bind-try", path, path)]


def old_system(toolchain):
    """A root with the libraries of `toolchain`, and none of this machine's, nor its programs."""
    tools = _TOOLS.fetch() / "bin"
    return _bubblewrap(
        *("--ro-bind", toolchain.sysroot() / "lib64", "/lib64"),
        *("--ro-bind", toolchain.fetch() / "lib", "/usr/lib64"),
        *("--bind", ROOT, ROOT, "--symlink", tools / "bash", "/bin/sh"),
        *("--setenv", "PATH", f"{tools}:/bin", "--setenv", "HOME", "/tmp"),
    )


@contextlib.contextmanager
def container(folder):
    """Not root, no writing but to /tmp, no tracing, a CPU quota and a small /dev/shm.

    It also gives a function that says how often the quota has held its processes up.
    """
    if os.geteuid() != 0:
        pytest.skip("setting a CPU quota and becoming another user need root")
    (folder / "seccomp").write_bytes(_filter_that_refuses(TRACING_CALLS))
    sandbox = _bubblewrap(
        *_read_only("/usr", "/bin", "/lib", "/lib64"),
        *_read_only(ROOT),
        *("--perms", "1777", "--size", SHM_BYTES, "--tmpfs", "/dev/shm"),
        *("--perms", "0777", "--dir", HOME, "--remount-ro", "/", "--seccomp", "9"),
        *("--setenv", "HOME", HOME, "--unsetenv", "XDG_CACHE_HOME"),
        *("--unsetenv", "USER", "--unsetenv", "LOGNAME"),
        *("setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--inh-caps=-all"),
    )
    with _cgroup() as cgroup:

        def times_throttled():
            statistics = (cgroup / "cpu.stat").read_text().split()
            return int(statistics[statistics.index("nr_throttled") + 1])

        enter = 'echo $$ > "$0" && exec 9< "$1" && shift && exec "$@"'
        yield (
            ["sh", "-c", enter, cgroup / "cgroup.procs", folder / "seccomp", *sandbox],
            times_throttled,
        )


def _filter_that_refuses(calls):
    """A seccomp program, in which these system calls fail with EPERM."""
    load_call, jump_if_equal, give = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x00050000 | errno.EPERM
    jumps = [(jump_if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program = [(load_call, 0, 0, 0), *jumps, (give, 0, 0, allow), (give, 0, 0, refuse)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


@contextlib.contextmanager
def _cgroup():
    try:
        cgroup = _parent_for_a_quota() / f"pgsdk-test-{secrets.token_hex(4)}"
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made for a CPU quota: {error}")
    try:
        quota = int(QUOTA_CORES * _PERIOD_MICROSECONDS)
        if (cgroup / "cpu.max").exists():
            (cgroup / "cpu.max").write_text(f"{quota} {_PERIOD_MICROSECONDS}")
        else:
            (cgroup / "cpu.cfs_period_us").write_text(f"{_PERIOD_MICROSECONDS}")
            (cgroup / "cpu.cfs_quota_us").write_text(f"{quota}")
        yield cgroup
    finally:
        while (cgroup / "cgroup.procs").read_text():  # Those that were killed take a moment to end.
            time.sleep(0.01)
        cgroup.rmdir()


def _parent_for_a_quota():
    """This process's cgroup, or in version 2 the nearest that lets its children have a quota."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
        if "cpu" in controllers.split(","):
            return own
        for folder in () if controllers else (own, *own.parents):
            control = folder / "cgroup.subtree_control"
            if control.exists() and "cpu" in control.read_text().split():
                return folder
    raise FileNotFoundError("no cgroup of this process has the cpu controller")
