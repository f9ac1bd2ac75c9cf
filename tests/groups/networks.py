"""Network namespaces that stand in for hosts. They have no route to anything else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")
_CLONE_NEWNET = 0x40000000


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
def two_hosts():
    with namespace() as first, namespace() as second:
        if first is None:
            pytest.skip("making a network namespace needs iproute2 and root")
        pair = ("type", "veth", "peer", "name", "eth0", "netns", second)
        ip("-n", first, "link", "add", "name", "eth0", *pair)
        for name, address in zip((first, second), ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
        yield first, second


def cut(hosts):
    """Each host sends to a hardware address that nobody has, so packets vanish without a sign."""
    for name, other in zip(hosts, reversed(ADDRESSES), strict=True):
        ip("-n", name, "neighbour", "replace", other, "lladdr", "02:00:00:00:00:01", "dev", "eth0")


def enter(name):
    """Moves this thread, and those that it starts, to that host. There, pgsdk picks its address."""
    with open(f"/run/netns/{name}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), _CLONE_NEWNET) == 0
    del os.environ["PGSDK_HOST"]
