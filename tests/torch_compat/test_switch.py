"""PGSDK_REPLACE_GLOO. test_like_gloo.py also runs its programs under it."""

import json
import os
import sys
from datetime import timedelta
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist
from support.commands import command
from support.harness import CLAIM, TIMEOUT, fails, meet, output_of
from support.store_servers import reserved_port

import _pgsdk_hooks
import pgsdk
from pgsdk.testing import launch

CPU = torch.device("cpu")
LONG = timedelta(seconds=TIMEOUT)

PROGRAM = """
import json, subprocess, sys
import torch, torch.distributed as dist

imported = sorted(name for name in sys.modules if "pgsdk" in name and "editable" not in name)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
seen = [imported, dist.get_backend(), type(dist.group.WORLD).__module__.split(".")[0]]
dist.destroy_process_group()
print(json.dumps(seen), flush=True)
if sys.argv[1:]:
    subprocess.run([sys.executable, __file__], check=True)
"""


def switch_on(value="1"):
    """What `import torch` does, for a rank that was forked with torch imported."""
    os.environ.update(PGSDK_REPLACE_GLOO=value, GLOO_SOCKET_IFNAME="lo")
    (entry,) = entry_points(group="torch.backends", name="pgsdk")
    entry.load()()


def total(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()


def reports(path, *arguments, **variables):
    path.write_text(PROGRAM)
    out = output_of(sys.executable, path, *arguments, env={"GLOO_SOCKET_IFNAME": "lo", **variables})
    return [json.loads(line) for line in out.splitlines() if line.startswith("[[")]


def test_the_variable_reaches_a_program_and_its_children_with_no_edit(tmp_path):
    expected = [["_pgsdk_hooks", "_pgsdk_hooks.torch_private"], "gloo", "pgsdk"]
    assert reports(tmp_path / "program.py", "child", PGSDK_REPLACE_GLOO="1") == [expected] * 2


def test_without_the_variable_torch_imports_only_the_hook(tmp_path):
    assert reports(tmp_path / "program.py") == [[["_pgsdk_hooks"], "gloo", "torch"]]


def with_a_value(store, rank, size, value):
    switch_on(value)
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    except pgsdk.UsageError as error:
        return str(error)
    return isinstance(dist.group.WORLD, pgsdk.ProcessGroup)


def test_the_value_is_read_as_people_type_it(monkeypatch):
    for value in "", " ", "0", "False", " NO\r", "off":
        monkeypatch.setenv("PGSDK_REPLACE_GLOO", value)
        _pgsdk_hooks.on_torch_import()
        assert dist.ProcessGroupGloo is torch._C._distributed_c10d.ProcessGroupGloo
    assert launch(with_a_value, 1, args=(" True\r",)) == [True]
    (refusal,) = launch(with_a_value, 1, args=("gloo",))
    assert "PGSDK_REPLACE_GLOO must be one of" in refusal and "'gloo'" in refusal


def every_way_to_ask(store, rank, size):
    switch_on()
    for index, backend in enumerate(["gloo", "GLOO", None, "cpu:gloo"]):
        own = store.prefix(str(index))
        dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=LONG)
        mesh = dist.init_device_mesh("cpu", (size, 1), mesh_dim_names=("dp", "tp"))
        for group in dist.group.WORLD, dist.new_group(), mesh.get_group("dp"):
            assert isinstance(group, pgsdk.ProcessGroup) and total(group) == size
            assert group.name() == group._get_backend_name() == "gloo"
            assert isinstance(group._get_backend(CPU), dist.ProcessGroupGloo)
        assert backend is None or dist.get_backend() == backend.lower()
        with fails(pgsdk.MismatchError, 'group "default_pg"'):
            dist.all_reduce(torch.ones(1 + rank))
        meet(store, f"failed {index}", rank, size)
        dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, no backend means NCCL")
def test_each_way_to_ask_for_gloo_gives_a_group_that_answers_to_its_name():
    launch(every_way_to_ask, 2)


