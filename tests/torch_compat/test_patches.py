"""When pgsdk patches torch, how it undoes that, and what happens with patching turned off."""

import gc
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import assert_works, fails, group, python
from support.training import batch, wrapped
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

import pgsdk
from pgsdk.testing import launch

SNAPSHOT = """
import os, signal, sys, torch, torch.distributed as dist

modules = [m for name, m in sys.modules.items() if name.startswith("torch.distributed")]
owners = [torch, torch._C._distributed_c10d, *modules, torch.Tensor, torch.futures.Future,
          dist.ProcessGroup, dist.Work, dist.Store, dist.Backend, dist.DeviceMesh,
          torch.nn.parallel.DistributedDataParallel]

def snapshot():
    names = {(id(o), k): v for o in owners for k, v in vars(o).items() if type(v) is not type(sys)}
    # torch sets this flag of its own when it first describes its groups to the compiler.
    names.pop((id(dist.device_mesh), "_distributed_opaque_types_registered"), None)
    names[0, "_World"] = type(dist.distributed_c10d._world)
    names[0, "_set_pg_timeout"] = dist.distributed_c10d._set_pg_timeout.__code__
    names[0, "batch_isend_irecv"] = dist.batch_isend_irecv.__code__
    return names, (dict(os.environ), list(dist.Backend.backend_list), torch.get_num_threads(),
                   signal.getsignal(signal.SIGINT), torch.get_rng_state().tolist(),
                   dict(dist.distributed_c10d._world.pg_map), dist.is_initialized())

def show_changes():
    now = snapshot()
    assert now[1] == before[1]
    print(*sorted(k[1] for k in before[0] | now[0] if before[0].get(k) is not now[0].get(k)), ".")

before = snapshot()
import pgsdk

assert pgsdk.ProcessGroup and pgsdk.Join
show_changes()
with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
    pg.allreduce(torch.ones(1)).wait()
    show_changes()
    with pg.scope():
        dist.all_reduce(torch.ones(1))
    show_changes()
del pg
show_changes()
os.environ["PGSDK_PATCH_TORCH"] = "0"
before = snapshot()
with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg, pg.subgroup([0]):
    show_changes()
"""


def test_torch_is_patched_only_when_and_while_it_is_needed():
    imported, made, scoped, gone, off = (
        set(line.split()) for line in python(SNAPSHOT).split(".")[:5]
    )
    assert imported == gone == off == set()
    batches = {"batch_isend_irecv"} if torch.__version__ < "2.14" else set()
    assert made == {"_World", "_ddp_init_helper", "register_comm_hook", "from_group", *batches}
    assert scoped > made | {"__init__", "_new_group_with_tag", "_set_pg_timeout"}


def single():
    return pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1)


def patch_as_another_library(calls):
    def spy(owner, name):
        inner = getattr(owner, name)

        def outer(*args, **kwargs):
            calls.append(name)
            return inner(*args, **kwargs)

        setattr(owner, name, outer)

    class World(type(c10d._world)):
        @property
        def pg_names(self):
            calls.append("pg_names")
            return super().pg_names

    spy(DistributedDataParallel, "_ddp_init_helper")
    spy(c10d, "_new_group_with_tag")
    spy(c10d, "_set_pg_timeout")
    c10d._world.__class__ = World


def beside_another_library(store, rank, size, is_first):
    def use_gloo():
        calls.clear()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        wrapped(dist.new_group())(batch(0)).sum().backward()
        c10d._set_pg_timeout(timedelta(seconds=30))
        dist.destroy_process_group()
        assert set(calls) == {
            "_ddp_init_helper",
            "_new_group_with_tag",
            "_set_pg_timeout",
            "pg_names",
        }

    calls = []
    if is_first:
        patch_as_another_library(calls)
    for turn in range(2):
        with single() as pg, pg.scope():
            if turn == 0 and not is_first:
                patch_as_another_library(calls)
            assert isinstance(dist.new_group(), pgsdk.ProcessGroup)
            ddp = wrapped(pg)
            pg.shrink()
            with fails(pgsdk.UsageError, "changed"):
                ddp(batch(0))
        use_gloo()
        del pg, ddp
        while gc.collect():
            pass
        assert c10d._world.pg_map is c10d._pg_map or not is_first
        use_gloo()
        with pytest.raises(ValueError) as caught:
            dist.get_rank()
        assert not isinstance(caught.value, pgsdk.Error)


@pytest.mark.parametrize("is_first", [True, False], ids=["before ours", "after ours"])
def test_another_librarys_patches_stay(is_first, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch(beside_another_library, 1, args=[is_first])


@pytest.mark.parametrize("text", ["0", " Off ", "FALSE", "no"])
def test_what_needs_a_patch_names_the_setting(text, monkeypatch):
    monkeypatch.setenv("PGSDK_PATCH_TORCH", text)
    with single() as root:
        monkeypatch.delenv("PGSDK_PATCH_TORCH")
        with root.subgroup([0]) as pg:
            assert_works(pg)
            for call in pg.scope, pg.device_mesh, pg.resync:
                with fails(pgsdk.UsageError, "PGSDK_PATCH_TORCH"):
                    call()


def test_the_setting_is_checked(monkeypatch):
    for text in "1", " Yes", "":
        monkeypatch.setenv("PGSDK_PATCH_TORCH", text)
        with single() as pg, pg.scope():
            assert dist.get_world_size() == 1
    monkeypatch.setenv("PGSDK_PATCH_TORCH", "never")
    with fails(pgsdk.UsageError, "PGSDK_PATCH_TORCH", "'never'"):
        single()


def unpatched(store, rank, size):
    os.environ["PGSDK_PATCH_TORCH"] = "0"
    with pytest.warns(RuntimeWarning, match="PGSDK_PATCH_TORCH.*SyncBatchNorm"):
        pg = group(store, rank, size)
    dist.all_reduce(tensor := torch.tensor(rank + 1), group=pg)
    dist.broadcast(tensor.add_(rank), group=pg, group_src=1)
    dist.barrier(pg)
    assert tensor == 4
    ddp = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=pg)
    ddp(torch.tensor([float(rank)])).backward()
    assert ddp.module.weight.grad == 0.5
    with fails(pgsdk.UsageError, "PGSDK_PATCH_TORCH"):
        pgsdk.Join([ddp])
    with pgsdk.Join(pg):
        for _ in range(rank):
            assert pg.allreduce(torch.ones(1)).result()[0] == 1
    for change in pg.shrink, lambda: pg.reconfigure(pgsdk.MemoryStore(), 0, 1):
        with fails(pgsdk.UsageError, "PGSDK_PATCH_TORCH", "DDP"):
            change()
    assert_works(pg)
    del ddp
    gc.collect()
    pg.agree(True).wait()
    assert pg.shrink() == [0, 1]
    pg.close()

    warnings.simplefilter("error", RuntimeWarning)
    pgsdk.register_with_torch()
    dist.init_process_group("pgsdk", store=store.prefix("world"), rank=rank, world_size=size)
    assert_works(dist.init_device_mesh("cpu", (size,)).get_group())
    with fails(pgsdk.UsageError, "PGSDK_PATCH_TORCH", "init_process_group"):
        dist.group.WORLD.shrink()
    assert type(c10d._world) is c10d._World


def test_without_patches_a_group_that_torch_depends_on_cannot_change():
    launch(unpatched, 2)
