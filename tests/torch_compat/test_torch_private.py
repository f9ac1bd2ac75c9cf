"""All use of torch's private API is in the modules named `torch_private`."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
from support import ROOT

import pgsdk
from pgsdk._torch_compat.torch_private import callers

SOURCES = sorted(
    {path.resolve() for name in ("pgsdk", "stores") for path in (ROOT / name).rglob("*.py")}
)
PRIVATE = {path for path in SOURCES if "torch_private" in (path.stem, path.parent.name)}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@functools.cache
def names_of_our_own():
    """Private names that the package defines, or that are Python's or the Redis client's."""
    names = {"_exit", "_asdict", "_replace", "_fields", "_make", "_getframe", "_parser"}
    for path in {*SOURCES, *(ROOT / "pgsdk").rglob("*.pyi")} - PRIVATE:
        names.add(path.stem)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names


def private_uses(source):
    """Private imports from torch, private members of what was imported from it, and private
    members of anything else that are not ours."""
    nodes, from_torch, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, (getattr(node, "module", None), alias.name))).split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.split(".")[0])
                found += filter(is_private, path)
    for node in nodes:
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_private(name):
                if ast.unparse(owner).split(".")[0] in from_torch or name not in names_of_our_own():
                    found.append(name)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Store",
        "from torch.distributed.distributed_c10d import _world",
        "import torch.distributed as dist\ndist.distributed_c10d._group",
        "ddp._update_process_group(pg)",
        "getattr(pg, '_allgather_base')",
    ],
)
def test_the_scan_finds(source):
    assert len(private_uses(source)) == 1


def test_no_other_module_uses_it():
    uses = {path: private_uses(path.read_text()) for path in SOURCES if path not in PRIVATE}
    assert len(uses) > 30 and {name: found for name, found in uses.items() if found} == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_function_whose_frames_are_read_is_in_this_torch():
    for module, functions in callers._CALLERS.items():
        source = Path(importlib.import_module(module).__file__).read_text()
        assert [name for name in functions if f"def {name}(" not in source] == [], module


def test_an_unknown_torch_fails_clearly_but_keeps_the_group_s_own_methods(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.warns(RuntimeWarning, match="does not know torch 2.99.0"):
        pg = pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1)
    with pg:
        assert pg.allreduce(torch.ones(1)).result() == [1]
        for call in pg.scope, pg.device_mesh, pg.resync:
            with pytest.raises(pgsdk.UsageError, match=r"and 2\.14, but this is torch 2\.99"):
                call()
