"""Which of its machine's cores a rank may use, and which NUMA node those are on."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pgsdk._rendezvous.records import NO_NUMA_NODE, Member

# A chunk is cut into at most 16 slices, and a few cores are enough to saturate memory.
_MAX_THREADS = 4
_MAX_CPUS = 4096
_NUMA_NODES = Path("/sys/devices/system/node")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class Cores(NamedTuple):
    oversubscribed: bool  # Whether the machine's ranks outnumber the cores that they may use.
    spare: int  # How many threads may help this rank with large copies and sums.


def own_cpus() -> int:
    """The mask of the CPUs that this thread may run on."""
    return sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < _MAX_CPUS)


def cores_of(own: Member, members: Sequence[Member]) -> Cores:
    masks = [int(member.cpus, 16) for member in members if member.boot == own.boot]
    cpus = int(own.cpus, 16)
    rivals = sum(1 for mask in masks if mask & cpus)
    threads = min(cpus.bit_count() // rivals, _MAX_THREADS)
    if threads > 1:
        # The ranks of one network namespace are taken to be in one container, with one quota.
        in_container = sum((m.boot, m.network) == (own.boot, own.network) for m in members)
        threads = int(min(threads, torch.get_num_threads(), _quota() / in_container))
    shared = functools.reduce(int.__or__, masks).bit_count()
    return Cores(len(masks) > shared, max(0, threads - 1))


def numa_node_of(cpus: int) -> int:
    """The NUMA node that has all of these CPUs, if the machine has several."""
    nodes = _numa_nodes()
    holders = [node for node, mask in nodes if mask & cpus]
    return holders[0] if len(nodes) > 1 and len(holders) == 1 else NO_NUMA_NODE


@functools.cache
def _numa_nodes() -> tuple[tuple[int, int], ...]:
    """The number of each node, and the mask of its CPUs."""
    return tuple(
        (int(file.parent.name.removeprefix("node")), int(_read(file).replace(",", "") or "0", 16))
        for file in _NUMA_NODES.glob("node[0-9]*/cpumap")
    )


def _quota() -> float:
    """How many cores' worth of time the process's cgroup and those above it allow."""
    cores = math.inf
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            # The first file is that of cgroup version 2, and the others are those of version 1.
            names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdigit():
                cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
