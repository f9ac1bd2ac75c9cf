"""Imports and includes point one way, with no circles. It reads the source, and runs none of it."""

import ast
import graphlib
import re

import pytest
from support import ROOT

# From the bottom. Each layer may use only itself and those before it.
PYTHON = """
    _common stores _build _native _backends _settings _rendezvous _trace _group _reshard
    _torch_compat _join _elastic _vllm _weight_transfer torchft vllm __init__ testing _cli __main__
"""
CORE = (
    "common memory reduce transport protocol p2p collectives fault engine trace runtime bootstrap"
)
TORCH = "util tensors serialize work backends group python"
CPP = [
    "pgsdk",
    *(f"core/{name}" for name in CORE.split()),
    *(f"torch/{name}" for name in TORCH.split()),
]


def imported(node):
    """The names that `node` imports, inside functions too. Imports for annotations are free."""
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = node.orelse
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"a relative import: {ast.unparse(node)}"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in children:
        yield from imported(child)


def python_graph():
    """Maps each module to those of ours that it imports."""
    files = [*ROOT.glob("pgsdk/**/*.py"), *ROOT.glob("pgsdk/stores/*.py")]
    modules = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in files
    }
    graph = {}
    for module, file in modules.items():
        names = imported(ast.parse(file.read_text()))
        used = {name if name in modules else name.rpartition(".")[0] for name in names}
        graph[module] = (used & modules.keys()) - {module}
    return graph


def cpp_graph():
    """Maps each header, together with its source file, to the others that they include."""
    graph = {}
    for file in ROOT.glob("csrc/**/*"):
        path = file.relative_to(ROOT / "csrc")
        if file.suffix in (".h", ".cpp") and "tests" not in path.parts:
            name = str(path.with_suffix(""))
            used = set(re.findall(r'#include "(.*)\.h"', file.read_text())) - {name}
            graph.setdefault(name, set()).update(used)
    return graph


def python_layer(module):
    return [*module.split("."), "__init__"][1]


def cpp_layer(name):
    return "/".join(name.split("/")[:-1][:2])


each_language = pytest.mark.parametrize(
    ("read", "layer_of", "order"),
    [(python_graph, python_layer, PYTHON.split()), (cpp_graph, cpp_layer, CPP)],
    ids=["python", "c++"],
)


@each_language
def test_no_layer_uses_one_above_it(read, layer_of, order):
    graph = read()
    assert {layer_of(name) for name in graph} == set(order)
    upward = [
        f"{name} uses {other}"
        for name, used in graph.items()
        for other in used
        if order.index(layer_of(other)) > order.index(layer_of(name))
    ]
    assert upward == []


@pytest.mark.parametrize("read", [python_graph, cpp_graph])
def test_no_files_form_a_circle(read):
    graph = read()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_the_core_knows_neither_torch_nor_python():
    foreign = re.compile(r"#include <(ATen/|c10/|torch/|pybind11/|Python)")
    assert [f for f in ROOT.glob("csrc/core/**/*.*") if foreign.search(f.read_text())] == []


def test_every_form_of_import_is_seen():
    code = """
import pgsdk, pgsdk._join.parts
from pgsdk import _group, Work
if TYPE_CHECKING:
    from pgsdk import vllm
def late():
    from pgsdk.stores._base import Store
"""
    assert list(imported(ast.parse(code))) == [
        "pgsdk",
        "pgsdk._join.parts",
        "pgsdk._group",
        "pgsdk.Work",
        "pgsdk.stores._base.Store",
    ]
