"""`ProcessGroup`: how one is made and ended. Its operations are in C++."""

from collections.abc import Mapping
from typing import NoReturn

import torch.distributed as dist
from typing_extensions import Self

from pgsdk import _work  # noqa: F401  (makes Work awaitable)
from pgsdk._deadline import Timeout, to_seconds
from pgsdk._errors import Error, UsageError
from pgsdk._launchers import find_launch
from pgsdk._lifetime import Lifetime
from pgsdk._native import Group, Session
from pgsdk._rendezvous import join_group
from pgsdk._settings import Settings, checked_place
from pgsdk.stores._introspect import prefix_name
from pgsdk.stores._text import printable


class ProcessGroup(Group):
    """A group of `size` ranks that meet through `store`. Every method is safe from any thread.

    It returns once all ranks are connected. The store's prefix names this group alone until it is
    closed. With `rank=None`, ranks are given out on arrival. `timeout` bounds the rendezvous, and
    each operation that has none of its own. With a `secret`, or `PGSDK_SECRET`, only ranks that
    know it can join. `options` takes `transport` ("auto" or "tcp") and `host`, the address to
    listen on.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int | None = None,
        size: int | None = None,
        *,
        backend: str | Mapping[str, str] = "native",
        timeout: Timeout = 300,
        secret: str | bytes | None = None,
        options: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(store, dist.Store):
            raise UsageError(f"store must be a Store, not {type(store).__name__}.")
        rank, size = checked_place(rank, size)
        settings = Settings.check(backend, timeout, secret, options)
        name = printable(prefix_name(store)) or "unnamed"
        try:
            membership = join_group(store, rank, size, settings)
        except Error as error:
            error.args = (f'group "{name}": {error}',)
            raise
        try:
            session = Session(membership.mesh, name, membership.crowded, settings.timeout)
        except BaseException:
            membership.release()
            raise
        super().__init__(store, session)
        self._name = name
        self._session = session
        self._lifetime = Lifetime(self, session, membership)

    @classmethod
    def from_env(
        cls,
        prefix: str = "default",
        *,
        backend: str | Mapping[str, str] = "native",
        timeout: Timeout = 300,
        secret: str | bytes | None = None,
        options: Mapping[str, str] | None = None,
    ) -> Self:
        """The group of all processes that torchrun, mpirun or Slurm started.

        Give each such group that is open at the same time its own `prefix`.
        """
        launch = find_launch()
        rank, size = checked_place(launch.rank, launch.size)
        store = launch.open_store(timeout).prefix(prefix)
        return cls(
            store, rank, size, backend=backend, timeout=timeout, secret=secret, options=options
        )

    def errored(self) -> Error | None:
        """The failure that ended this group's work, or None while it is sound."""
        return self._session.failure()

    def set_timeout(self, timeout: Timeout) -> None:
        """Sets the timeout of later operations that have none of their own."""
        self._session.set_timeout(to_seconds(timeout))

    def close(self) -> None:
        """Frees the prefix, lets issued work end, then frees everything else."""
        self._lifetime.close(None)

    def shutdown(self) -> None:
        """torch's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the peers may never join in, so pending work is aborted.
        self._lifetime.close(None if kind is None else 0)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A ProcessGroup cannot be copied or pickled. Make one in each process.")

    def __repr__(self) -> str:
        return f'<pgsdk.ProcessGroup "{self._name}", rank {self.rank()} of {self.size()}>'
