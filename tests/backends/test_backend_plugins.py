"""Choosing backends, the two example packages, and pgsdk under init_process_group."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ROOT
from support.harness import assert_works, fails, group, until
from support.toy_backends import OverTheStore

import pgsdk
from pgsdk._backends import registry
from pgsdk.testing import launch

EXAMPLES = ROOT / "examples/backends"


@pytest.fixture(autouse=True)
def no_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def alone(**settings):
    return pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, **settings)


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("the known ones are ['gloo', 'native', 'nccl'", {"backend": "golo"}),
        ("not int", {"backend": 3}),
        ("at least one", {"backend": {}}),
        ("none twice", {"backend": {"cpu": "native", "CPU": "gloo"}}),
        ("device types", {"backend": {"cuda:0": "nccl"}}),
        ("device types", {"backend": {"gpu": "nccl"}}),
        ('is for "cuda"', {"backend": {"cpu": "nccl"}}),
        ("True or False", {"options": {"check": "yes"}}),
        ("must be a dict", {"options": {"backend": "gloo"}}),
    ],
)
def test_bad_choices_are_refused(words, settings):
    with fails(pgsdk.UsageError, words):
        alone(**settings)


def test_registering():
    pgsdk.register_backend(" Mine ", OverTheStore)
    pgsdk.register_backend("mine", OverTheStore)
    for name, factory, words in [
        ("mine", pgsdk.Backend, "replace=True"),
        ("Gloo", OverTheStore, "built in"),
        ("a b", OverTheStore, "name"),
        ("other", "gloo", "callable"),
    ]:
        with fails(pgsdk.UsageError, words):
            pgsdk.register_backend(name, factory)
    with alone(backend={"cpu": "MINE", "cuda": "nccl"}) as pg:
        pgsdk.register_backend("mine", lambda context: None, replace=True)
        assert_works(pg)


def test_an_entry_point_is_loaded_only_when_named(tmp_path, monkeypatch):
    (info := tmp_path / "toys-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toys\nVersion: 1\n")
    entries = (
        "[pgsdk.backends]\nGood = support.toy_backends:OverTheStore\nbad = no_such_module:make\n"
    )
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    with alone(backend="good") as pg:
        assert_works(pg)
    with fails(pgsdk.UsageError, "failed to load", "no_such_module"):
        alone(backend="bad")


def test_ranks_must_choose_alike():
    def main(store, rank, size):
        with fails(pgsdk.RendezvousError, "differ in backend", "cpu=gloo"):
            group(store, rank, size, backend=["native", "gloo"][rank])

    launch(main, 2, threads=True)


def test_factories_learn_their_place_and_subgroups_inherit_them_and_no_key_is_left():
    store = pgsdk.MemoryStore()

    def main(_, rank, size):
        seen = []

        def factory(context):
            assert (context.timeout, context.options, context.device) == (60, {"k": 1}, "cpu")
            context.store.prefix("nested").set("key", "value")
            seen.append((context.rank, context.size, list(context.parent_ranks)))
            return OverTheStore(context)

        with group(store, rank, size, backend=factory, options={"backend": {"k": 1}}) as pg:
            pair = pg.split(None if rank == 1 else 0, key=-rank)
            assert seen == []
            assert_works(pg)
            assert seen.pop() == (rank, 3, [0, 1, 2])
            if pair is not None:
                with pair:
                    assert_works(pair)
                assert seen.pop() == (1 - rank // 2, 2, [2, 0])
                (pg.send if rank == 2 else pg.recv)(torch.ones(1), 2 - rank).wait()
                assert seen == [(1 - rank // 2, 2, [2, 0])]

    launch(main, 3, threads=True)
    until(lambda: store.list_keys() == [])


def test_composed_reductions_have_the_bits_of_the_native_ones():
    def main(store, rank, size):
        terms = torch.randn(1001, generator=torch.Generator().manual_seed(rank))
        with group(store, rank, size) as pg, pg.subgroup(range(3), backend=OverTheStore) as other:
            for dtype in (torch.float32, torch.bfloat16):
                ours, theirs = terms.to(dtype, copy=True), terms.to(dtype, copy=True)
                pg.allreduce(ours, "avg").wait()
                other.allreduce(theirs, "avg").wait()
                assert torch.equal(ours, theirs)

    launch(main, 3, threads=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Both examples, installed by pip from copies outside the tree."""
    root = tmp_path_factory.mktemp("plug ins")
    packages = [shutil.copytree(each, root / each.name) for each in EXAMPLES.iterdir()]
    flags = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", root / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *packages], check=True)
    return root / "site"


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, EXAMPLES / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.mark.usefixtures("installed")
class TestSocketExample(load(Path("socket_backend/test_sockets.py")).TestSockets):
    def test_ddp_trains_on_it(self):
        train = load(Path("socket_backend/train.py")).train

        def main(store, rank, size):
            with group(store, rank, size, backend="sockets") as pg:
                return train(pg)

        assert max(launch(main, 2, threads=True)) < 1e-4

    def test_another_version_of_the_headers_is_refused(self, monkeypatch):
        import pgsdk_sockets

        monkeypatch.setattr(pgsdk._native, "ABI_VERSION", 2)
        words = "built for version 1", "has version 2", "get_include()"
        with fails(pgsdk.UsageError, *words):
            alone(backend="sockets")
        with alone(backend=lambda c: pgsdk_sockets.create(c)) as pg, fails(pgsdk.PeerError, *words):
            assert_works(pg)


@pytest.mark.usefixtures("installed")
class TestReductionServerExample(
    load(Path("reduction_server/test_reduction_server.py")).TestReductionServer
):
    pass


def _an_ordinary_torch_program(store, rank, size):
    pgsdk.register_with_torch()
    if rank == 0:
        store.set("port", str((server := pgsdk.TCPStore("127.0.0.1", 0, is_server=True)).port))
    client = dist.TCPStore("127.0.0.1", int(store.get("port")))
    for round in range(2):
        dist.init_process_group("pgsdk", store=client, rank=rank, world_size=size)
        assert isinstance(dist.group.WORLD, pgsdk.ProcessGroup) and dist.get_backend() == "pgsdk"
        assert (dist.get_rank(), dist.get_world_size()) == (rank, size)
        dist.all_reduce(tensor := torch.ones(2))
        dist.all_gather_object(names := [None] * size, f"rank {rank}")
        assert tensor.tolist() == [3, 3] and names == ["rank 0", "rank 1", "rank 2"]

        ends = dist.new_group([0, 2])
        if rank != 1:
            assert isinstance(ends, pgsdk.ProcessGroup) and dist.get_rank(ends) == rank // 2
            dist.broadcast(tensor.fill_(rank), src=2, group=ends)
            assert tensor.tolist() == [2, 2]
        pair = [
            dist.P2POp(dist.isend, torch.tensor([rank]), (rank + 1) % size),
            dist.P2POp(dist.irecv, got := torch.tensor([-1]), (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        assert got.item() == (rank - 1) % size

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == pytest.approx(1)
        dist.barrier()
        if round == 1:
            with fails(pgsdk.MismatchError, "different dtypes"):
                dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))
        world = dist.group.WORLD
        dist.destroy_process_group()
        with fails(pgsdk.ClosedError):
            world.barrier()
    store.set(f"done {rank}", "")
    store.wait([f"done {rank}" for rank in range(size)])
    if rank == 0:
        server.close()


def test_init_process_group_gives_an_ordinary_torch_program_our_groups():
    launch(_an_ordinary_torch_program, 3)
