"""Gives a group a C++ dispatcher, which runs its backends, for each membership that it has."""

from collections.abc import Callable

import torch

from pgsdk._common.atomic import Step, appending
from pgsdk._common.closing import close_each
from pgsdk._group.dispatch.builder import BackendBuilder
from pgsdk._group.membership import Membership
from pgsdk._native import Dispatcher, Group, Session
from pgsdk._settings import Settings


class Dispatchers:
    def __init__(
        self, group: Group, session: Session, settings: Settings, new_group: Callable[..., Group]
    ) -> None:
        """`new_group` is the constructor of `ProcessGroup`, for devices that "native" serves."""
        self._new_group = new_group
        self._session, self._settings = session, settings
        self._all: list[Dispatcher] = []
        # torch assumes that every device that a group lists is usable.
        usable = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        group._serve([each.device for each in settings.backend if each.device != "cuda" or usable])

    def prepare(self, membership: Membership) -> Step:
        """Aborts the current backends, and returns the step that adds a dispatcher for
        `membership`. That step must run after the session has switched."""
        settings = self._settings
        specs = [(r.device, r.name, r.is_checked(settings.check_devices)) for r in settings.backend]
        builder = BackendBuilder(membership, settings, self._new_group)
        for dispatcher in self._all:
            dispatcher.retire()
        self._all = [each for each in self._all if each.has_threads()]
        name = membership.context.name
        return appending(self._all, Dispatcher, self._session, name, specs, builder)

    def has_pending(self) -> bool:
        return any(dispatcher.has_pending() for dispatcher in self._all)

    def close(self, linger: float | None) -> None:
        close_each([dispatcher.close for dispatcher in self._all], linger)
