"""Chooses the addresses at which a rank's peers may reach it."""

import contextlib
import ctypes
import errno
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import RendezvousError
from pgsdk._common.limits import raise_if_shortage
from pgsdk._common.text import printable
from pgsdk._common.threads import BackgroundCall, within
from pgsdk._settings import Interfaces, Settings
from pgsdk.stores._connection import is_literal
from pgsdk.stores._introspect import is_confined, server_host, server_port

MAX_ADDRESSES = 16
REACH_ADVICE = "To choose another address, set PGSDK_INTERFACE or PGSDK_HOST on that host."

# The host's own name only adds a second choice, so a slow name service is not waited for.
_OWN_NAME_SECONDS = 1.0
# A loopback address that no server is likely to be given.
_SPARE_LOOPBACK = "127.255.255.254"
_IFF_UP = 1
_LINK_LOCAL = re.compile(r"fe[89ab][0-9a-f]:")
_LIBC = ctypes.CDLL(None, use_errno=True)


def own_addresses(store: dist.Store, settings: Settings, deadline: Deadline) -> tuple[str, ...]:
    """The addresses to advertise, best first. There are several only where it is in doubt."""
    if settings.host is not None:
        return (_of_host(settings.host, deadline),)
    if settings.interfaces is not None:
        return (_of_interfaces(settings.interfaces)[0],)
    host, port = server_host(store), server_port(store)
    targets = [] if host is None else _resolve_if_known(host, deadline)
    source = next(filter(None, map(source_towards, targets)), None)
    # If the store may be on this host, peers could be reaching it by any of this host's addresses.
    in_doubt = (host is not None and not source) or (port is not None and _served_everywhere(port))
    if source and is_loopback(source) and not in_doubt and is_confined(store):
        return (source,)
    found = [source, _of_own_name(deadline)]
    if in_doubt:
        found += [address for _, address in _interface_addresses()]
    usable = [each for each in found if each and not is_loopback(each) and _is_usable(each)]
    fallback = source if source and is_loopback(source) else "127.0.0.1"
    return tuple(dict.fromkeys(usable))[:MAX_ADDRESSES] or (fallback,)


def parallel_addresses(settings: Settings) -> list[str]:
    """The addresses of the chosen interfaces after the first."""
    wanted = settings.interfaces
    return _of_interfaces(wanted)[1:] if wanted is not None and len(wanted.names) > 1 else []


def listening_address(addresses: Sequence[str]) -> str:
    """Where to listen so as to be reached at each of `addresses`."""
    if len(addresses) == 1:
        return addresses[0]
    return "::" if socket.AF_INET6 in map(family_of, addresses) else "0.0.0.0"


def worth_trying(addresses: Sequence[str]) -> list[str]:
    """A peer's addresses, without those that this host has too, such as Docker's bridge."""
    if len(addresses) == 1:
        return list(addresses)
    return [each for each in addresses if source_towards(each) != each] or list(addresses)


def is_elsewhere(host: str, deadline: Deadline) -> bool:
    """Whether `host` has addresses, and none of them is this host's."""
    addresses = _resolve_if_known(host, deadline)
    sources = [source_towards(address) for address in addresses]
    own = [s for s, a in zip(sources, addresses, strict=True) if s and (s == a or is_loopback(s))]
    return bool(addresses) and not own


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_towards(address: str) -> str | None:
    """This host's address on the route to `address`, if there is a route."""
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # Only looks up the route: nothing is sent.
            return _plain(probe.getsockname()[0])
    except OSError as error:
        raise_if_shortage(error)
        return None


def _plain(address: str) -> str:
    parsed = ipaddress.ip_address(address)
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def _is_usable(address: str) -> bool:
    """A link-local IPv6 address needs a scope, which means nothing on another host."""
    return not _LINK_LOCAL.match(address)


def _of_host(host: str, deadline: Deadline) -> str:
    try:
        address = _resolve(host, deadline)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise RendezvousError(f"the host {host!r} has no address: {error}.") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise RendezvousError(f"the host must be one that peers can reach, not {host!r}.")
    return address


def _of_interfaces(wanted: Interfaces) -> list[str]:
    """The first address of each of them that this host has."""
    present = _interface_addresses()
    first = dict(reversed(present))
    if found := dict.fromkeys(first[name] for name in wanted.names if name in first):
        return list(found)
    known = ", ".join(dict.fromkeys(interface for interface, _ in present))
    raise RendezvousError(
        f"{wanted.setting} is {','.join(wanted.names)!r}, but no such interface is up and has an "
        f"address on {printable(socket.gethostname())}. These do: {printable(known)}."
    )


def _of_own_name(deadline: Deadline) -> str | None:
    """The address that this host's own name resolves to, which is the one that Gloo uses."""
    lookup = BackgroundCall(lambda: _look_up(socket.gethostname()))
    patience = Deadline(_OWN_NAME_SECONDS)
    while not lookup.wait(min(deadline.next_wait(), patience.remaining())):
        if patience.expired() or deadline.expired():
            return None
    with contextlib.suppress(socket.gaierror, UnicodeError):
        return next((each for each in lookup.result() if source_towards(each) == each), None)
    return None


def _resolve_if_known(host: str, deadline: Deadline) -> list[str]:
    with contextlib.suppress(socket.gaierror, UnicodeError):
        return _resolve(host, deadline)
    return []


def _resolve(host: str, deadline: Deadline) -> list[str]:
    host = host.strip("[]")
    if is_literal(host):
        return _look_up(host)
    return within(deadline, "the name service", lambda: _look_up(host))


def _look_up(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = dict.fromkeys(_plain(str(entry[4][0])) for entry in found)
    return sorted(addresses, key=family_of)  # Those of IPv4 come first.


def _served_everywhere(port: int) -> bool:
    """Whether something on this host listens at `port` on all of its addresses."""
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_SPARE_LOOPBACK, port))
    except OSError as error:
        raise_if_shortage(error)
        return error.errno == errno.EADDRINUSE
    return False


class _Entry(ctypes.Structure):
    """The start of libc's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interface_addresses() -> list[tuple[str, str]]:
    """The name and address of each interface that is up. Those of IPv4 come first."""
    first = ctypes.c_void_p()
    if _LIBC.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        found = [(name, address) for name, address in _entries(first.value) if _is_usable(address)]
    finally:
        _LIBC.freeifaddrs(first)
    return sorted(found, key=lambda entry: family_of(entry[1]))


def _entries(pointer: int | None) -> Iterator[tuple[str, str]]:
    # Where the address lies in a `sockaddr_in` and in a `sockaddr_in6`, and its length.
    layouts: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    while pointer:
        entry = _Entry.from_address(pointer)
        if entry.address and entry.flags & _IFF_UP:
            family = ctypes.c_ushort.from_address(entry.address).value
            if family in layouts:
                offset, length = layouts[family]
                packed = ctypes.string_at(entry.address + offset, length)
                yield os.fsdecode(entry.name), socket.inet_ntop(family, packed)
        pointer = entry.next
