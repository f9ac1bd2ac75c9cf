import multiprocessing
import os
import signal

import pytest
import torch
from support import ROOT
from support.networks import namespace

import pgsdk
from pgsdk._build import built_extension


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The programs that tests start import `support` too.
    paths = [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_sessionstart():
    """Compiling the core takes a while, which must not count against the first test's limit."""
    built_extension()
    if torch.__version__ < "2.12":
        # With no GPU, its fake tensors install a CUDA guard that the first thread to use them owns.
        # That thread must not be a rank's, which ends.
        torch._C._ensureCUDADeviceGuardSet()


@pytest.fixture(scope="session", autouse=True)
def warm_fork_server():
    """Each rank imports its test's module, which is cheap once the server has done the rest."""
    multiprocessing.set_forkserver_preload(
        ["pgsdk._elastic", "pgsdk.testing", "pytest", "torch._dynamo"]
    )
    # The first fork waits for those imports, which must not count against a test's deadlines.
    first = multiprocessing.get_context("forkserver").Process()
    first.start()
    first.join()


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """No launcher or setting from outside, and loopback even where a store names no host."""
    ours = ("PGSDK_SECRET", "PGSDK_STORE", "PGSDK_TRANSPORT", "PGSDK_INTERFACE", "PGSDK_PATCH")
    ours += ("PGSDK_REPLACE_GLOO", "PGSDK_VLLM")
    torchs = ("RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "GLOO_SOCKET_IFNAME")
    for name in list(os.environ):
        if name.startswith((*ours, "PGSDK_STREAMS", *torchs, "SLURM", "OMPI_", "PMI")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PGSDK_HOST", "127.0.0.1")


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch, plain_environment):
    monkeypatch.setenv("PGSDK_TRANSPORT", "tcp" if request.param == "tcp" else "auto")
    return request.param


@pytest.fixture
def isolated():
    """What to put before a command to give it a network of its own, where that is possible."""
    with namespace() as name:
        yield ["ip", "netns", "exec", name] if name else []


@pytest.fixture
def tcp():
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True, timeout=30) as server:
        yield server
