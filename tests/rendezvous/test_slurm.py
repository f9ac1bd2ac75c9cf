"""`from_env` under a real Slurm of one node, in a network namespace."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest
from support.harness import output_of, started, until
from support.networks import ADDRESSES, two_hosts

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={node}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
SlurmctldDebug=error
SlurmdDebug=error
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={node} NodeAddr={address} CPUs=4
PartitionName=all Nodes={node} Default=YES
"""

WORKER = """
import os, torch, pgsdk

with pgsdk.ProcessGroup.from_env(timeout=60) as pg:
    (total,) = pg.allreduce(torch.tensor(pg.rank() + 1)).result()
    os.write(1, f"rank {pg.rank()} of {pg.size()} has {total}\\n".encode())
"""
BOTH = ["rank 0 of 2 has 3", "rank 1 of 2 has 3"]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """What to put before a command to run it on the cluster's node."""
    for program in ("munged", "slurmctld", "slurmd", "srun", "sbatch"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; run `tests/support/fetch_servers.sh slurm`")
    folder, node = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(folder=folder, node=node, address=ADDRESSES[0])
    )
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {node}\n")
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    (folder / "spool").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(32))
    (folder / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force"]
    munged += [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    with two_hosts() as (host, _), contextlib.ExitStack() as daemons:
        # Not `ip netns exec`, which hides the cgroups that slurmd looks for.
        on_node = ["nsenter", f"--net=/run/netns/{host}", "unshare", "--mount", "sh", "-c"]
        mounts = [f'mount --bind "$0/{name}" /etc/{name}' for name in ("hosts", "nsswitch.conf")]
        on_node += [" && ".join([*mounts, 'exec "$@"']), folder]
        on_node += ["env", "-u", "PGSDK_HOST", f"SLURM_CONF={folder}/slurm.conf"]
        daemons.enter_context(started(*on_node, *munged))
        until((folder / "munge.socket").exists)
        daemons.enter_context(started(*on_node, "slurmctld", "-D"))
        slurmd = daemons.enter_context(started(*on_node, "slurmd", "-D"))

        def idle():
            assert slurmd.poll() is None, slurmd.communicate()[1]
            sinfo = [*on_node, "sinfo", "--noheader", "--format=%t"]
            return subprocess.run(sinfo, capture_output=True).stdout == b"idle\n"

        until(idle, 60)
        yield on_node


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    return tmp_path / "worker.py"


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun(slurm, worker, mpi):
    output = output_of(*slurm, "srun", f"--mpi={mpi}", "--ntasks=2", sys.executable, worker)
    assert sorted(output.splitlines()) == BOTH


def test_torchrun_inside_srun(slurm, worker):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert sorted(output_of(*slurm, "srun", "--ntasks=1", *torchrun, worker).splitlines()) == BOTH


def test_a_batch_script_with_and_without_srun(slurm, worker, tmp_path):
    def batch(tasks, *lines):
        options = ["--wait", f"--ntasks={tasks}", f"--output={tmp_path}/output"]
        output_of(*slurm, "sbatch", *options, "--wrap", "\n".join(lines))
        return (tmp_path / "output").read_text()

    alone = f"{sys.executable} {worker}"
    output = batch(2, "export MASTER_ADDR=localhost", f"! {alone}", f"srun {alone}")
    assert "UsageError: Slurm has allocated 2 tasks" in output and "Put srun before" in output
    assert sorted(output.splitlines()[-2:]) == BOTH
    assert batch(1, alone) == "rank 0 of 1 has 1\n"
