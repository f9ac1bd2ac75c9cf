"""Every program that was written against a release runs unchanged. Additions are allowed.

Each folder here describes one release, and was written by record.py.
"""

import json
import pkgutil
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
from support.harness import output_of

import pgsdk
from pgsdk._build import find_compiler

HERE = Path(__file__).parent
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent for path in HERE.glob("*/surface.json")), ids=lambda p: p.name
)


def parse(form):
    """A call form's positional parameters, those that can be named, and its catch-alls."""
    positional, named, stars = [], {}, set()
    for word in form:
        name = word.partition("=")[0]
        if word == "/":
            named.clear()
        elif word[0] == "*":
            stars.add("**" if word[:2] == "**" else "*args" if word[1:] else "*")
        elif name != "self":
            named[name] = word
            positional += [] if stars else [word]
    return positional, named, stars - {"*"}


def accepts(new, old):
    """Whether each call of the form `old` is a call of `new`, with the same meaning."""
    (new_positional, new_named, new_stars), (positional, named, stars) = parse(new), parse(old)

    def same(new_word, word):
        name, has_default, default = word.partition("=")
        new_name, *new_default = new_word.partition("=")
        same_default = not has_default or new_default == [has_default, default]
        return same_default and (name not in named or new_name == name)

    added = {*new_positional[len(positional) :], *new_named.values()}
    added -= {*new_positional[: len(positional)], *map(new_named.get, named)}
    return (
        len(new_positional) >= len(positional)
        and ("*args" not in stars or len(new_positional) == len(positional))
        and all(map(same, new_positional, positional))
        and all(name in new_named and same(new_named[name], word) for name, word in named.items())
        and all("=" in word for word in added)
        and stars <= new_stars
    )


def keeps(new, old):
    if isinstance(old, list) and isinstance(new, list):
        return all(any(accepts(new_form, form) for new_form in new) for form in old)
    return new == old or (old == "method" and isinstance(new, list))


@pytest.fixture(scope="module")
def today():
    pytest.importorskip("torchft", reason="pgsdk.torchft is part of the surface")
    return json.loads(output_of(sys.executable, HERE / "surface.py"))


@each_release
def test_names_signatures_commands_and_variables(release, today):
    released = json.loads((release / "surface.json").read_text())
    broken = [
        f"{name} was {old}, and is {today.get(name, 'gone')}"
        for name, old in released.items()
        if not keeps(today.get(name), old)
    ]
    assert not broken, "\n".join(broken)


@each_release
def test_a_plugin_still_compiles(release):
    folders = pgsdk.get_include(), pybind11.get_include(), sysconfig.get_path("include")
    flags = ["-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    assert output_of(*find_compiler(), *flags, release / "plugin.cpp") == ""


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("a b=1 * c=2", "a b=1 * c=2", True),
        ("a b=1 * c=2", "a=0 b=1 c=2 d=3 * e=4", True),
        ("a / b", "renamed b **rest", True),
        ("a b", "b a", False),
        ("a b", "a renamed", False),
        ("a b", "a b /", False),
        ("a b=1", "a * b=1", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a", False),
        ("a", "a b", False),
        ("a", "a * b", False),
        ("a * b=1", "a", False),
        ("a **rest", "a", False),
        ("*rest", "a=1 *rest", False),
    ],
)
def test_which_changes_to_a_signature_are_compatible(old, new, compatible):
    assert accepts(new.split(), old.split()) == compatible


def test_nothing_becomes_public_by_accident():
    def public_modules(folder):
        return {m.name for m in pkgutil.iter_modules([str(folder)]) if not m.name.startswith("_")}

    package = Path(pgsdk.__file__).parent
    assert sorted(pgsdk.__all__) == dir(pgsdk)
    assert public_modules(package) == {"stores", "testing", "torchft", "vllm"}
    assert public_modules(package / "stores") == public_modules(package / "testing") == set()
