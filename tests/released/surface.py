"""Prints the public surface of whichever pgsdk is on the path, as JSON.

Each entry maps a name to its kind, or to its call forms. A call form lists parameters as Python
writes them, without annotations. This runs on every release, so it uses only public names.
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import io
import json
import os
import re
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

MODULES = ("pgsdk", "pgsdk.stores", "pgsdk.testing", "pgsdk.torchft", "pgsdk.vllm")
# The special methods that programs rely on, and the methods that a subclass of Store writes.
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__await__", "__call__", "__iter__")
# Programs are handed these, and cannot construct them.
OPAQUE = ("pgsdk.HookHandle", "pgsdk.Step")
STORE_HOOKS = ("_read", "_swap", "_keys", "_watch", "_close")


def parameters(signature):
    """For example `["a", "/", "b=1", "*", "c=None"]`."""
    words, kinds = [], [each.kind for each in signature.parameters.values()]
    for index, each in enumerate(signature.parameters.values()):
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        words.append(str(each.replace(annotation=each.empty)))
        if each.kind is each.POSITIONAL_ONLY and each.kind not in kinds[index + 1 :]:
            words.append("/")
    return words


def stub_forms(owner, name):
    """The call forms of a native method, as the package's stubs declare them."""
    stubs = Path(importlib.import_module("pgsdk").__file__).parent.rglob("*.pyi")
    nodes = (node for path in stubs for node in ast.parse(path.read_text()).body)
    for node in (n for n in nodes if isinstance(n, ast.ClassDef) and n.name == owner.__name__):
        for method in (m for m in node.body if getattr(m, "name", None) == name):
            for argument in (a for a in ast.walk(method.args) if isinstance(a, ast.arg)):
                argument.annotation = None
            yield ast.unparse(method.args).split(", ")


def assigned_attributes(owner):
    """The names in each `self.name = ...` of a class that is written in Python."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    except (OSError, TypeError):
        return []
    targets = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute))
    return [n.attr for n in targets if ast.unparse(n.value) == "self" and type(n.ctx) is ast.Store]


def member(owner, name):
    value = vars(owner).get(name)
    if isinstance(value, staticmethod | classmethod):
        return [parameters(inspect.signature(getattr(owner, name)))]
    if name == "__exit__":  # Python passes its arguments by position.
        return "method"
    if inspect.isfunction(value):
        return [["self", *parameters(inspect.signature(value))[1:]]]
    return (list(stub_forms(owner, name)) or "method") if callable(value) else "attribute"


def class_entries(label, cls, exported):
    own = [base for base in cls.__mro__ if "pgsdk" in base.__module__]
    for base in cls.__mro__[1:-1]:
        if base in exported:
            yield f"{label} is a pgsdk.{base.__name__}", "base"
        elif base not in own and "pybind11" not in base.__module__:
            yield f"{label} is a {base.__module__}.{base.__name__}", "base"
    hooks = STORE_HOOKS if label == "pgsdk.Store" else ()
    for owner in reversed(own):
        names = [*assigned_attributes(owner), *inspect.get_annotations(owner), *vars(owner)]
        for name in names:
            if name == "__init__" and (label in OPAQUE or not inspect.isfunction(owner.__init__)):
                continue
            if name[0] != "_" or name in PROTOCOLS + hooks:
                yield f"{label}.{name}", member(owner, name)


def python_entries():
    modules = [importlib.import_module(name) for name in MODULES]
    names = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    seen = {}
    for label, value in names.items():
        if (first := seen.setdefault(value, label)) != label:
            yield label, f"the same as {first}"
        elif inspect.isclass(value):
            yield label, "class"
            yield from class_entries(label, value, set(names.values()))
        else:
            yield label, [parameters(inspect.signature(value))]


def command_entries():
    """A command is described like a function, whose keyword-only parameters are its flags."""
    main = importlib.import_module("pgsdk.__main__").main
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        main([])
    (commands,) = (each.choices for each in parse_args.call_args[0][0]._actions if each.choices)
    for command, parser in commands.items():
        arguments, flags = [], []
        for action in parser._actions:
            default = "" if action.required else f"={action.default}"
            flags += [f"{flag}{default}" for flag in action.option_strings if action.dest != "help"]
            if not action.option_strings:
                arguments.append(
                    f"*{action.dest}" if action.nargs == "+" else action.dest + default
                )
        yield f"python -m pgsdk {command}", [[*arguments, "/", "*", *flags]]


def variable_entries():
    """The variables that are really read while the core is found and a group is made."""
    read, look_up = set(), type(os.environ).__getitem__
    spy = mock.patch.object(
        type(os.environ), "__getitem__", lambda self, name: read.add(name) or look_up(self, name)
    )
    os.environ.pop("PGSDK_HOST", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ.update(RANK="0", WORLD_SIZE="1", PGSDK_INTERFACE="lo")
        os.environ["PGSDK_STORE"] = f"file://{folder}/store"
        with spy:
            pgsdk = importlib.import_module("pgsdk")
            pgsdk.ProcessGroup.from_env().close()
    read.update(
        re.findall(r"PGSDK_\w+", (Path(pgsdk.__file__).parents[1] / "setup.py").read_text())
    )
    return [(f"${name}", "variable") for name in read if name.startswith("PGSDK_")]


if __name__ == "__main__":
    entries = dict([*variable_entries(), *python_entries(), *command_entries()])
    lines = (f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries))
    print("{", ",\n".join(lines), "}", sep="\n")
