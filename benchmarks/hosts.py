"""Network namespaces that stand in for hosts, on a switch with a set rate and delay.

Each has tun devices, whose outgoing rate the kernel's token bucket limits. A thread here carries
the packets and delays them, as many kernels lack netem. The namespaces have no names and no route
to anything else, and vanish with this process.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# A host may have two interfaces, each on a subnet of its own.
INTERFACES = {"link0": "192.0.2", "link1": "198.51.100"}
INTERFACE = "link0"
# Jumbo frames keep the relay's work small, and headers under 1% of the bytes.
MTU = 9000
# A late timer would lose the bucket some of its rate, were it any smaller.
_BURST_SECONDS = 0.004
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_DESTINATION = slice(16, 20)  # In an IPv4 header.


class Link(NamedTuple):
    bits_a_second: float  # Out of each interface.
    delay: float  # One way, in seconds.


class Host(NamedTuple):
    namespace: str
    address: str

    def enter(self) -> None:
        """Moves this thread, and those that it starts, to the host."""
        with open(self.namespace) as handle:
            _system("setns", handle.fileno(), _CLONE_NEWNET)


def bytes_sent() -> int:
    """By the host that this thread is on, headers included."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if INTERFACE in line)


@contextlib.contextmanager
def network(count: int, link: Link, interfaces: int = 1) -> Iterator[list[Host]]:
    """Needs root and iproute2. Raises `OSError` or `CalledProcessError` without them."""
    with contextlib.ExitStack() as stack:
        # Its one thread goes through the namespaces, and then relays.
        thread = ThreadPoolExecutor(1)
        devices: dict[bytes, int] = {}
        made = []
        for number in range(1, count + 1):
            namespace = thread.submit(_make_namespace, stack).result()
            made.append(Host(namespace, f"{INTERFACES[INTERFACE]}.{number}"))
            for name, subnet in list(INTERFACES.items())[:interfaces]:
                adding = thread.submit(_add_device, name, f"{subnet}.{number}", link, stack)
                devices[socket.inet_aton(f"{subnet}.{number}")] = adding.result()
        stop = os.eventfd(0)
        stack.callback(os.close, stop)
        relaying = thread.submit(_relay, devices, link.delay, stop)
        try:
            yield made
        finally:
            os.eventfd_write(stop, 1)
            thread.shutdown()
            relaying.result()


def _make_namespace(stack: contextlib.ExitStack) -> str:
    _system("unshare", _CLONE_NEWNET)
    namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    stack.callback(os.close, namespace)
    return f"/proc/{os.getpid()}/fd/{namespace}"


def _add_device(name: str, address: str, link: Link, stack: contextlib.ExitStack) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    stack.callback(os.close, device)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    burst = max(2 * MTU, round(link.bits_a_second / 8 * _BURST_SECONDS))
    for command in (
        "ip link set lo up",
        f"ip address add {address}/24 dev {name}",
        f"ip link set {name} mtu {MTU} txqueuelen 10000 up",
        f"tc qdisc add dev {name} root tbf rate {link.bits_a_second:.0f}bit "
        f"burst {burst} latency 200ms",
    ):
        subprocess.run(command.split(), check=True, timeout=30)
    return device


def _relay(devices: dict[bytes, int], delay: float, stop: int) -> None:
    # A wire does not wait for a core. On Linux this sets the priority of one thread.
    with contextlib.suppress(PermissionError):
        os.nice(-20)
    in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
    watched = [stop, *devices.values()]
    while True:
        patience = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(watched, [], [], patience)[0]:
            if device == stop:
                return
            packet = os.read(device, MTU)
            if packet[0] >> 4 == 4 and (to := devices.get(packet[_DESTINATION])) is not None:
                in_flight.append((time.monotonic() + delay, to, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])


def _system(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
