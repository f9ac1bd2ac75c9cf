"""reshard: any layout to any other, compared with gathering and slicing."""

import asyncio
import itertools
import random
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from support.harness import LARGE, TIMEOUT, assert_works, fails, meet, memory
from support.toy_backends import OverTheStore
from support.training import adam, assert_close, mlp, seeded, train, weights
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import pgsdk
from pgsdk import TensorSlice
from pgsdk._reshard import planner, protocol, transfer
from pgsdk.testing import launch, run

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
OTHERS = [torch.int64, torch.uint8, torch.bool, torch.complex64]


def bytes_sent(pg):
    """By this rank's reshards, in tensors and in plans."""
    records = pg._resharder._channel.subgroup.records()
    assert len(records) < 1024, "some were dropped"
    return sum(record.bytes for record in records if not record.name.startswith("recv"))


def random_boxes(rng, shape):
    """Cuts the whole into boxes, unevenly. Some may be empty."""
    boxes = [[(0, extent) for extent in shape]]
    for _ in range(rng.randrange(6) if shape else 0):
        box, dimension = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        start, stop = box[dimension]
        at = rng.randint(start, stop)
        boxes += [
            [*box[:dimension], span, *box[dimension + 1 :]] for span in [(start, at), (at, stop)]
        ]
    return boxes


def part_of(whole, box):
    return whole[tuple(slice(*span) for span in box)]


def scrambled(rng, tensor):
    """A copy whose memory is in another order, with gaps."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    room = torch.zeros(*(tensor.shape[d] for d in order), rng.choice([1, 2]), dtype=tensor.dtype)
    return room[..., 0].permute([order.index(d) for d in range(tensor.dim())]).copy_(tensor)


def random_case(seed, size):
    """Each rank's source and target, and each target tensor with what it should hold."""
    rng = random.Random(seed)
    sources, targets, checks = ([kind() for _ in range(size)] for kind in (dict, dict, list))
    for family in range(rng.randrange(1, 5)):
        shape = [rng.choice([0, 1, 2, 5, 5, 9, 9, 16, 16]) for _ in range(rng.randrange(4))]
        dtype = rng.choice(FLOATS + OTHERS)
        # Several layouts of one tensor may be on offer, and they overlap in part.
        held = [
            (rank, box)
            for _ in range(rng.randint(1, 2))
            for box in random_boxes(rng, shape)
            for rank in rng.sample(range(size), rng.randint(1, min(2, size)))
        ]
        wanted = [
            (r, b) for r in range(size) for b in random_boxes(rng, shape) if rng.random() < 0.5
        ]
        dtypes = [rng.choice(FLOATS) if dtype in FLOATS else dtype for _ in range(size)]
        for name in (f"{family}.{member}" for member in range(rng.choice([1, 1, 7]))):
            noise = torch.rand(shape, generator=torch.Generator().manual_seed(rng.randrange(2**32)))
            whole = (noise < 0.5 if dtype is torch.bool else 100 * noise + 1).to(dtype)
            for rank, box in held:
                own = scrambled(rng, part_of(whole, box))
                sources[rank].setdefault(name, set()).add(
                    TensorSlice(own, [a for a, _ in box], shape)
                )
            for rank, box in wanted:
                expected = part_of(whole, box).to(dtypes[rank])
                own = scrambled(rng, torch.zeros_like(expected))
                targets[rank].setdefault(name, set()).add(
                    TensorSlice(own, [a for a, _ in box], shape)
                )
                checks[rank].append((own, expected))
    return sources, targets, checks


def check_random_cases(pg, cases):
    for seed, (sources, targets, checks) in cases.items():
        pg.reshard(sources[pg.rank()] or None, targets[pg.rank()], atomic=seed % 3 == 0).wait()
        for own, expected in checks[pg.rank()]:
            assert own.tolist() == expected.tolist(), f"seed {seed}"


