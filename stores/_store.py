"""The public `Store`, and the views of it that `prefix` and `clone` return."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from pgsdk._common.errors import Error, StoreError, UsageError
from pgsdk._common.text import printable
from pgsdk.stores import _keepalive
from pgsdk.stores._base import BaseStore, checked_key, seconds_of
from pgsdk.stores._call import Call

T = TypeVar("T")

# The key that a group claims its prefix with. Slashes before it are not escaped, because torch's
# PrefixStore adds them. So a chain of names has one claim key, whichever class added each name.
CLAIM_KEY = "pgsdk.claim"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("/", "%2F")


def _escape_key(key: str) -> str:
    return key.replace("%", "%25") if key.endswith("/" + CLAIM_KEY) else _escape(key)


class Store(BaseStore):
    """A key-value store that ranks meet through. Every method is safe from any thread.

    A subclass calls `super().__init__()` and writes `_read`, `_swap` and `_keys`. It may also write
    `_watch`, so that waits do not poll, and `_close`. The other underscored methods have generic
    versions that a subclass replaces where its server has something better.
    """

    def prefix(self, name: str) -> "PrefixStore":
        """A view of this store whose keys are apart from those of every other name."""
        return PrefixStore(name, self)

    def clone(self) -> "Store":
        """A view of the same keys with a timeout of its own. Closing it leaves this store open."""
        return View(self)


class View(Store):
    """The keys of any torch store under a chain of names, with its own timeout and `close()`."""

    def __init__(self, store: dist.Store, *names: str, owns_store: bool = False) -> None:
        if not isinstance(store, dist.Store):
            raise UsageError(f"Expected a torch.distributed.Store, not {type(store).__name__}.")
        super().__init__(timeout=seconds_of(store))
        if isinstance(store, Store):
            store._call("making a view")
            self._made_from = store
        if not all(checked_key(name, "prefix") for name in names):
            raise UsageError("A store prefix must not be empty.")
        # Nested views are flattened, or the inner one would escape the outer one's separator.
        if isinstance(store, View):
            names = store._names + names
            store = store.underlying_store
        self.underlying_store: dist.Store = store
        self._names: tuple[str, ...] = names
        self._inner: Any = store  # torch's stubs lack half of the methods.
        self._path = "".join(_escape(name) + "/" for name in names)
        self._owns_store = owns_store
        root = root_of(store)
        # torch's own waits ignore Ctrl-C and hold the connection, so those stores are polled.
        self._polls = not isinstance(root, Store)
        if isinstance(root, Store):
            self.max_value_bytes = root.max_value_bytes
        _keepalive.add_dependencies(self, store, self._made_from)

    def __repr__(self) -> str:
        return repr(self._inner) + "".join(f'.prefix("{printable(n)}")' for n in self._names)

    def _full(self, key: str) -> str:
        return checked_key(self._path + _escape_key(key)) if self._names else key

    def _forward(self, call: Call, method: Callable[..., T], *args: object) -> T:
        try:
            with call.inherited():
                return method(*args)
        except Error:
            raise
        except (RuntimeError, ValueError) as error:
            raise StoreError(f"{call} failed: {printable(error)}") from error

    def _set(self, key: str, value: bytes, call: Call) -> None:
        self._forward(call, self._inner.set, self._full(key), value)

    def _get(self, key: str, call: Call) -> bytes:
        if self._polls:
            self._wait([key], call)
        return bytes(self._forward(call, self._inner.get, self._full(key)))

    def _multi_get(self, keys: list[str], call: Call) -> list[bytes]:
        if self._polls:
            self._wait(keys, call)
        return list(self._forward(call, self._inner.multi_get, [self._full(k) for k in keys]))

    def _check(self, keys: list[str], call: Call) -> bool:
        return bool(self._forward(call, self._inner.check, [self._full(k) for k in keys]))

    def _wait(self, keys: list[str], call: Call) -> None:
        if self._polls:
            super()._wait(keys, call)
        else:
            timeout = timedelta(seconds=call.seconds)
            self._forward(call, self._inner.wait, [self._full(k) for k in keys], timeout)

    def _add(self, key: str, amount: int, call: Call) -> int:
        return int(self._forward(call, self._inner.add, self._full(key), amount))

    def _compare_set(self, key: str, expected: bytes, desired: bytes, call: Call) -> bytes:
        full = self._full(key)
        return bytes(self._forward(call, self._inner.compare_set, full, expected, desired))

    def _append(self, key: str, value: bytes, call: Call) -> None:
        self._forward(call, self._inner.append, self._full(key), value)

    def _delete(self, key: str, call: Call) -> bool:
        return bool(self._forward(call, self._inner.delete_key, self._full(key)))

    def _keys(self, call: Call) -> Iterator[str]:
        for full in self._forward(call, self._inner.list_keys):
            if not self._names:
                yield full
            elif full.startswith(self._path):
                escaped = full[len(self._path) :]
                key = escaped.replace("%2F", "/").replace("%25", "%")
                if _escape_key(key) == escaped:  # Otherwise it belongs to a longer chain.
                    yield key

    def _close(self) -> None:
        if self._owns_store:
            self._inner.close()


class PrefixStore(View):
    """The keys of `store` under `name`. Two different chains of names never share a key.

    It starts with `store`'s timeout. Closing it leaves `store` open.
    """

    def __init__(self, name: str, store: dist.Store) -> None:
        super().__init__(store, name)


def layers(store: dist.Store) -> Iterator[dist.Store]:
    """`store`, then each store under it."""
    yield store
    while isinstance(store, View | dist.PrefixStore):
        store = store.underlying_store
        yield store


def root_of(store: dist.Store) -> dist.Store:
    """The store under all views, ours and torch's."""
    return [*layers(store)][-1]
