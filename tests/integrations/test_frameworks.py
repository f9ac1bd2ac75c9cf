"""Real frameworks, unedited, give Gloo's results under PGSDK_REPLACE_GLOO and inside a scope."""

import functools
import importlib.util
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
from support.commands import line_of
from support.harness import output_of, started, until
from support.store_servers import reserved_port

from pgsdk._build import cache_root
from pgsdk._trace.file import read_trace

PROGRAMS = Path(__file__).with_name("frameworks")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}: run `make test-slow`")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in "OMP_NUM_THREADS", "HF_HUB_OFFLINE":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS), prepend=os.pathsep)


def torchrun(port):
    flags = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    return [sys.executable, "-m", "torch.distributed.run", *flags]


@pytest.fixture
def compare(tmp_path, isolated):
    return functools.partial(compare_ways, tmp_path, isolated)


def compare_ways(tmp_path, isolated, command_for):
    """Runs `command_for(way, folder, port)` each way. Traces show that pgsdk did the work."""
    results = {}
    for way in "gloo", "switch", "scope":
        (folder := tmp_path / way).mkdir()
        variables = {"PGSDK_TRACE_DIR": str(folder / "traces")}
        if way == "switch":
            variables["PGSDK_REPLACE_GLOO"] = "1"
        with reserved_port() as port:
            output_of(*isolated, *command_for(way, folder, port), env=variables, timeout=280)
        results[way] = [torch.load(folder / f"result{rank}.pt") for rank in range(2)]
        statuses = [read_trace(path).status for path in folder.glob("traces/*")]
        summing = {status.rank for status in statuses if "allreduce" in status.stats.operations}
        assert summing == (set() if way == "gloo" else {0, 1}), way
    # A sum of two terms has the same bits in either order.
    for way in "switch", "scope":
        torch.testing.assert_close(results[way], results["gloo"], rtol=0, atol=0)


def under_torchrun(name):
    def command_for(way, folder, port):
        wrapper = [PROGRAMS / "in_scope.py"] if way == "scope" else []
        return [*torchrun(port), *wrapper, PROGRAMS / name, folder]

    return command_for


@needs("transformers", "accelerate")
def test_transformers_trainer(compare):
    compare(under_torchrun("with_trainer.py"))


@needs("accelerate")
def test_accelerate(compare):
    compare(under_torchrun("with_accelerate.py"))


@needs("transformers")
def test_transformers_tensor_parallelism(compare, tmp_path):
    runpy.run_path(PROGRAMS / "tiny.py")["llama"]().save_pretrained(tmp_path / "llama")
    compare(under_torchrun("with_tensor_parallelism.py"))


@needs("lightning", "torchmetrics")
def test_lightning_with_torchmetrics(compare):
    def command_for(way, folder, port):
        if way == "scope":
            return under_torchrun("with_lightning.py")(way, folder, port)
        return [sys.executable, PROGRAMS / "with_lightning.py", folder]

    compare(command_for)


@needs("ray", "pyarrow")
def test_ray_train(compare, tmp_path, isolated, monkeypatch):
    if not isolated:
        pytest.skip("Ray listens on every interface, and a network namespace needs root")
    monkeypatch.setenv("PGSDK_CACHE_DIR", str(cache_root()))
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes there.
    program = [sys.executable, PROGRAMS / "with_ray.py"]
    compare(lambda way, folder, port: [*program, folder, way])


@needs("lightning", "torchmetrics")
def test_one_command_finds_the_process_and_the_line_of_a_stuck_lightning_job(tmp_path, isolated):
    program, python = PROGRAMS / "with_lightning.py", [*isolated, sys.executable]
    with started(*python, program, tmp_path, "stuck", env={"PGSDK_REPLACE_GLOO": "1"}) as job:
        until(lambda: (tmp_path / "stuck").exists() or job.poll() is not None, 200)
        assert job.poll() is None, job.stderr.read()
        inspect = *python, "-m", "pgsdk", "inspect", "--pid", job.pid
        # A wait is reported only once it has lasted a while.
        report = until(lambda: "=>" in (text := output_of(*inspect)) and text, 60)
        ((pid, host),) = re.findall(r"^=> rank 1 \(pid (\d+) on (\S+)\) has not", report, re.M)
        assert f"PPid:\t{job.pid}\n" in Path(f"/proc/{pid}/status").read_text()
    print(report)
    assert host == socket.gethostname() and report.count("=>") == 1
    assert f"It is at {line_of(program, 'stuck')}, in training_step: time.sleep(600)" in report
