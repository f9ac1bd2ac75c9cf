"""Watches a dry run of a model's loader, through torch's dispatcher."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DryRun(TorchDispatchMode):
    """Notes each view of the meta tensors in `checkpoint` that is read, and writes no data."""

    def __init__(self, checkpoint: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads: dict[str, list[Tensor]] = {name: [] for name in checkpoint}
        self._names = {_storage(tensor): name for name, tensor in checkpoint.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
            result = 1 if args[0].is_meta else func(*args)
        elif func._schema.is_mutable and isinstance(args[0], Tensor) and not args[0].is_meta:
            result = args[0]
        else:
            result = func(*args, **kwargs or {})
        outputs = {_storage(each) for each in tree_leaves(result)}
        for each in tree_leaves((args, kwargs)):
            is_only_viewed = outputs == {_storage(each)} and not func._schema.is_mutable
            if (name := self._names.get(_storage(each))) is not None and not is_only_viewed:
                self.reads[name].append(each)
        return result


def _storage(value: object) -> int | None:
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else None


@contextlib.contextmanager
def keeping_tensors(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, each module has the parameters and buffers that it had before."""
    tables: list[Any] = [
        table
        for module in model.modules()
        for table in (module._parameters, module._buffers, module._non_persistent_buffers_set)
    ]
    before = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
