"""The builder's cache and its errors, with a compiler that only makes empty files."""

import importlib
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pgsdk
from pgsdk import _build, _native
from pgsdk._build import built_extension


@pytest.fixture
def links(tmp_path, monkeypatch):
    """Gives how often the extension has been linked."""
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\nfor last; do :; done\n: > "$last"\n'
        f'case "$last" in *.so) echo >> "{tmp_path}/links";; esac\n'
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PGSDK_CACHE_DIR", f" {tmp_path}/a cache ")
    return lambda: len((tmp_path / "links").read_text())


def test_ranks_that_start_together_build_once(links, tmp_path, capsys):
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda _: built_extension(), range(8)))
    assert path.is_relative_to(tmp_path / "a cache") and path.exists()
    assert links() == len(capsys.readouterr().err.splitlines()) == 1


def test_a_terminal_is_shown_what_is_still_compiling(links, tmp_path, monkeypatch):
    """The compiler goes on with the slow unit only once the display has named it alone."""
    wanted, shown = "s, compiling csrc/torch", tmp_path / "shown"
    compiler = tmp_path / "c++"
    wait = f'case "$*" in *torch.cpp*) until [ -e "{shown}" ]; do sleep 0.01; done;; esac\n'
    compiler.write_text(compiler.read_text() + wait)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if text.endswith(wanted):
                shown.touch()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    built_extension()
    *_, last, cleared = terminal.getvalue().split("\r\x1b[K")
    assert last.startswith(("[1/3] ", "[2/3] ")) and cleared == ""


def test_another_torch_gets_another_build(links, monkeypatch):
    first = built_extension()
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert built_extension() != first and first.exists()
    assert links() == 2


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("CXX", "no-such-compiler", "apt-get install g\\+\\+"),
        ("CXX", "'g++", "CXX cannot be split"),
        ("CXX", "false", "could not build its core"),
        ("PGSDK_CACHE_DIR", "/dev/null/cache", "Set PGSDK_CACHE_DIR"),
    ],
)
def test_what_is_missing_is_named(links, monkeypatch, name, value, advice):
    monkeypatch.setenv(name, value)
    with pytest.raises(pgsdk.Error, match=advice):
        built_extension()


def test_a_compiler_that_cannot_start_is_named(links, tmp_path):
    (tmp_path / "c++").write_text("#!/no/such/shell\n")
    with pytest.raises(pgsdk.Error, match="cannot run the compiler"):
        built_extension()


@pytest.mark.parametrize(
    ("gcc", "clang", "library", "complaint"),
    [
        (10, None, 10, "is GCC 10"),
        (11, None, 11, None),
        (4, 13, 12, "is Clang 13"),
        (4, 14, 10, "uses the C++ library of GCC 10"),
        (4, 14, 11, None),
    ],
)
def test_only_a_compiler_that_is_too_old_is_refused(
    links, tmp_path, capsys, gcc, clang, library, complaint
):
    macros = {"__GNUC__": gcc, "__clang_major__": clang, "_GLIBCXX_RELEASE": library}
    with (tmp_path / "c++").open("a") as compiler:
        compiler.writelines(f"echo '#define {name} {n}'\n" for name, n in macros.items() if n)
    if complaint is None:
        assert built_extension().exists()
    else:
        with pytest.raises(pgsdk.Error, match=f"GCC 11 or Clang 14.*{re.escape(complaint)}:"):
            built_extension()
        assert capsys.readouterr().err == ""


def test_a_core_that_needs_a_newer_cxx_library_says_so(tmp_path, monkeypatch):
    """It is linked against a library of the same name, with a version that none has yet."""
    (tmp_path / "versions").write_text("GLIBCXX_99 { *; };")
    (tmp_path / "library.cpp").write_text("int novelty;")
    (tmp_path / "core.cpp").write_text("extern int novelty; int* used = &novelty;")
    shared = [*_build.find_compiler(), "-shared", "-fPIC", "-nostdlib"]
    named = "-Wl,-soname=libstdc++.so.6,--version-script=versions"
    for words in [named, "library.cpp", "-o", "new.so"], ["core.cpp", "new.so", "-o", "core.so"]:
        subprocess.run([*shared, *words], cwd=tmp_path, check=True)
    monkeypatch.setattr(_native, "built_extension", lambda: tmp_path / "core.so")
    with pytest.raises(pgsdk.Error, match=r"GLIBCXX_99.*Update that libstdc"):
        _native._load()
    (tmp_path / "core.so").write_text("damaged")
    with pytest.raises(pgsdk.Error, match="Delete that file"):
        _native._load()


def test_a_missing_home_is_named(links, monkeypatch):
    monkeypatch.setenv("PGSDK_CACHE_DIR", "~no-such-user/cache")
    with pytest.raises(pgsdk.Error, match=r"no home folder.*Set PGSDK_CACHE_DIR"):
        built_extension()


def test_a_build_in_the_package_needs_no_cache_and_serves_one_torch(links, tmp_path, monkeypatch):
    monkeypatch.setattr(_build, "_PREBUILT", tmp_path / "package")
    copied = _build.copy_into_package()
    monkeypatch.setenv("PGSDK_CACHE_DIR", "/dev/null/cache")
    assert built_extension() == copied == _build.copy_into_package()
    assert copied.is_relative_to(tmp_path / "package") and links() == 1
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert _build.find_extension() is None


@pytest.mark.parametrize(
    ("owner", "name", "value", "advice"),
    [
        (sys, "platform", "darwin", "only on Linux, and this is darwin"),
        (sys, "platform", "win32", "Use WSL 2"),
        (sys, "maxsize", 2**31 - 1, "64-bit"),
        (torch, "__version__", "2.9.1+cpu", "torch 2.11 or later, and this is 2.9.1"),
        (torch.distributed, "is_available", lambda: False, "USE_DISTRIBUTED"),
    ],
)
def test_other_platforms_are_told_by_the_import(monkeypatch, owner, name, value, advice):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=advice):
        for module in [m for m in sys.modules if m.split(".")[0] == "pgsdk"]:
            patch.delitem(sys.modules, module)
        patch.setitem(sys.modules, "fcntl", None)  # As on Windows, where the stores would fail.
        patch.setattr(owner, name, value)
        importlib.import_module("pgsdk")
