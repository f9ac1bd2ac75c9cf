"""Every way to install, each into a fresh environment with a torch of its own: `make test-install`.

It needs a package index, and takes some minutes. Only the first test compiles.
"""

import os
import shutil
import sys

import pytest
import torch
from support.installing import check_quickstart, copy_project, run, run_ranks

pytestmark = pytest.mark.timeout(1800)

# Exactly this one: another would need another build, and might bring gigabytes of CUDA.
TORCH = f"torch=={torch.__version__}"
EIGHT_RANKS = """
import os, torch, pgsdk
rank = int(os.environ["RANK"])
store = pgsdk.TCPStore("127.0.0.1", 29500, is_server=(rank == 0))
with pgsdk.ProcessGroup(store.prefix("cold"), rank, 8, timeout=60) as pg:
    print(pg.allreduce(torch.tensor(rank)).result()[0].item())
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    clone = copy_project(folder / "clone")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command, cwd=clone)
    run(sys.executable, "-m", "build", "--outdir", folder, clone)
    (wheel,), (sdist,) = folder.glob("*-py3-none-any.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.fixture
def home(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


def install(tool, home, *arguments, **changes):
    python = home / "bin/python"
    if tool == "pip":
        run(python, "-m", "pip", "install", "--no-compile", *arguments, **changes)
    else:  # uv reads none of pip's settings, which may be what finds this torch.
        links = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", python]
        run(*uv, *links, *arguments, **changes)


def build_count(home, cache):
    outputs = run_ranks(home / "bin/python", EIGHT_RANKS, 8, PGSDK_CACHE_DIR=cache)
    assert [output for output, _ in outputs] == ["28\n"] * 8
    return sum(errors.count("building its core") for _, errors in outputs)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("tool", ["uv", "pip"])
def test_it_installs_and_runs_the_quickstart(tool, source, sources, home, cache):
    install(tool, home, TORCH, sources[source])
    if not any(cache.glob("*/*.so")):
        assert build_count(home, cache) == 1, "eight ranks on a cold cache build once"
    check_quickstart(home, PGSDK_CACHE_DIR=cache)


@pytest.mark.parametrize("tool", ["uv", "pip"])
def test_the_core_is_built_at_install_if_torch_is_visible(tool, sources, home, cache):
    install(tool, home, TORCH, "ninja", "pybind11", "setuptools>=77")
    flags = ["--no-build-isolation", "--no-cache-dir"]
    install(tool, home, *flags, sources["sdist"], PGSDK_CACHE_DIR=cache)
    check_quickstart(home, PGSDK_CACHE_DIR="/proc/nowhere", CXX="no-such-compiler")
    install(tool, home, "--no-deps", "--force-reinstall", sources["wheel"])
    assert not any(home.glob("lib/*/site-packages/pgsdk/_prebuilt/*/*"))
