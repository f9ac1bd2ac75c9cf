"""What the rendezvous asks about a store, through any wrappers."""

from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist

from pgsdk.stores._memory import MemoryStore
from pgsdk.stores._store import Store, View, layers, root_of
from pgsdk.stores._tcp import TCPStore


def server_host(store: dist.Store) -> str | None:
    """The host of the store's server, or None if it is not known."""
    root = root_of(store)
    if isinstance(root, MemoryStore | dist.HashStore):
        return "127.0.0.1"
    host = getattr(root, "host", None) if isinstance(root, Store | dist.TCPStore) else None
    return host if isinstance(host, str) else None


def server_port(store: dist.Store) -> int | None:
    """The port of a `TCPStore`, ours or torch's."""
    root = root_of(store)
    return root.port if isinstance(root, TCPStore | dist.TCPStore) else None


def is_confined(store: dist.Store) -> bool:
    """Whether reaching this store only by loopback means that all its clients are on this host.

    Other servers may be behind a local proxy or tunnel.
    """
    return isinstance(root_of(store), TCPStore | MemoryStore | dist.HashStore)


def prefix_name(store: dist.Store) -> str:
    """The chain of names, unescaped. torch's PrefixStore does not tell its name."""
    views = [layer for layer in layers(store) if isinstance(layer, View)]
    return "/".join(name for view in reversed(views) for name in view._names)


def surely_apart(first: dist.Store, second: dist.Store) -> bool:
    """Whether two stores cannot have the same prefix, judging by their last names."""
    names = [store._names[::-1] if isinstance(store, View) else () for store in (first, second)]
    return any(one != other for one, other in zip(*names, strict=False))


def in_rendezvous(store: dist.Store) -> AbstractContextManager[None]:
    """Makes a closing `TCPStore` server wait briefly for the block to end. It never raises."""
    root = root_of(store)
    return root._in_rendezvous() if isinstance(root, TCPStore) else nullcontext()
