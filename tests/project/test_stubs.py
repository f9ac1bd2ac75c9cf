"""The stubs against the extension. stubtest would not do, as it cannot read pybind11's methods."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from pgsdk import _native

STUBS = ast.parse(Path(_native.__file__).with_suffix(".pyi").read_text())
CLASSES = [node for node in STUBS.body if isinstance(node, ast.ClassDef)]
EXTENSION = {name: value for name, value in vars(_native._extension).items() if name[0] != "_"}


def declared(scope):
    """The first of a name's overloads, which is our own call form."""
    names = {}
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.setdefault(node.name, node)
        elif isinstance(node, ast.AnnAssign):
            names[node.target.id] = node
    return names


def check_signature(node, function):
    own = node.args
    arguments = *own.posonlyargs, *own.args, own.vararg, *own.kwonlyargs, own.kwarg
    names = [argument.arg for argument in arguments if argument is not None]
    if getattr(function, "__text_signature__", None):
        parameters = inspect.signature(function).parameters.values()
        assert names == [parameter.name for parameter in parameters], node.name
        defaults = [*own.defaults, *filter(None, own.kw_defaults)]
        assert list(map(ast.literal_eval, defaults)) == [
            parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        ], node.name
    elif not inspect.isfunction(function):  # pybind11 starts the docstring with the signature.
        first_line = function.__doc__.partition("\n")[0]
        count = len(re.findall(r"(?:\(|, )(?:\w+: |\*+\w)", first_line))
        assert len(names) == count, first_line


def test_the_module_has_what_is_declared_and_no_more():
    names = {name: node for name, node in declared(STUBS).items() if not name.startswith("_")}
    assert names.keys() == EXTENSION.keys()
    for name, node in names.items():
        if isinstance(node, ast.FunctionDef):
            check_signature(node, EXTENSION[name])
        elif isinstance(node, ast.AnnAssign):
            assert ast.unparse(node.annotation).startswith(type(EXTENSION[name]).__name__)


@pytest.mark.parametrize("stub", CLASSES, ids=lambda stub: stub.name)
def test_each_class_has_what_is_declared_and_no_more(stub):
    import pgsdk._native.work  # noqa: F401  (adds `__await__`)

    real, names = EXTENSION[stub.name], declared(stub)
    assert {name for name in vars(real) if not re.match("__|_pybind11", name)} <= names.keys()
    for name, node in names.items():
        member = getattr(real, name)
        if name in vars(real) and isinstance(node, ast.FunctionDef) and callable(member):
            check_signature(node, member)
