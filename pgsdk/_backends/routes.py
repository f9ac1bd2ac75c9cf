"""Reads a group's `backend` argument."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from pgsdk import _native
from pgsdk._backends import registry
from pgsdk._backends.api import Factory
from pgsdk._common.errors import UsageError


@dataclass(frozen=True)
class Route:
    """The backend of one device type. Its repr is the same on every rank."""

    device: str
    name: str
    factory: Factory | None = field(default=None, repr=False)  # None if it is built in

    def is_checked(self, option: bool | None) -> bool:
        """Whether ranks compare their calls, given `options["check"]`."""
        return self.device == "cpu" or (self.name != "nccl" if option is None else option)


_CPU_DEFAULT, _CUDA_DEFAULT = Route("cpu", "native"), Route("cuda", "nccl")


def routes_of(backend: object) -> tuple[Route, ...]:
    """A mapping says it all. A single backend is the CPU's, beside NCCL for CUDA."""
    if not isinstance(backend, Mapping):
        if isinstance(backend, str) and backend.strip().lower() == "nccl":
            return _CPU_DEFAULT, _CUDA_DEFAULT
        return _route("cpu", backend), _CUDA_DEFAULT
    routes = [_route(_device_type(device), choice) for device, choice in backend.items()]
    devices = [route.device for route in routes]
    if not routes or len(set(devices)) != len(devices):
        raise UsageError(f"backend must name at least one device type, and none twice: {devices}.")
    return tuple(sorted(routes, key=lambda route: route.device))


def in_words(routes: tuple[Route, ...], check: bool | None) -> str:
    """What the ranks compare in their rendezvous."""
    if routes == (_CPU_DEFAULT, _CUDA_DEFAULT) and not check:
        return "native"
    return ", ".join(
        f"{route.device}={route.name}{'' if route.is_checked(check) else ' (unchecked)'}"
        for route in routes
    )[:200]


def refuse_other_abi(name: str, version: object) -> None:
    if version != _native.ABI_VERSION:
        raise UsageError(
            f'The backend "{name}" was built for version {version} of pgsdk\'s C++ interface, but '
            f"this pgsdk has version {_native.ABI_VERSION}. Build it again, with the headers in "
            "pgsdk.get_include()."
        )


def _device_type(device: object) -> str:
    try:
        parsed = torch.device(device.strip().lower()) if isinstance(device, str) else device
    except RuntimeError:
        parsed = None
    if not isinstance(parsed, torch.device) or parsed.index is not None:
        raise UsageError(f'The keys of backend are device types, such as "cuda": not {device!r}.')
    return parsed.type


def _route(device: str, choice: object) -> Route:
    if isinstance(choice, str):
        name = choice.strip().lower()
        if name == "nccl" and device != "cuda":
            raise UsageError(f'The backend "nccl" is for "cuda", not for "{device}".')
        if name in registry.BUILT_IN:
            return Route(device, name)
        factory = registry.find(name)
    elif callable(choice):
        factory = choice
        name = getattr(getattr(choice, "func", None), "__qualname__", type(choice).__name__)
        name = getattr(choice, "__qualname__", name)
        if name in registry.BUILT_IN:
            name += "()"
    else:
        raise UsageError(
            "backend must be a name, a factory, or a dict from device type to either, "
            f"not {type(choice).__name__}."
        )
    name = re.sub(r"[^ -~]", "?", name)[-60:]
    refuse_other_abi(name, getattr(factory, "pgsdk_abi_version", _native.ABI_VERSION))
    return Route(device, name, factory)
