"""`ProcessGroup.from_env` under real launchers, and from Slurm's variables."""

import os
import shutil
import sys
import sysconfig

import pytest
import torch.distributed as dist
from support.harness import assert_works, fails, meet, output_of
from support.networks import enter, two_hosts
from support.store_servers import reserved_port

import pgsdk
from pgsdk._rendezvous.launchers import find_launch
from pgsdk.testing import launch

WORKER = """
import os, sys, torch, pgsdk

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
for _ in range(2):
    with pgsdk.ProcessGroup.from_env(timeout=60) as pg:
        with pgsdk.ProcessGroup.from_env("other", timeout=60) as other:
            (total,) = other.allreduce(torch.tensor(pg.rank() + 1)).result()
        if attempt < int(sys.argv[1]):
            pg.recv(total, 1).wait() if pg.rank() == 0 else os._exit(1)
assert not torch.distributed.is_initialized()
os.write(1, f"attempt {attempt}: rank {pg.rank()} of {pg.size()} has {total}\\n".encode())
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    return tmp_path / "worker.py"


def assert_both_reported(output, attempt):
    assert sorted(output.splitlines()) == [
        f"attempt {attempt}: rank {r} of 2 has 3" for r in (0, 1)
    ]


@pytest.mark.parametrize("restarts", [0, 1])
def test_torchrun(worker, isolated, restarts):
    if not isolated:
        pytest.skip("torchrun listens on every interface, and a network namespace needs root")
    meeting = (
        ["--standalone", "--local-addr=127.0.0.1"] if restarts else ["--master-addr=127.0.0.1"]
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    output = output_of(*isolated, *torchrun, f"--max-restarts={restarts}", worker, restarts)
    assert_both_reported(output, restarts)


def test_mpirun(worker, isolated):
    mpirun = shutil.which("mpirun", path=sysconfig.get_path("scripts"))
    if mpirun is None:
        pytest.skip("Open MPI is not installed; it comes with the bench extra")
    command = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["--host", "localhost:2", "-n", 2, sys.executable, worker, 0]
    assert_both_reported(output_of(*isolated, *command), 0)


def from_variables(store, rank, size, variables):
    os.environ.update({name: text.format(rank) for name, text in variables.items()})
    for _ in range(2):
        with pgsdk.ProcessGroup.from_env(timeout=60) as pg:
            assert (pg.rank(), pg.size()) == (rank, size)
            assert_works(pg)
    meet(store, "closed", rank, size)


SLURM = {"SLURM_PROCID": " 0{}\n", "SLURM_NTASKS": "3 ", "SLURM_JOB_ID": "7"}
BATCH = SLURM | {"SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "localhost"}


@pytest.mark.parametrize(
    "variables",
    [
        SLURM | {"SLURM_JOB_NODELIST": " 127.0.0.[1-3,9],login ", "MASTER_PORT": " PORT "},
        SLURM | {"SLURM_NTASKS": "9", "SLURM_STEP_NUM_TASKS": "3", "PGSDK_STORE": " file://PATH "},
        {"PMI_RANK": "{}", "PMI_SIZE": "3", "PGSDK_STORE": "TCP://localhost:PORT/job"},
        {"RANK": "{}", "WORLD_SIZE": "+3", "MASTER_ADDR": " localhost", "MASTER_PORT": "PORT"}
        | SLURM
        | {"SLURM_PROCID": "0"},
        {"PMI_RANK": "{}", "PMI_SIZE": "3", "SLURM_STEP_NUM_TASKS": "3", "MASTER_PORT": "PORT"}
        | {"SLURM_STEP_NODELIST": "localhost"},
    ],
    ids=["slurm", "slurm step", "pmi", "torch inside slurm", "srun with pmi2"],
)
def test_a_group_from_variables(variables, tmp_path):
    with reserved_port() as port:
        filled = {
            name: text.replace("PORT", str(port)).replace("PATH", str(tmp_path / "store"))
            for name, text in variables.items()
        }
        launch(from_variables, 3, args=(filled,))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("n[007-010,3],b", "n007"), ("r[1-2]n[3,5]", "r1n3"), ("b,n[1-2]", "b")],
)
def test_slurm_ranks_meet_on_the_first_node_at_a_port_of_their_step(nodes, first, monkeypatch):
    for name, text in (SLURM | {"SLURM_STEP_NODELIST": nodes}).items():
        monkeypatch.setenv(name, text.format(1))
    servers = []
    for step in "001":
        monkeypatch.setenv("SLURM_STEP_ID", step)
        servers.append(find_launch().server)
    assert servers[0][0] == first and servers[0] == servers[1] != servers[2]


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({}, "no launcher"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        ({"RANK": "zero", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, "rank is 2"),
        ({"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "::1", "MASTER_PORT": "70000"}, "port"),
        (BATCH, "srun"),
        (BATCH | {"MASTER_ADDR": "127.0.0.1", "SLURMD_NODENAME": "localhost"}, "srun"),
        (BATCH | {"SLURM_STEP_ID": "4294967290"}, "srun"),
    ],
)
def test_missing_or_wrong_variables_are_named(variables, phrase, monkeypatch):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with fails(pgsdk.UsageError, phrase):
        pgsdk.ProcessGroup.from_env(timeout=1)


def launched_at(port, rank=0, size=1):
    place = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def beside_a_stranger(store, rank, size, port, by_url):
    launched_at(port)
    if by_url:
        os.environ["PGSDK_STORE"] = f"tcp://127.0.0.1:{port}"
    setting = "PGSDK_STORE" if by_url else "MASTER_PORT"
    with fails(pgsdk.StoreError, f"port {port} is already in use", setting):
        pgsdk.ProcessGroup.from_env(timeout=60)


@pytest.mark.parametrize("by_url", [False, True])
def test_rank_0_does_not_join_a_store_that_has_taken_its_port(tcp, by_url):
    launch(beside_a_stranger, 1, args=(tcp.port, by_url))


def with_torch(store, rank, size, port, torch_first):
    launched_at(port, rank, size)
    pgsdk.register_with_torch()
    if torch_first:
        dist.init_process_group("pgsdk")
    with pgsdk.ProcessGroup.from_env(timeout=60) as pg:
        if not torch_first:
            dist.init_process_group("pgsdk")
        assert_works(pg)
        assert_works(dist.group.WORLD)
    meet(store, "closed", rank, size)


@pytest.mark.parametrize("torch_first", [False, True])
def test_from_env_and_init_process_group_share_a_port_in_either_order(torch_first):
    with two_hosts() as hosts:  # torch's server listens on every interface.
        launch(on_host, 2, args=(hosts[0], with_torch, 29500, torch_first))


def on_host(store, rank, size, host, function, *args):
    enter(host)
    function(store, rank, size, *args)
