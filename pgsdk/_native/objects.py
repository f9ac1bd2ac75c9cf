"""Serializes the types that the C++ encoder in csrc/torch/serialize does not know.

Each becomes a tuple of types that it does know, whose first item names the original type. Such a
tuple comes from a peer, so `put_together` checks all of it.
"""

import io
import pickle
import re
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pgsdk._common.errors import UsageError
from pgsdk._common.text import printable

AllowPickle: TypeAlias = bool | Collection[object]

_LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
_DTENSOR = "torch.distributed.tensor.DTensor"
_USE_RESHARD = (
    "which has only its own rank's part of the data. To move it to other ranks, call "
    "pg.reshard(source, target). To send just this part, use its to_local()."
)
_NUMPY_DTYPE = re.compile(r"[<>|][biufc]\d{1,2}")
_ROW_LAYOUTS = {"sparse_csr": torch.sparse_csr, "sparse_bsr": torch.sparse_bsr}
_COMPRESSED_LAYOUTS = _ROW_LAYOUTS | {
    "sparse_csc": torch.sparse_csc,
    "sparse_bsc": torch.sparse_bsc,
}


def take_apart(value: Any) -> tuple[object, ...]:
    kind = type(value)
    if kind is int:
        return "int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is bytearray:
        return "bytearray", bytes(value)
    if kind is OrderedDict:
        return "OrderedDict", dict(value.items()), dict(vars(value))
    if kind is Counter:
        return "Counter", dict(value)
    if kind is torch.Size:
        return "Size", list(value)
    if kind is torch.dtype:
        return "dtype", _short_name(value)
    if kind is torch.device:
        return "device", str(value)
    if _travels_as_tensor(value):
        return _take_tensor_apart(value)
    return _take_numpy_apart(value) or _pickled(value)


def put_together(
    parts: tuple[object, ...], origin: int, allowed: bool | frozenset[str] | None
) -> object:
    try:
        match parts:
            case "pickle", str(name), bytes(data), list(tensors):
                if not allowed:
                    raise _Forbidden(name)
                return _Unpickler(data, tensors, allowed).load()
        return _put_plain_together(parts)
    except _Forbidden as forbidden:
        problem = (
            f"holds a {printable(str(forbidden))}, which is not plain data. Unpickling can run any "
            "code, so if you trust that rank, name the class in allow_pickle=[...] on the "
            "receiver, or pass allow_pickle=True. "
        )
        if str(forbidden) == _DTENSOR:
            problem = f"holds a DTensor, {_USE_RESHARD} "
        cause = None
    except Exception as error:
        problem, cause = f"could not be rebuilt ({printable(repr(error))}). ", error
    raise UsageError(
        f"the object from rank {origin} {problem}It was dropped, and the group is still usable.",
        [origin],
    ) from cause


class Allowance(frozenset[str]):
    """An `allow_pickle` list that is already checked, as checking can cost more than a receive."""


