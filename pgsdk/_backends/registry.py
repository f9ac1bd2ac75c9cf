"""Finds the factory that a name stands for."""

import re
from importlib.metadata import entry_points

from pgsdk._backends.api import Factory
from pgsdk._common.errors import UsageError

BUILT_IN = ("native", "gloo", "nccl")
ENTRY_POINT_GROUP = "pgsdk.backends"
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,39}")

# Only factories are shared here. Each group makes backends of its own from them.
_registered: dict[str, Factory] = {}


def register_backend(name: str, factory: Factory, *, replace: bool = False) -> None:
    """Lets groups of this process say `backend=name`. It takes precedence over an entry point.

    `factory` is called with a `BackendContext`. A name that is taken needs `replace=True`, which
    leaves existing groups as they are.
    """
    folded = name.strip().lower() if isinstance(name, str) else ""
    if not _NAME.fullmatch(folded):
        raise UsageError(
            f"A backend's name has 1 to 40 letters, digits or signs from .-_, unlike {name!r}."
        )
    if folded in BUILT_IN:
        raise UsageError(f'The backend "{folded}" is built in, and cannot be replaced.')
    if not callable(factory):
        raise UsageError(f"A backend's factory must be callable, not {type(factory).__name__}.")
    if replace:
        _registered[folded] = factory
    elif _registered.setdefault(folded, factory) is not factory:
        raise UsageError(f'The backend "{folded}" is registered already. Pass replace=True.')


def find(name: str) -> Factory:
    """Loads no entry point but the one that is named."""
    if name in _registered:
        return _registered[name]
    installed = entry_points(group=ENTRY_POINT_GROUP)
    matches = {each.value: each for each in installed if each.name.lower() == name}
    if not matches:
        known = sorted({*BUILT_IN, *_registered, *(each.name.lower() for each in installed)})
        raise UsageError(f"unknown backend {name!r}; the known ones are {known}.")
    if len(matches) > 1:
        raise UsageError(
            f"Several packages offer the backend {name!r}: {sorted(matches)}. "
            "Uninstall all but one, or pass its factory."
        )
    ((target, entry),) = matches.items()
    try:
        factory: Factory = entry.load()
    except Exception as error:
        raise UsageError(f"The backend {name!r} failed to load {target!r}: {error!r}") from error
    if not callable(factory):
        raise UsageError(f"The entry point of the backend {name!r}, {target!r}, is not callable.")
    return factory
