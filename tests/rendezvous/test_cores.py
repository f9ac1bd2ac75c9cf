"""What a rank makes of its affinity mask, its cgroup and its machine's NUMA nodes."""

from types import SimpleNamespace

import pytest
import torch

from pgsdk._rendezvous import cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files into a made-up /sys and /proc."""
    for name in "_NUMA_NODES", "_CGROUPS", "_OWN_CGROUPS":
        monkeypatch.setattr(cores, name, tmp_path / getattr(cores, name).relative_to("/"))
    monkeypatch.setattr(cores, "_numa_nodes", cores._numa_nodes.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    return write


def first_of(*masks):
    members = [SimpleNamespace(boot="here", network=1, cpus=f"{mask:x}") for mask in masks]
    return cores.cores_of(members[0], [*members, SimpleNamespace(boot="far", network=1, cpus="1")])


def test_ranks_share_the_cores_that_they_may_run_on(machine, monkeypatch):
    assert first_of(0b11, 0b11, 0b11) == (True, 0)
    assert first_of(0b11, 0b11) == (False, 0)
    assert first_of(0b111111, 0b111111) == (False, 2)
    assert first_of(0b111, 0b1000) == (False, 2)
    assert first_of(0b1000, 0b111) == (False, 0)
    assert first_of(0xFFFF) == (False, 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert first_of(0xFFFF) == (False, 1)


def test_the_tightest_quota_of_cgroup_version_2_counts(machine):
    machine("proc/self/cgroup", "0::/pod/job")
    machine("sys/fs/cgroup/pod/job/cpu.max", "max 100000")
    assert first_of(0xFFFF, 0xFFFF).spare == 3
    machine("sys/fs/cgroup/pod/cpu.max", "500000 100000")
    assert first_of(0xFFFF, 0xFFFF).spare == 1
    machine("sys/fs/cgroup/cpu.max", "50000 100000")
    assert first_of(0xFFFF, 0xFFFF).spare == 0


def test_a_quota_of_cgroup_version_1_counts(machine):
    machine("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1")
    machine("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", 100000)
    machine("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", -1)
    assert first_of(0xFFFF).spare == 3
    machine("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", 200000)
    assert first_of(0xFFFF).spare == 1


def test_a_rank_is_on_a_numa_node_only_if_it_is_bound_to_one_of_several(machine):
    machine("sys/devices/system/node/node0/cpumap", "00000000,0000000f")
    assert cores.numa_node_of(0b11) == -1
    machine("sys/devices/system/node/node2/cpumap", "00000001,000000f0")
    assert [cores.numa_node_of(mask) for mask in (0b11, 1 << 32, 0x18)] == [0, 2, -1]
