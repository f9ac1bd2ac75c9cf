"""Imports point one way. It reads the source, and imports none of it."""

import ast

from support import ROOT

# From the top. Each part may import only those after it, in its own line or a later one.
LAYERS = {
    "tools": "__main__ _cli testing __init__",
    "integrations": "torchft vllm _elastic _join",
    "group": "_torch_compat _group _trace",
    "rendezvous": "_rendezvous _settings _backends",
    "core": "_native _build",
    "basics": "stores _common",
}
ORDER = " ".join(LAYERS.values()).split()


def sources():
    """Each file, with the part that it belongs to."""
    for path in (ROOT / "pgsdk").iterdir():
        files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
        yield from ((file, path.stem) for file in files if file.suffix == ".py")


def imported(node):
    """The parts that `node` imports, inside functions too. Imports for annotations are free."""
    children, names = ast.iter_child_nodes(node), []
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = node.orelse
    elif isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"a relative import: {ast.unparse(node)}"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    for package, part, *_ in (f"{name}.".split(".") for name in names):
        if package == "pgsdk":
            yield part if part in ORDER else "__init__"
    for child in children:
        yield from imported(child)


def test_every_part_has_its_place():
    assert sorted({part for _, part in sources()}) == sorted(ORDER)


def test_no_part_imports_one_above_it():
    upward = [
        f"{file.relative_to(ROOT)} imports {other}"
        for file, part in sources()
        for other in imported(ast.parse(file.read_text()))
        if ORDER.index(other) < ORDER.index(part)
    ]
    assert upward == []


def test_every_form_of_import_is_seen():
    code = """
import pgsdk, torch, pgsdk._join.parts
from pgsdk import _group, Work
if TYPE_CHECKING:
    from pgsdk import vllm
def late():
    from pgsdk.stores._base import Store
"""
    assert list(imported(ast.parse(code))) == ["__init__", "_join", "_group", "__init__", "stores"]
