"""Network namespaces that stand in for hosts. They have no route to anything else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import socket
import subprocess
import tempfile

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")
_CLONE_NEWNET, _CLONE_NEWUTS, _CLONE_NEWNS = 0x40000000, 0x4000000, 0x20000


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)


@contextlib.contextmanager
def namespace():
    """The name of a new namespace with only loopback, or None if one cannot be made."""
    name = f"pgsdk-test-{secrets.token_hex(4)}"
    command = ["ip", "netns", "add", name]
    if not shutil.which("ip") or subprocess.run(command, capture_output=True).returncode:
        yield None
        return
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextlib.contextmanager
def hosts_apart(count):
    with contextlib.ExitStack() as stack:
        names = [stack.enter_context(namespace()) for _ in range(count)]
        if None in names:
            pytest.skip("making a network namespace needs iproute2 and root")
        yield tuple(names)


def cable(hosts, addresses, device="eth0"):
    """Joins two hosts, each of which gets an interface of that name."""
    pair = ("type", "veth", "peer", "name", device, "netns", hosts[1])
    ip("-n", hosts[0], "link", "add", "name", device, *pair)
    for name, address in zip(hosts, addresses, strict=True):
        suffix = [f"{address}/64", "nodad"] if ":" in address else [f"{address}/24"]
        ip("-n", name, "address", "add", *suffix, "dev", device)
        ip("-n", name, "link", "set", device, "up")


@contextlib.contextmanager
def two_hosts():
    with hosts_apart(2) as hosts:
        cable(hosts, ADDRESSES)
        yield hosts


def cut(hosts):
    """Each host sends to a hardware address that nobody has, so packets vanish without a sign."""
    for name, other in zip(hosts, reversed(ADDRESSES), strict=True):
        ip("-n", name, "neighbour", "replace", other, "lladdr", "02:00:00:00:00:01", "dev", "eth0")


def enter(name):
    """Moves this thread, and those that it starts, to that host. There, pgsdk picks its address."""
    with open(f"/run/netns/{name}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), _CLONE_NEWNET) == 0
    del os.environ["PGSDK_HOST"]


def name_host(hostname, *entries):
    """Gives this thread, and what it starts, a host name, and these names alone to look up."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWUTS | _CLONE_NEWNS) == 0
    socket.sethostname(hostname)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    files = {"hosts": ["127.0.0.1 localhost", *entries], "nsswitch.conf": ["hosts: files"]}
    for name, lines in files.items():
        with tempfile.NamedTemporaryFile("w") as file:
            print(*lines, sep="\n", file=file, flush=True)
            os.chmod(file.name, 0o644)
            subprocess.run(["mount", "--bind", file.name, f"/etc/{name}"], check=True)


def sent_by(device):
    """The bytes that have left this thread's host by that interface."""
    with open("/proc/thread-self/net/dev") as table:
        return next(int(line.split()[9]) for line in table if f"{device}:" in line)
