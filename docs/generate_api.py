"""Writes docs/api.md from the public names' signatures and docstrings. Run by `make docs`."""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pgsdk

PAGE = Path(__file__).with_name("api.md")
UNDOCUMENTED = "*Undocumented.*"
_INTRODUCTION = """\
# API reference

`make docs` writes this page from the docstrings. `Timeout` is seconds or a `timedelta`.
"""
_STUBS = ast.parse(Path(pgsdk.__file__).with_name("_native").joinpath("__init__.pyi").read_text())
# Private aliases, in a user's words.
_ALIASES = {
    "_torch": "dist",
    "_Tensors": "Tensor | Sequence[Tensor]",
    "_Op": "str | ReduceOp",
    "_Step": "Step",
}
_WIDTH = 100


def render() -> str:
    names = list(_public_names())
    public = {id(value) for _, _, value in names}
    parts = [_INTRODUCTION]
    for module in dict.fromkeys(module for module, _, _ in names):
        own = [(name, value) for owner, name, value in names if owner is module]
        links = ", ".join(f"[`{name}`](#{_anchor(module, name)})" for name, _ in own)
        summary = (inspect.getdoc(module) or UNDOCUMENTED).partition("\n\n")[0]
        contents = textwrap.fill(links, _WIDTH, break_long_words=False)
        parts.append(f"## {module.__name__}\n\n{summary}\n\n{contents}\n")
        for name, value in own:
            parts.append(f"### {module.__name__}.{name}\n")
            parts += _class(name, value, public) if inspect.isclass(value) else _other(name, value)
    return "\n".join(parts)


def _anchor(module: ModuleType, name: str) -> str:
    return f"{module.__name__}{name}".replace(".", "").lower()


def _public_names() -> Iterator[tuple[ModuleType, str, Any]]:
    """Each object once, under the first module that offers it."""
    inner = [m.name for m in pkgutil.iter_modules(pgsdk.__path__) if not m.name.startswith("_")]
    seen: set[int] = set()
    for module in map(importlib.import_module, ["pgsdk", *(f"pgsdk.{n}" for n in sorted(inner))]):
        defined = (
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
        )
        for name in sorted(getattr(module, "__all__", defined), key=str.lower):
            value = getattr(module, name)
            if id(value) not in seen and not inspect.ismodule(value):
                seen.add(id(value))
                yield module, name, value


def _other(name: str, value: Any) -> list[str]:
    if not inspect.isroutine(value):
        return [_code(f"{name} = {value!r}")]
    return [_code(_signature(name, _source(value))), f"{_doc(value) or UNDOCUMENTED}\n"]


def _class(name: str, kind: type, public: set[int]) -> Iterator[str]:
    # What a private base class has is shown as the public class's own.
    bases = [base for base in kind.__mro__[1:] if id(base) in public or not _is_ours(base)]
    own = [each for each in kind.__mro__ if not any(issubclass(base, each) for base in bases)]
    direct = [b for b in bases if not any(o is not b and issubclass(o, b) for o in bases)]
    shown = [_base_name(base) for base in direct if base.__module__ != "pybind11_builtins"]
    shown = [base for base in shown if base != "object"]
    heading = f"class {name}({', '.join(shown)})" if shown else f"class {name}"
    constructor = next((vars(each)["__init__"] for each in own if "__init__" in vars(each)), None)
    if dataclasses.is_dataclass(kind):
        fields = (node for node in _source(kind).body if isinstance(node, ast.AnnAssign))
        heading += "".join(f"\n    {ast.unparse(field)}" for field in fields)
    elif inspect.isfunction(constructor) and not _takes_private(node := _source(constructor)):
        heading += f"\n{_signature(name, node, returns=False)}"
    yield _code(heading)
    yield f"{_doc(kind) or UNDOCUMENTED}\n"

    members: dict[str, tuple[type, Any]] = {}
    for owner in own:
        for key, member in vars(owner).items():
            member = getattr(member, "__func__", member)
            if (callable(member) or isinstance(member, property)) and _is_shown(key, member):
                members.setdefault(key, (owner, member))
    inherited = []
    for key, (owner, member) in sorted(members.items()):
        if not (doc := _doc(member)) and any(hasattr(base, key) for base in bases):
            inherited.append(f"`{key}`")
            continue
        yield f"#### {name}.{key}\n"
        yield _code(_member_signature(owner, key, member))
        yield f"{doc or UNDOCUMENTED}\n"
    if inherited:
        yield textwrap.fill(f"As in its base class: {', '.join(inherited)}.", _WIDTH) + "\n"


def _is_shown(name: str, member: Any) -> bool:
    """Some members have public names only for pytest, torch or the like to find them by."""
    hidden = re.match(r"_|test_|(setup|teardown)_method", name)
    return not hidden and ":meta private:" not in _doc(member)


def _is_ours(kind: type) -> bool:
    return kind.__module__.lstrip("_").startswith("pgsdk")


def _base_name(kind: type) -> str:
    if _is_ours(kind) or kind.__module__ in ("builtins", "abc", "typing"):
        return kind.__name__
    module = re.sub(r"torch\..*distributed_c10d", "torch.distributed", kind.__module__)
    return f"{module}.{kind.__name__}"


def _takes_private(constructor: ast.FunctionDef) -> bool:
    """Whether users get such objects from pgsdk, rather than make them."""
    types = {
        name
        for argument in constructor.args.args
        if argument.annotation
        for name in re.findall(r"\w+", ast.unparse(argument.annotation))
    }
    return bool(types & _private_classes())


@functools.cache
def _private_classes() -> set[str]:
    texts = (path.read_text() for path in Path(pgsdk.__file__).parent.rglob("*.py"))
    defined = {name for text in texts for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}
    return defined - {name for _, name, _ in _public_names()}


def _member_signature(owner: type, name: str, member: Any) -> str:
    function = member.fget if isinstance(member, property) else member
    if inspect.isfunction(function):
        node = _source(function)
    else:  # The first overload is our own call form.
        stub = next(n for n in _STUBS.body if getattr(n, "name", None) == owner.__name__)
        node = next(n for n in ast.walk(stub) if getattr(n, "name", None) == name)
    if isinstance(member, property):
        return f"{name}: {ast.unparse(node.returns)}"
    return _signature(name, node)


def _source(value: Any) -> Any:
    """Annotations as they are written read better, and are the same under every Python."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _signature(name: str, node: ast.FunctionDef, returns: bool = True) -> str:
    def plain(part: ast.AST) -> str:
        text = re.sub(r"\b_\w+", lambda word: _ALIASES.get(word[0], word[0]), ast.unparse(part))
        return re.sub(r"(: |\| |^)'([A-Z][\w |]*)'", r"\1\2", text)

    arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", plain(node.args))
    arguments = re.sub(r"(?<=[\w\]])=", " = ", arguments)
    result = f" -> {plain(node.returns)}" if returns and node.returns else ""
    # Lines break only between arguments.
    pieces = re.split(r"(?<=,) (?=\*|\w+:)", f"{name}({arguments}){result}")
    whole = " ".join(piece.replace(" ", "\0") for piece in pieces)
    lines = textwrap.fill(whole, _WIDTH, subsequent_indent="    ", break_long_words=False)
    return lines.replace("\0", " ")


def _doc(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    name = re.escape(getattr(value, "__name__", ""))
    # pybind11 and dataclasses start with a signature of their own making.
    return re.sub(rf"\A{name}\(.*\n*", "", text) if name else text


def _code(text: str) -> str:
    return f"```pyi\n{text}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(render())
