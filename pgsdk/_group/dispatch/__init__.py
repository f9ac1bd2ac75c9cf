"""Gives a group a dispatcher for each membership that it has."""

from collections.abc import Callable

import torch

from pgsdk._common.atomic import Step, appending
from pgsdk._common.closing import close_each
from pgsdk._group.dispatch.maker import Maker
from pgsdk._group.membership import Membership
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

    def prepare(self, membership: Membership) -> Step:
        """Aborts the present backends, and gives the step that turns to `membership` once the
        session has. Its backends are made on first use."""
        settings = self._settings
        routes = [
            (r.device, r.name, r.is_checked(settings.check_devices)) for r in settings.backend
        ]
        maker = Maker(membership, settings, self._new_group)
        for dispatcher in self._dispatchers:
            dispatcher.retire()
        self._dispatchers = [each for each in self._dispatchers if each.has_threads()]
        name = membership.connection.name
        return appending(self._dispatchers, Dispatcher, self._session, name, routes, maker)

    def has_pending(self) -> bool:
        return any(dispatcher.has_pending() for dispatcher in self._dispatchers)

    def close(self, patience: float | None) -> None:
        close_each([dispatcher.close for dispatcher in self._dispatchers], patience)
