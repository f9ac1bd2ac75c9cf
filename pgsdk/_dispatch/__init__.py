"""Gives a group a dispatcher for each membership that it has."""

from collections.abc import Callable

import torch

from pgsdk._closing import close_each
from pgsdk._connection import Connection
from pgsdk._dispatch.maker import Maker
from pgsdk._native import Dispatcher, Group, Session
from pgsdk._settings import Settings


class Dispatch:
    def __init__(
        self, group: Group, session: Session, settings: Settings, new_group: Callable[..., Group]
    ) -> None:
        """`new_group` is the constructor of `ProcessGroup`, for devices that "native" serves."""
        self._new_group = new_group
        self._session, self._settings = session, settings
        self._dispatchers: list[Dispatcher] = []
        # torch's code takes a listed device to be usable.
        usable = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        group._serve([each.device for each in settings.backend if each.device != "cuda" or usable])

    def follow(self, group: Group, connection: Connection) -> None:
        """Aborts the backends of the last membership. The new ones are made on first use."""
        settings = self._settings
        routes = [
            (r.device, r.name, r.is_checked(settings.check_devices)) for r in settings.backend
        ]
        maker = Maker(connection, settings, group.rank(), group.size(), self._new_group)
        old = self._dispatchers
        new = Dispatcher(self._session, connection.name, routes, maker)
        for dispatcher in old:
            dispatcher.retire()
        self._dispatchers = [new, *(each for each in old if each.has_threads())]

    def has_pending(self) -> bool:
        return any(dispatcher.has_pending() for dispatcher in self._dispatchers)

    def close(self, patience: float | None) -> None:
        close_each([dispatcher.close for dispatcher in self._dispatchers], patience)