def checked_allowance(allow_pickle: object) -> bool | Allowance:
    """Checks `allow_pickle`, and replaces each class by its dotted name."""
    if isinstance(allow_pickle, bool | Allowance):
        return allow_pickle
    if isinstance(allow_pickle, list | tuple | set | frozenset) and all(
        isinstance(each, str) or hasattr(each, "__qualname__") for each in allow_pickle
    ):
        return Allowance(x if isinstance(x, str) else _dotted_name(x) for x in allow_pickle)
    raise UsageError(
        "allow_pickle must be True, False, or a list of classes or their dotted names, not "
        f"{printable(repr(allow_pickle))}."
    )


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is made only of common types that need no pickle."""
    if type(value) in (dict, OrderedDict, Counter):
        value = [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    if type(value) in (list, tuple, set, frozenset):
        return depth < 64 and all(is_plain(item, depth + 1) for item in value)
    return type(value) in _LEAVES or _travels_as_tensor(value)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it takes a second.
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def is_in_use(device_type: str) -> bool:
    """Whether the program has initialized this type of device."""
    is_initialized = getattr(getattr(torch, device_type, None), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def to_device(memory: Tensor, device_type: str) -> Tensor:
    """Moves a tensor to the current device of that type, if it has one."""
    module = getattr(torch, device_type, None)
    present = hasattr(module, "is_available") and module.is_available()  # type: ignore[union-attr]
    return memory.to(device_type) if present else memory


def _dotted_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _short_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # getattr would import submodules.
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def _travels_as_tensor(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return not (value.is_nested or value.is_quantized or value.is_mkldnn)


def _take_tensor_apart(tensor: Tensor) -> tuple[object, ...]:
    if type(tensor) is torch.nn.Parameter:
        return "Parameter", tensor.detach(), tensor.requires_grad
    if tensor.requires_grad:
        return "requires_grad", tensor.detach()
    shape, layout = list(tensor.shape), _short_name(tensor.layout)
    if tensor.is_meta:
        return "meta", shape, _short_name(tensor.dtype)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return layout, shape, tensor.values(), tensor.indices()
    if layout in _ROW_LAYOUTS:
        return layout, shape, tensor.values(), tensor.crow_indices(), tensor.col_indices()
    return layout, shape, tensor.values(), tensor.ccol_indices(), tensor.row_indices()


def _take_numpy_apart(value: Any) -> tuple[object, ...] | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    if type(value) not in (numpy.ndarray, value.dtype.type):
        return None
    if not _NUMPY_DTYPE.fullmatch(value.dtype.str):
        return None
    if isinstance(value, numpy.generic):
        return "numpy scalar", value.dtype.str, value.tobytes()
    # torch has no negative strides, so the receiver reverses those axes.
    backward = [axis for axis, stride in enumerate(value.strides) if stride < 0]
    data = _bytes_of(numpy, numpy.flip(value, backward) if backward else value)
    return "ndarray", value.dtype.str, list(value.shape), data, *backward


def _bytes_of(numpy: Any, array: Any) -> Tensor:
    """Gives a view and never a copy, as a pending operation may still write that memory."""
    view = (array.reshape(-1) if array.flags.c_contiguous else array[..., None]).view("uint8")
    if not view.flags.writeable:  # torch would warn, though nothing is written.
        interface = view.__array_interface__ | {"data": (view.ctypes.data, False)}
        view = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=view))
    return torch.from_numpy(view)


def _put_plain_together(parts: tuple[object, ...]) -> object:
    match parts:
        case "int", bytes(data):
            return int.from_bytes(data, "little", signed=True)
        case "complex", float(real), float(imaginary):
            return complex(real, imaginary)
        case "bytearray", bytes(data):
            return bytearray(data)
        case "OrderedDict", dict(items), dict(attributes):
            ordered = OrderedDict(items)
            vars(ordered).update(attributes)
            return ordered
        case "Counter", dict(counts):
            return Counter(counts)
        case "Size", list(extents):
            return torch.Size(extents)
        case "dtype", str(name):
            return dtype_named(name)
        case "device", str(name):
            return torch.device(name)
        case "Parameter", Tensor() as data, bool(requires_grad):
            return torch.nn.Parameter(data, requires_grad)
        case "requires_grad", Tensor() as data:
            return data.requires_grad_()
        case "meta", list(shape), str(name):
            return torch.empty(shape, dtype=dtype_named(name), device="meta")
        case "sparse_coo", list(shape), Tensor() as values, Tensor() as indices:
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=True, check_invariants=True
            )
        case str(name), list(shape), Tensor() as values, Tensor() as compressed, Tensor() as plain:
            layout = _COMPRESSED_LAYOUTS[name]
            return torch.sparse_compressed_tensor(
                compressed, plain, values, shape, layout=layout, check_invariants=True
            )
        case "numpy scalar", str(dtype), bytes(data) if _NUMPY_DTYPE.fullmatch(dtype):
            import numpy

            return numpy.frombuffer(data, dtype)[0]
        case "ndarray", str(dtype), list(shape), Tensor() as data, *backward if (
            _NUMPY_DTYPE.fullmatch(dtype)
        ):
            array = data.numpy().reshape(-1).view(dtype).reshape(shape)
            return sys.modules["numpy"].flip(array, backward).copy() if backward else array
    raise ValueError("a value of an unknown kind")


def _pickled(value: object) -> tuple[object, ...]:
    name, buffer = _dotted_name(type(value)), io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(value)
    except Exception as error:
        raise UsageError(
            f"the object holds a {name}, which is not plain data and cannot be pickled: {error}"
        ) from error
    return "pickle", name, buffer.getvalue(), pickler.tensors


class _Forbidden(Exception):
    """Carries the name of a class that the receiver has not allowed."""


class _Pickler(pickle.Pickler):
    """Leaves tensors out, so that they travel as tensors."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, protocol=5)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if is_dtensor(value):
            warnings.warn(f"The object holds a DTensor, {_USE_RESHARD}", RuntimeWarning, 1)
        if not _travels_as_tensor(value):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[object], allowed: bool | frozenset[str]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._allowed = tensors, allowed

    def persistent_load(self, index: Any) -> object:
        return self._tensors[index]

    def find_class(self, module: str, name: str) -> Any:
        if isinstance(self._allowed, frozenset) and f"{module}.{name}" not in self._allowed:
            raise _Forbidden(f"{module}.{name}")
        return super().find_class(module, name)