@pytest.mark.parametrize(
    ("size", "count"), [(1, 10), (2, 30), (5, 40), pytest.param(7, 500, marks=pytest.mark.slow)]
)
def test_random_layouts_equal_gathering_and_slicing(size, count, monkeypatch):
    # With limits this low, small tensors are split, packed and held back as large ones are.
    monkeypatch.setattr(planner, "MAX_MESSAGE_BYTES", 512)
    monkeypatch.setattr(planner, "_MIN_MESSAGE_BYTES", 64)
    monkeypatch.setattr(transfer, "_MAX_UNDER_WAY", 3)
    cases = {seed: random_case(f"{size} {seed}", size) for seed in range(count)}
    assert sum(own.numel() for case in cases.values() for c in case[2] for own, _ in c) > 1000
    run(check_random_cases, size, args=(cases,), threads=True)


def test_one_message_at_a_time_cannot_deadlock(transport, monkeypatch):
    monkeypatch.setattr(transfer, "_MAX_UNDER_WAY", 1)
    monkeypatch.setattr(planner, "MAX_MESSAGE_BYTES", 128 << 10)
    whole = seeded(1024, 1024, seed=0)

    def transpose(pg):
        own, columns = 256 * pg.rank(), torch.zeros(1024, 256)
        source = TensorSlice(whole[own : own + 256], (own, 0), whole.shape)
        pg.reshard({"w": source}, {"w": TensorSlice(columns, (0, own), whole.shape)}).wait()
        assert torch.equal(columns, whole[:, own : own + 256])

    run(transpose, 4, threads=True, timeout=20)


def between_placements(pg):
    mesh, whole = pg.device_mesh(a=2, b=2), seeded(13, 3, seed=0)
    plain = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    layouts = [(whole, each) for each in plain]
    even = seeded(24, 3, seed=1)
    layouts += [(even, (_StridedShard(0, split_factor=2), b)) for b in (Shard(0), Replicate())]
    for tensor, placements in layouts:
        theirs = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        other = distribute_tensor(0 * tensor, mesh, [Shard(1), Shard(0)], src_data_rank=None)
        pg.reshard({"w": theirs}, {"w": other}).wait()
        assert torch.equal(other.full_tensor(), tensor), placements
        ours = distribute_tensor(0 * tensor, mesh, placements, src_data_rank=None)
        pg.reshard({"w": other}, {"w": ours}).wait()
        assert torch.equal(ours.to_local(), theirs.to_local()), placements


def test_dtensors_with_uneven_empty_and_strided_shards():
    run(between_placements, 4)


def sharded(kind, pg, seed):
    model = mlp(seed)
    if "tp" in kind:
        mesh = pg.device_mesh(dp=-1, tp=2)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
        return fully_shard(model, mesh=mesh["dp"]) if "fsdp" in kind else model
    return fully_shard(
        model, mesh=pg.device_mesh(r=2, s=-1) if kind == "hsdp" else pg.device_mesh()
    )


def through_torchs_layouts(pg):
    reference = mlp()
    optimizer = adam(reference.parameters())
    train(reference, optimizer, range(2))
    source = {"model": reference.state_dict(), "optimizer": optimizer.state_dict()}
    source = source if pg.rank() == 0 else None
    for kind, ranks in [
        ("fsdp", [0, 1, 2]),
        ("hsdp", [0, 1, 2, 3]),
        ("tp", [3, 1]),
        ("fsdp tp", [0, 1, 2, 3]),
    ]:
        target = None
        if pg.rank() in ranks:
            model = sharded(kind, pg.subgroup(ranks), seed=1)
            own = torch.optim.Adam(model.parameters(), lr=9)
            train(model, own, [5])  # An optimizer has no state before its first step.
            target = {"model": model.state_dict(), "optimizer": own.state_dict()}
        assert pg.reshard(source, target).result() is target
        if source := target:
            assert torch.equal(weights(model), weights(reference)), kind
    own.load_state_dict(target["optimizer"])
    assert_close(weights(train(model, own, [2])), weights(train(reference, optimizer, [2])))


def test_a_model_and_its_optimizer_pass_through_fsdp_hsdp_and_tensor_parallel():
    run(through_torchs_layouts, 4)


