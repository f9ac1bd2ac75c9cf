"""A client for cleaning up in a store whose server may have gone. It prints nothing.

torch's TCPStore client prints a C++ stack trace for each request that fails, and the rank that
serves the store is often the first to exit.
"""

import contextlib
import socket
from collections.abc import Iterator

import torch.distributed as dist

from pgsdk._native import prefix_of
from pgsdk.stores import TCPStore
from pgsdk.stores._store import View, layers


@contextlib.contextmanager
def quiet_client(store: dist.Store, seconds: float) -> Iterator[dist.Store | None]:
    """The keys of `store`, through our client in place of torch's. None if the server is gone."""
    *wrappers, root = layers(store)
    if not isinstance(root, dist.TCPStore):
        yield store
        return
    try:
        # A client would wait for the server to start.
        socket.create_connection((root.host, root.port), seconds).close()
    except ConnectionError:
        yield None
        return
    with TCPStore(root.host, root.port, timeout=seconds) as client:
        chain: list[dist.Store] = [client]
        for wrapper in reversed(wrappers):
            if isinstance(wrapper, View):
                chain.append(View(chain[-1], *wrapper._names))
            else:
                chain.append(dist.PrefixStore(prefix_of(wrapper).decode(), chain[-1]))
        yield chain[-1]