def beside_another_backend(store, rank, size):
    """torch's fake backend stands in for NCCL, which needs a GPU for each rank."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    switch_on()
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    side, mixed = dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo,cuda:fake")
    assert not isinstance(dist.group.WORLD, pgsdk.ProcessGroup) and total() == 1
    assert isinstance(side, pgsdk.ProcessGroup) and dist.get_backend(side) == "gloo"
    assert mixed._get_backend(torch.device("cuda")).name() == "fake"
    dist.monitored_barrier(side)
    for group in side, mixed:
        assert total(group) == size
        with fails(pgsdk.MismatchError):
            dist.all_reduce(torch.ones(1 + rank), group=group)


def test_the_gloo_side_groups_of_another_backends_job_are_replaced():
    launch(beside_another_backend, 2)


def by_the_class(store, rank, size):
    from torch.distributed import ProcessGroupGloo

    switch_on()  # A second call changes nothing.
    options = ProcessGroupGloo._Options()
    options._timeout, options._devices = LONG / 2, [ProcessGroupGloo.create_device("127.0.0.1")]
    made = {
        timedelta(minutes=30): dist.ProcessGroupGloo(store.prefix("a"), rank, size),
        LONG: dist.ProcessGroupGloo(store.prefix("b"), rank, size, timeout=LONG),
        LONG / 2: dist.ProcessGroupGloo(store.prefix("c"), rank, size, options),
    }
    for timeout, backend in made.items():
        assert isinstance(backend, ProcessGroupGloo) and backend.options._timeout == timeout
        with fails(pgsdk.MismatchError):
            backend.allreduce([torch.ones(1 + rank)]).wait()
    # vLLM and torchft put such a backend into a group of torch's.
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(CPU, kind, ProcessGroupGloo(store.prefix("d"), rank, size, LONG))
    group.allreduce(tensor := torch.ones(1)).wait()
    assert tensor == size and group._get_backend(CPU).name() == "pgsdk" and group.name() == "gloo"


def switched(store, rank, size, function):
    switch_on()
    return function(store, rank, size)


def test_a_library_that_calls_gloos_class_gets_pgsdk():
    launch(switched, 2, args=(by_the_class,))


def asking_for_the_real_one(store, rank, size):
    class Subclass(dist.ProcessGroupGloo):
        pass

    real = Subclass(dist.HashStore(), 0, 1)
    assert real.name() == "gloo" and isinstance(real, dist.ProcessGroupGloo)
    assert not isinstance(dist.ProcessGroupGloo(dist.HashStore(), 0, 1), Subclass)
    with pgsdk.ProcessGroup(store.prefix("g"), rank, size, backend="gloo") as pg:
        assert total(pg) == size
        return [key for key in store.list_keys() if key.startswith("g/pgsdk.backend")]


def test_a_subclass_and_pgsdks_own_gloo_backend_get_the_real_gloo():
    for keys in launch(switched, 2, args=(asking_for_the_real_one,)):
        assert keys and not any(CLAIM in key for key in keys)


def in_debug_mode(store, rank, size):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    for _ in range(2):
        model(torch.tensor([float(rank)])).backward()
    return model.module.weight.grad.item()


def test_torchs_debug_mode_works():
    assert launch(switched, 2, args=(in_debug_mode,)) == [1, 1]


def alone_at_the_start(store, rank, size, port):
    switch_on()
    with fails(pgsdk.DeadlineError, "rank 1 did not arrive", "must be set for every", ranks=[1]):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=1), 2, 0)


def test_a_rank_that_never_starts_is_named():
    with reserved_port() as port:
        launch(alone_at_the_start, 1, args=(port,))


def by_pgsdks_name(store, rank, size):
    if torch.__version__ < "2.14":  # This is what later versions do by themselves.
        (entry,) = entry_points(group="torch.distributed.backends", name="pgsdk")
        entry.load()()
    dist.init_process_group("pgsdk", store=store, rank=rank, world_size=size)
    return isinstance(dist.group.WORLD, pgsdk.ProcessGroup), total(dist.new_group())


def test_torch_finds_the_name_pgsdk_through_its_entry_point():
    assert launch(by_pgsdks_name, 2) == [(True, 2)] * 2


def test_doctor_says_when_the_variable_has_had_no_effect(monkeypatch):
    monkeypatch.setenv("PGSDK_REPLACE_GLOO", "1")  # torch has been imported without it.
    code, text = command("doctor")
    assert code == 1 and "torch did not call pgsdk's entry point" in text
