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
class BackendSpec:
    """The backend of one device type. Its repr is the same on every rank."""

    device: str
    name: str
    factory: Factory | None = field(default=None, repr=False)  # None if it is built in

    def is_checked(self, option: bool | None) -> bool:
        """Whether ranks compare their calls, given `options["check"]`."""
        return self.device == "cpu" or (self.name != "nccl" if option is None else option)


_CPU_DEFAULT, _CUDA_DEFAULT = BackendSpec("cpu", "native"), BackendSpec("cuda", "nccl")


def parse_backend(backend: object) -> tuple[BackendSpec, ...]:
    """A mapping names each device type's backend. A single one is for the CPU, beside NCCL."""
    if not isinstance(backend, Mapping):
        if isinstance(backend, str) and backend.strip().lower() == "nccl":
            return _CPU_DEFAULT, _CUDA_DEFAULT
        return _spec("cpu", backend), _CUDA_DEFAULT
    specs = [_spec(_device_type(device), choice) for device, choice in backend.items()]
    devices = [spec.device for spec in specs]
    if not specs or len(set(devices)) != len(devices):
        raise UsageError(f"backend must name at least one device type, and none twice: {devices}.")
    return tuple(sorted(specs, key=lambda spec: spec.device))


def describe_backends(specs: tuple[BackendSpec, ...], check: bool | None) -> str:
    """The text that the ranks compare in their rendezvous."""
    if specs == (_CPU_DEFAULT, _CUDA_DEFAULT) and not check:
        return "native"
    return ", ".join(
        f"{spec.device}={spec.name}{'' if spec.is_checked(check) else ' (unchecked)'}"
        for spec in specs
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


def _spec(device: str, choice: object) -> BackendSpec:
    if isinstance(choice, str):
        name = choice.strip().lower()
        if name == "nccl" and device != "cuda":
            raise UsageError(f'The backend "nccl" is for "cuda", not for "{device}".')
        if name in registry.BUILT_IN:
            return BackendSpec(device, name)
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
    return BackendSpec(device, name, factory)
