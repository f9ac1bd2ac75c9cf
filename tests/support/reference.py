"""Seeded inputs in every dtype and layout, and what one process makes of them."""

import functools
import math

import numpy as np
import torch

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
NARROW = [torch.float16, torch.bfloat16, *FLOAT8]
FLOATS = [torch.float32, torch.float64, *NARROW]
COMPLEX = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
INTEGERS = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
LAYOUTS = ["contiguous", "offset", "strided", "transposed", "channels_last", "padded"]

_INTEGER_OPS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_FLOAT_OPS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
OPS = [*_INTEGER_OPS, "avg"]


def ops_of(dtype):
    if dtype in COMPLEX:
        return ["sum", "avg", "product"]
    return list(_FLOAT_OPS if dtype in FLOATS else _INTEGER_OPS)


def values(shape, dtype, *seed, signs=False):
    """With `signs`, floats are -1 or 1, so that up to 8 of them add up exactly in any order."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    if dtype in COMPLEX:  # Whole numbers, so that a product is exact with or without FMA.
        flat = torch.from_numpy(rng.integers(-2, 3, 2 * count)).to(COMPLEX[dtype]).view(dtype)
    elif dtype in FLOATS and signs:
        flat = torch.from_numpy(rng.choice([-1.0, 1.0], count)).to(dtype)
    elif dtype in FLOATS:  # Adding zero removes -0, which min and max do not order.
        drawn = torch.from_numpy(rng.random(count) * 3 - 1.5).to(dtype)
        flat = (drawn.double() + 0.0).to(dtype)
    elif dtype == torch.bool:
        flat = torch.from_numpy(rng.random(count) < rng.choice([0.1, 0.5, 0.9]))
    else:
        flat = torch.frombuffer(bytearray(rng.bytes(count * dtype.itemsize)), dtype=dtype)
    return flat.reshape(shape)


def reduced(terms, op):
    """Folds in rank order. Narrow floats are widened first, and rounded once at the end."""
    dtype = terms[0].dtype
    if len(terms) == 1:
        return terms[0]
    if dtype not in FLOATS and dtype not in COMPLEX:
        arrays = [term.reshape(-1).numpy() for term in terms]
        return torch.from_numpy(functools.reduce(_INTEGER_OPS[op], arrays)).reshape(terms[0].shape)
    wide = torch.float32 if dtype in NARROW else {torch.complex32: torch.cfloat}.get(dtype, dtype)
    total = functools.reduce(_FLOAT_OPS[op], [term.to(wide) for term in terms])
    if op == "avg":
        parts = torch.view_as_real(total) if dtype in COMPLEX else total
        parts /= torch.full_like(parts, len(terms))
    return total.to(dtype)


def laid_out(tensor, layout, empty=torch.empty):
    """A copy of `tensor`, as a view into a larger storage that is otherwise filled with 0x5a."""
    order = list(reversed(range(tensor.dim())))
    if layout == "transposed":
        order.reverse()
    elif layout == "channels_last" and tensor.dim() > 2:
        order = [1, *order[:-2], 0]
    strides, span = [0] * tensor.dim(), 2 if layout == "strided" else 1
    for dim in order:
        strides[dim] = span
        span = span * max(1, tensor.shape[dim]) + (layout == "padded")
    offset = 0 if layout == "contiguous" else 3
    storage = empty((offset + span + 2) * tensor.itemsize, dtype=torch.uint8).fill_(0x5A)
    return storage.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Ledger:
    """Hands out tensors, and later checks every byte of their storages."""

    def __init__(self, rng, empty=torch.empty):
        self.empty = empty
        self.rng = rng
        self.entries = []

    def tensor(self, before, after=None, layout=None):
        layout = layout or self.rng.choice(LAYOUTS)
        tensor = laid_out(before, layout, self.empty)
        self.entries.append((tensor, before if after is None else after, layout))
        return tensor

    def output(self, after, layout=None):
        return self.tensor(values(after.shape, after.dtype, 7), after, layout)

    def check(self, what=""):
        assert self.entries
        for tensor, after, layout in self.entries:
            same = torch.equal(storage_bytes(tensor), storage_bytes(laid_out(after, layout)))
            assert same, f"{what}: {layout} {tensor.dtype} {tuple(tensor.shape)} differs"
        self.entries.clear()