def from_torchs_own_world(store, rank, size):
    model = mlp(rank // 2)
    if rank < 2:
        dist.init_process_group("gloo", store=store.prefix("own"), rank=rank, world_size=2)
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    with pgsdk.ProcessGroup(store.prefix("bridge"), rank, size, timeout=TIMEOUT) as pg:
        sides = model.state_dict(), None
        pg.reshard(*(sides if rank < 2 else sides[::-1])).wait()
    assert torch.equal(weights(model), weights(mlp()))


def test_a_mesh_may_be_torchs_own(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch(from_torchs_own_world, 3)


def test_the_shards_of_an_outdated_mesh_can_still_be_moved():
    def work(pg):
        old = distribute_tensor(torch.arange(5), pg.device_mesh(), [Shard(0)], src_data_rank=None)
        pg.agree(True).wait()
        pg.shrink()
        return (
            pg.reshard({"w": old}, {"w": torch.zeros(5, dtype=torch.int64)}).result()["w"].tolist()
        )

    assert run(work, 2, threads=True) == [[0, 1, 2, 3, 4]] * 2


def test_pipeline_stages_are_dealt_anew():
    whole = mlp().state_dict()

    def work(pg):
        def stage(layers, state):
            return {name: tensor for name, tensor in state.items() if name[0] in layers}

        target = stage(["0", "2", "4"][pg.rank()], mlp(1).state_dict())
        pg.reshard(stage(["", "02", "4"][pg.rank()], whole), target).wait()
        assert len(target) == 2 and all(torch.equal(t, whole[name]) for name, t in target.items())

    run(work, 3, threads=True)


@pytest.mark.parametrize("count", [1, 300], ids=["one large", "many small"])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_holders_share_the_load_and_the_narrower_dtype_travels(count, dtypes):
    state = {f"w{i}": seeded(LARGE // count, seed=i).to(dtypes[0]) for i in range(count)}

    def work(pg):
        target = {name: torch.zeros_like(t, dtype=dtypes[1]) for name, t in state.items()}
        pg.reshard(state if pg.rank() < 3 else None, target).wait()
        assert all(torch.equal(target[name], t.to(dtypes[1])) for name, t in state.items())
        return bytes_sent(pg)

    # Only rank 3 lacks what it wants.
    share, sent = 2 * LARGE / 3, run(work, 4, threads=True)
    assert sent[:3] == pytest.approx([share] * 3, rel=0.05) and sum(sent) < 1.05 * 3 * share


def test_tied_weights_travel_once_and_a_target_may_be_its_own_source():
    whole = seeded(LARGE, seed=0)

    def work(pg):
        own = whole.clone() if pg.rank() == 0 else torch.zeros(LARGE)
        state = {"embedding": own, "head": own.detach()}
        pg.reshard(state if pg.rank() == 0 else None, state).wait()
        assert torch.equal(own, whole)
        return bytes_sent(pg)

    assert whole.nbytes <= sum(run(work, 2, threads=True)) < 1.05 * whole.nbytes


def test_an_atomic_reshard_may_swap_in_place():
    def work(pg):
        own = torch.full((LARGE,), pg.rank())
        sides = {f"expert {pg.rank()}": own}, {f"expert {1 - pg.rank()}": own}
        with fails(pgsdk.UsageError, "overlaps a source", "atomic=True"):
            pg.reshard(*sides)
        pg.reshard(*sides, atomic=True).wait()
        return own.unique().tolist()

    assert run(work, 2, threads=True) == [[1], [0]]


def peak_memory(pg, atomic):
    own = torch.ones(32 << 20, dtype=torch.bfloat16 if pg.rank() == 0 else torch.float32)
    state = {"large": own[: 16 << 20], "small": list(own[16 << 20 :].split(8 << 10))}
    pg.reshard({"w": torch.ones(1)}, None).wait()
    before = memory("VmRSS")
    pg.reshard(*(state, None)[:: -1 if pg.rank() else 1], atomic=atomic).wait()
    return (memory("VmHWM") - before - atomic * pg.rank() * own.nbytes) >> 20


@pytest.mark.parametrize("atomic", [False, True])
def test_extra_memory_is_bounded(atomic):
    # Buffers take 16 MiB and the subgroup's links up to 16, while 64 MiB travel.
    assert max(run(peak_memory, 2, args=(atomic,))) < 45


def test_the_plan_is_kept_until_a_layout_changes_on_any_rank(monkeypatch):
    made, make = [], protocol.Reshard._make_plan
    monkeypatch.setattr(protocol.Reshard, "_make_plan", lambda *a: made.append(1) or make(*a))

    def work(pg):
        counts = []
        for call, start in enumerate([0, 0, 3, 0, 3]):
            whole, own = torch.arange(8) + call, torch.zeros(2, dtype=torch.int64)
            target = {"w": TensorSlice(own, [start if pg.rank() == 2 else 0], [8]), "call": None}
            pg.reshard({"w": whole, "call": call} if pg.rank() == 0 else None, target).wait()
            assert own[0] == whole[target["w"].offsets] and target["call"] == call
            pg.barrier().wait()
            counts.append(len(made))
            pg.barrier().wait()
        return counts

    assert run(work, 3, threads=True)[0] == [3, 3, 6, 6, 6]


def rows(start, stop, shape=(6, 2), dtype=torch.float32):
    return TensorSlice(torch.ones(stop - start, shape[1], dtype=dtype), (start, 0), shape)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    ("second", "wanted", "phrases"),
    [
        (rows(3, 6), {"typo": rows(0, 1)}, ["rank 2 wants 'm.typo'", "no rank has it"]),
        (rows(4, 6), {"w": rows(0, 6)}, ["rank 2 wants [3:4, 0:2] of 'm.w'"]),
        (rows(3, 6), {"w": rows(0, 0, (7, 2))}, ["'m.w' is float32[6, 2]", "float32[7, 2]"]),
        (rows(3, 6, (7, 2)), {"w": rows(0, 1)}, ["'m.w'", "float32[7, 2] in that of rank 1"]),
        (rows(3, 6), {"w": rows(0, 1, dtype=torch.int32)}, ["'m.w'", "only a float dtype"]),
        (rows(3, 6), {"w": 5}, ["'m.w'", "a plain value in the target of rank 2"]),
    ],
)
def test_a_mismatch_names_its_key_on_every_rank_and_writes_nothing(second, wanted, phrases, atomic):
    def work(pg):
        source = {"m.w": [rows(0, 3), second, rows(0, 0)][pg.rank()], "fine": torch.ones(1)}
        source["unwanted"] = torch.ones(pg.rank())
        target = {"fine": torch.zeros(1), "m": wanted if pg.rank() == 2 else {}}
        with fails(pgsdk.MismatchError, "Nothing was written", *phrases):
            pg.reshard(source, target, atomic=atomic).wait()
        assert target["fine"] == 0
        assert pg.reshard(source, {"fine": target["fine"]}, atomic=atomic).result()["fine"] == 1
        assert_works(pg)

    run(work, 3, threads=True)


@pytest.mark.parametrize("other", ["barrier", "atomic_reshard"])
def test_ranks_that_make_another_call_get_a_mismatch(other):
    def work(pg):
        with fails(pgsdk.MismatchError, " reshard()", f"{other}()"):
            if pg.rank() == 0 and other == "barrier":
                pg.barrier().wait()
            pg.reshard(None, None, atomic=pg.rank() == 0).wait()

    run(work, 2, threads=True)


def test_bad_arguments_are_refused_at_the_call():
    circle, room = {}, torch.zeros(4)
    circle["again"] = circle
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        mesh = pg.device_mesh()
        misfit = DTensor.from_local(room, mesh, [Shard(0)], shape=torch.Size([5]), stride=(1,))
        for source, target, phrase in [
            (mlp(), None, "must be a state dict or None, not a Sequential"),
            ({"a": {"b": room}, "a.b": room}, None, "'a.b' of the source is the name of two"),
            ({"a": object()}, None, "'a' of the source is a object"),
            ({"a": room.to_sparse()}, None, "Only dense"),
            (None, {"a": room.to("meta")}, "'a' of the target has no memory"),
            ({"a": DTensor.from_local(room, mesh, [Partial()])}, None, "Partial"),
            ({"a": misfit}, None, "shape [5], but it has one of shape [4]"),
            ({"a": {rows(0, 1), rows(0, 1, (2, 2))}}, None, "slices of one shape"),
            (None, {"a": (room, 1)}, "'a.1' of the target is in a tuple"),
            (None, {"a": room[:3], "b": room[2:]}, "overlaps itself or another"),
            (None, {"a": room[:1].expand(3)}, "overlaps itself or another"),
            (circle, None, "limit of 64"),
        ]:
            with fails(pgsdk.UsageError, phrase):
                pg.reshard(source, target)
        with fails(pgsdk.UsageError, "atomic must be"):
            pg.reshard(None, None, atomic="no")
        with pgsdk.Join(pg), fails(pgsdk.UsageError, "Join"):
            pg.reshard(None, None)
        assert pg.reshard({"a": torch.ones(4)}, {"a": room}).result()["a"].sum() == 4
    with fails(pgsdk.ClosedError):
        pg.reshard(None, None)
    for arguments in [([1], [4]), ([-1], [9]), ([0, 0], [4, 1]), (0, [4]), ([0.0], [4])]:
        with fails(pgsdk.UsageError):
            TensorSlice(room, *arguments)


def test_parameters_and_inference_tensors_are_filled():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        with torch.inference_mode():
            served = mlp(1)
        for model in served, mlp(2):
            pg.reshard(dict(mlp().named_parameters()), dict(model.named_parameters())).wait()
            assert torch.equal(weights(model), weights(mlp()))


@pytest.mark.parametrize("backend", ["native", OverTheStore])
def test_it_returns_at_once_and_keeps_its_place_among_other_operations(backend):
    def work(store, rank, size):
        with pgsdk.ProcessGroup(store.prefix("g"), rank, size, backend=backend) as pg:
            source, middle, end, got = (torch.full((50_000,), v) for v in (rank + 1, 0, 0, 0))
            if rank == 1:
                store.get("issued")
            summed = pg.allreduce(source)
            if backend != "native":  # There, only the backend's own collectives wait for it.
                store.set("issued", "")
                summed.wait()
            first = pg.reshard({str(rank): source}, {str(1 - rank): middle})
            second = pg.reshard({str(rank): middle}, {str(1 - rank): end}, atomic=True)
            later = [pg.allreduce(source), pg.allreduce(end)]
            if backend == "native":
                later += [pg.send(middle, 1 - rank), pg.recv(got, 1 - rank)]
                assert rank == 1 or not (first.is_completed() or first.exception())
                store.set("issued", "")
            for each in later:
                each.wait()
            assert [t.unique().item() for t in (source, middle, end)] == [6, 3, 6]
            assert backend != "native" or got.unique().item() == 3
            assert second.wait() and first.is_success()

    launch(work, 2, threads=True)


def test_it_waits_for_an_earlier_send_and_refuses_an_earlier_recv():
    def work(store, rank, size):
        with pgsdk.ProcessGroup(store.prefix("g"), rank, size, timeout=TIMEOUT) as pg:
            own, got = torch.full((LARGE,), rank), torch.zeros(LARGE, dtype=torch.int64)
            pg.send(own, 1 - rank)
            pg.reshard({"w": torch.full((LARGE,), 9)}, {"w": own}).wait()
            assert pg.recv(got, 1 - rank).result()[0].unique().item() == 1 - rank
            pending = pg.recv(got, 1 - rank)
            with fails(pgsdk.UsageError, "still pending"):
                pg.reshard({"w": got}, None)
            meet(store, "refused", rank, size)
            pg.send(own, 1 - rank).wait()
            assert pending.result()[0].unique().item() == 9

    launch(work, 2, threads=True)


def test_the_work_can_be_awaited_dropped_or_turned_into_a_future():
    def work(pg):
        def push(value):
            return pg.reshard({"w": torch.tensor(value)} if pg.rank() == 0 else None, target)

        async def awaiting():
            return await push(1)

        target = {"w": torch.tensor(0)}
        assert asyncio.run(awaiting())["w"] == 1
        assert push(2).get_future().wait()["w"] == 2
        with fails(pgsdk.MismatchError):
            pg.reshard(None, target).get_future().wait()
        push(3)
        pg.close()
        return target["w"].item()

    assert run(work, 2, threads=True) == [3, 3]


def test_sending_a_dtensor_as_an_object_points_to_reshard():
    turn = threading.Lock()  # Threads share the warnings' filters.

    def work(pg):
        own = distribute_tensor(torch.ones(4), pg.device_mesh(), [Shard(0)], src_data_rank=None)
        with turn, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            sent = pg.send_object({"w": own}, 1 - pg.rank())
        assert any("pg.reshard" in str(each.message) for each in warned)
        with fails(pgsdk.UsageError, "pg.reshard") as caught:
            pg.recv_object(1 - pg.rank()).result()
        assert "pickle" not in str(caught.value) and sent.wait()

    run(work, 2, threads=True)
