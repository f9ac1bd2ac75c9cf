"""Checks what a group is made with, and fills in what the environment says."""

import contextlib
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch.distributed as dist

from pgsdk._backends.specs import BackendSpec, describe_backends, parse_backend
from pgsdk._common.deadline import to_seconds
from pgsdk._common.errors import UsageError
from pgsdk._native import MAX_RANKS, MAX_STREAMS

_OPTIONS = (
    "transport",
    "host",
    "interface",
    "streams",
    "heartbeat_timeout",
    "compression",
    "check",
    "backend",
)
_TRANSPORTS = ("auto", "tcp")
_COMPRESSIONS = ("bf16", "int8")
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Interfaces:
    """A host uses those of `names` that it has. `setting` is where they came from."""

    setting: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    backend: tuple[BackendSpec, ...]
    timeout: float
    secret: bytes = field(repr=False)
    shares_memory: bool
    host: str | None
    interfaces: Interfaces | None
    streams: int  # To each interface.
    heartbeat_timeout: float | None
    compression: str | None
    check_devices: bool | None
    backend_options: Mapping[str, object] = field(repr=False)
    patches_torch: bool

    @property
    def backend_in_words(self) -> str:
        return describe_backends(self.backend, self.check_devices)

    @classmethod
    def check(cls, backend: object, timeout: object, secret: object, options: object) -> "Settings":
        if options is None:
            options = {}
        if not isinstance(options, Mapping):
            raise UsageError(f"options must be a dict, not {type(options).__name__}.")
        for name in options:
            if name not in _OPTIONS:
                raise UsageError(f"unknown option {name!r}; the options are {_OPTIONS}.")
        transport = _option(options, "transport") or "auto"
        if transport.lower() not in _TRANSPORTS:
            raise UsageError(f"transport must be one of {_TRANSPORTS}, not {transport!r}.")
        silence = options.get("heartbeat_timeout")
        host, interfaces = _where_to_listen(options)
        return cls(
            backend=parse_backend(backend),
            timeout=to_seconds(timeout),
            secret=checked_secret(secret),
            shares_memory=transport.lower() == "auto",
            host=host,
            interfaces=interfaces,
            streams=_streams(options.get("streams"), interfaces),
            heartbeat_timeout=None if silence is None else to_seconds(silence),
            compression=_compression(options.get("compression")),
            check_devices=_check_devices(options.get("check")),
            backend_options=_backend_options(options.get("backend", {})),
            patches_torch=checked_switch("PGSDK_PATCH_TORCH", default=True),
        )


def from_environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def checked_store(store: object) -> dist.Store:
    if not isinstance(store, dist.Store):
        raise UsageError(f"store must be a Store, not {type(store).__name__}.")
    return store


def checked_place(rank: object, size: object) -> tuple[int | None, int]:
    count = checked_integer("size", size)
    if not 1 <= count <= MAX_RANKS:
        raise UsageError(f"size is {count}, but must be from 1 to the limit of {MAX_RANKS}.")
    if rank is None:
        return None, count
    if not 0 <= (index := checked_integer("rank", rank)) < count:
        raise UsageError(f"rank is {index}, but the ranks of this group are 0 to {count - 1}.")
    return index, count


def checked_integer(name: str, value: object) -> int:
    with contextlib.suppress(TypeError):  # A tensor or an array has `__index__`, but may refuse.
        if hasattr(value, "__index__") and not isinstance(value, bool):
            return operator.index(value)
    raise UsageError(f"{name} must be an integer, not {value!r}.")


def _option(options: Mapping[str, object], name: str) -> str | None:
    value = options.get(name)
    if value is None:
        return from_environment(f"PGSDK_{name.upper()}")
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"the option {name!r} must be a name, not {value!r}.")
    return value.strip()


def _where_to_listen(options: Mapping[str, object]) -> tuple[str | None, Interfaces | None]:
    """Options come before variables, and ours before Gloo's."""
    if options.get("interface") is None:
        if host := _option(options, "host"):
            return host, None
        setting = "PGSDK_INTERFACE" if from_environment("PGSDK_INTERFACE") else "GLOO_SOCKET_IFNAME"
        text = from_environment(setting)
    elif options.get("host") is None:
        setting, text = "the option 'interface'", _option(options, "interface")
    else:
        raise UsageError("pass the option 'host' or the option 'interface', not both.")
    if text is None:
        return None, None
    return None, Interfaces(setting, tuple(name.strip() for name in text.split(",")))


def _streams(count: object, interfaces: Interfaces | None) -> int:
    setting = "the option 'streams'"
    if count is None:
        setting, text = "PGSDK_STREAMS", from_environment("PGSDK_STREAMS") or "1"
        count = int(text) if text.isdecimal() and len(text) < 10 else text
    if (streams := checked_integer(setting, count)) not in range(1, MAX_STREAMS + 1):
        raise UsageError(f"{setting} is {streams}, but must be from 1 to {MAX_STREAMS}.")
    if interfaces is not None and streams * len(set(interfaces.names)) > MAX_STREAMS:
        raise UsageError(
            f"{interfaces.setting} names {len(set(interfaces.names))} interfaces, and {setting} "
            f"gives each {streams}, but a link may have at most {MAX_STREAMS} streams in all."
        )
    return streams


def _check_devices(check: object) -> bool | None:
    if check is not None and not isinstance(check, bool):
        raise UsageError(f"the option 'check' must be True or False, not {check!r}.")
    return check


def checked_switch(name: str, default: bool) -> bool:
    """Whether the variable `name` is on."""
    if (text := from_environment(name)) is None:
        return default
    if text.lower() not in _YES + _NO:
        raise UsageError(f"{name} must be one of {_YES + _NO}, not {text!r}.")
    return text.lower() in _YES


def _backend_options(options: object) -> Mapping[str, object]:
    if not isinstance(options, Mapping):
        raise UsageError(f"the option 'backend' must be a dict, not {type(options).__name__}.")
    return dict(options)


def _compression(form: object) -> str | None:
    """Never from the environment, as it changes results."""
    if form is None:
        return None
    if not isinstance(form, str) or form.strip().lower() not in _COMPRESSIONS:
        raise UsageError(f"compression must be None or one of {_COMPRESSIONS}, not {form!r}.")
    return form.strip().lower()


def checked_secret(secret: object) -> bytes:
    if secret is None:
        return os.fsencode(from_environment("PGSDK_SECRET") or "")
    if not isinstance(secret, str | bytes) or not secret.strip():
        raise UsageError("secret must be a str or bytes, and not blank.")
    # Padding is dropped here as in the environment, so that both spell the same secret.
    return secret.strip().encode(errors="surrogateescape") if isinstance(secret, str) else secret
