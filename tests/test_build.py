"""The builder's cache and its errors, with a compiler that only makes empty files."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pgsdk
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


def test_another_torch_gets_another_build(links, monkeypatch):
    first = built_extension()
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert built_extension() != first and first.exists()
    assert links() == 2


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("CXX", "no-such-compiler", "apt-get install g\\+\\+"),
        ("CXX", "false", "could not build its core"),
        ("PGSDK_CACHE_DIR", "/dev/null/cache", "Set PGSDK_CACHE_DIR"),
    ],
)
def test_what_is_missing_is_named(links, monkeypatch, name, value, advice):
    monkeypatch.setenv(name, value)
    with pytest.raises(pgsdk.Error, match=advice):
        built_extension()


def test_other_platforms_are_told(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(pgsdk.Error, match="only on Linux"):
        built_extension()
