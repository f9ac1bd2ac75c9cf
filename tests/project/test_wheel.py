"""A wheel that is built here and installed elsewhere. `make test-install` tries the other ways."""

import os
import site
import sys
import venv
from pathlib import Path

import pytest
from support.installing import ROOT, check_quickstart, copy_project, run

import pgsdk

USERS_CODE = """
import pgsdk
import torch

with pgsdk.ProcessGroup(pgsdk.MemoryStore().prefix("job"), 0, 1) as pg:
    work = pg.allreduce(torch.ones(1), op="avg", timeout=5)
    reveal_type(work)
    reveal_type(work.exception())
    reveal_type(pg.rank())
    reveal_type(pg.stats().waited)
    torch.distributed.barrier(pg)
    pg.broadcast(torch.ones(1), root="first")
    pg.no_such_method()
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An environment with the wheel, which borrows torch and the like from this one."""
    assert pgsdk.ProcessGroup  # Builds the core. The wheel's sources must give the same key.
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_project(folder / "source")
    # By way of the sdist.
    run(sys.executable, "-m", "build", "-n", "-o", folder, source, PGSDK_BUILD_AT_INSTALL=0)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    venv.create(home := folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    (packages(home) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return home


def packages(home):
    return next(home.glob("lib/*/site-packages"))


def test_it_has_every_module_and_source_and_the_licence(home):
    def files(root):
        wanted = (".py", ".pyi", ".typed", ".h", ".cpp")
        found = (Path(d, name) for d, _, names in os.walk(root, followlinks=True) for name in names)
        return {p.relative_to(root) for p in found if p.suffix in wanted}

    sources = {"csrc" / path for path in files(ROOT / "csrc") if "tests" not in path.parts}
    assert files(packages(home) / "pgsdk") == files(ROOT / "pgsdk") | sources
    (licence,) = packages(home).glob("pgsdk_torch-*/licenses/LICENSE")
    assert licence.read_text() == (ROOT / "LICENSE").read_text()


def test_with_no_cache_it_says_what_to_set_or_runs_the_quickstart_from_its_own_core(home):
    # Nobody can write there, not even root.
    bare = {"HOME": "/proc/nowhere", "XDG_CACHE_HOME": None, "PGSDK_CACHE_DIR": None}
    doctor = run(home / "bin/python", "-m", "pgsdk", "doctor", check=False, **bare)
    assert doctor.returncode == 1 and "Set PGSDK_CACHE_DIR" in doctor.stdout
    assert "Traceback" not in doctor.stderr
    run(home / "bin/python", "-m", "pgsdk", "build", "--into-package")
    check_quickstart(home, CXX="no-such-compiler", **bare)


def test_a_users_mypy_sees_the_signatures(home, tmp_path):
    (tmp_path / "user.py").write_text(USERS_CODE)
    flags = ["--strict", "--config-file=", "--python-executable", home / "bin/python"]
    cache = ["--cache-dir", ROOT / ".mypy_cache/user"]
    report = run(sys.executable, "-m", "mypy", *flags, *cache, "user.py", cwd=tmp_path, check=False)
    lines = report.stdout.replace("builtins.", "").splitlines()
    assert [line.split('"')[1] for line in lines if "Revealed" in line] == [
        "pgsdk._native.Work",
        "pgsdk._common.errors.Error | None",
        "int",
        "tuple[float, ...]",
    ], report.stdout + report.stderr
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["12", "13"], lines
