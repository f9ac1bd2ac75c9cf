"""What the rendezvous asks about a store, through any wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from pgsdk.stores import _torch
from pgsdk.stores._base import Store
from pgsdk.stores._memory import MemoryStore
from pgsdk.stores._prefix import View, layers
from pgsdk.stores._tcp import TCPStore


def server_host(store: _torch.Store) -> str | None:
    """The host of the store's server, or None if it is not known."""
    *_, root = layers(store)
    if isinstance(root, MemoryStore | _torch.HashStore):
        return "127.0.0.1"
    host = getattr(root, "host", None) if isinstance(root, Store | _torch.TCPStore) else None
    return host if isinstance(host, str) else None


def server_port(store: _torch.Store) -> int | None:
    """The port of a `TCPStore`, ours or torch's."""
    *_, root = layers(store)
    return root.port if isinstance(root, TCPStore | _torch.TCPStore) else None


def is_confined(store: _torch.Store) -> bool:
    """Whether reaching this store only by loopback means that all its clients are on this host.

    Other servers may be behind a local proxy or tunnel.
    """
    *_, root = layers(store)
    return isinstance(root, TCPStore | MemoryStore | _torch.HashStore)


def prefix_name(store: _torch.Store) -> str:
    """The chain of names, unescaped. torch's PrefixStore does not tell its name."""
    views = [layer for layer in layers(store) if isinstance(layer, View)]
    return "/".join(name for view in reversed(views) for name in view._names)


def surely_apart(first: _torch.Store, second: _torch.Store) -> bool:
    """Whether two stores cannot have the same prefix, judging by their last names."""
    names = [store._names[::-1] if isinstance(store, View) else () for store in (first, second)]
    return any(one != other for one, other in zip(*names, strict=False))


@contextmanager
def in_rendezvous(store: _torch.Store) -> Iterator[None]:
    """Makes a closing `TCPStore` server wait briefly for the block to end. It never raises."""
    *_, root = layers(store)
    with root._in_rendezvous() if isinstance(root, TCPStore) else nullcontext():
        yield
