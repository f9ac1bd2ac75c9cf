"""One membership of a group: a place won in a rendezvous, and the core that runs over it."""

import threading

import torch.distributed as dist

from pgsdk._deadline import Deadline
from pgsdk._errors import Error, RendezvousError
from pgsdk._rendezvous import join_group
from pgsdk._settings import Settings
from pgsdk.stores._introspect import prefix_name
from pgsdk.stores._text import printable


class Connection:
    def __init__(
        self, store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
    ) -> None:
        self.store = store
        self.name = printable(prefix_name(store)) or "unnamed"
        self.released = False
        self._claiming = threading.RLock()
        try:
            self.membership = membership = join_group(store, rank, size, settings, deadline)
        except Error as error:
            error.args = (f'group "{self.name}": {error}',)
            raise
        try:
            self.communicator = membership.mesh.start(
                self.name, membership.crowded, settings.heartbeat_timeout
            )
        except BaseException as error:
            membership.release()
            if type(error) is RuntimeError:  # No descriptor or thread was left for it.
                raise RendezvousError(f'group "{self.name}": {error}.') from error
            raise

    def shrink(self, minimum: int, timeout: float) -> list[int]:
        survivors = self.communicator.shrink(minimum, timeout)
        with self._claiming:
            self.membership.shrink(survivors)
        return survivors

    def release(self) -> None:
        with self._claiming:
            self.membership.release()
            self.released = True

    def close(self, patience: float | None) -> None:
        """Pending work is aborted after `patience` seconds, or else runs to its own deadline."""
        try:
            self.release()
        finally:
            self.communicator.close(patience)
