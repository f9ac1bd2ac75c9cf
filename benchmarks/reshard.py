"""Times a push from 2 FSDP2 trainers to 2 tensor-parallel servers, and plans for many ranks.

The push is beside the usual way on Gloo: `full_tensor()` of each parameter, a broadcast of it from
the first trainer, and a copy of each server's part. The plans are those of single ranks, from what
all ranks would have told each other. Real ranks make theirs at the same time.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import MARKS
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pgsdk
from pgsdk._cli.bench.markdown import Markdown, number
from pgsdk._reshard import planner
from pgsdk._reshard.catalog import Catalog, Layout, digest
from pgsdk._reshard.entries import read_entries

LAYERS = 8
GLOO, TARGET = "full_tensor and broadcast on Gloo", 3
TENSOR_PARALLEL = 8


def push(store: pgsdk.Store, rank: int, size: int, width: int, trials: int) -> Any:
    """Each way's seconds on the slowest rank, and the bytes that reshard sent for each wanted."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=store.prefix("gloo"), rank=rank, world_size=size)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("job", "shard"))["shard"]
    receivers, training = dist.new_group([0, 2, 3]), rank < 2
    torch.manual_seed(0)
    shapes = [(width, 2 * width), (2 * width, width)] * LAYERS
    model = nn.Sequential(*(nn.Linear(*shape) for shape in shapes))
    if training:
        fully_shard(model, mesh=mesh)
    else:
        styles: Any = {
            str(i): (ColwiseParallel, RowwiseParallel)[i % 2]() for i in range(len(shapes))
        }
        parallelize_module(model, mesh, styles)
    state = model.state_dict()
    own = [tensor.to_local() for tensor in state.values()]
    expected = [tensor.clone() for tensor in own]
    room = torch.empty(2 * width * width)

    def with_gloo() -> None:
        for tensor, local in zip(state.values(), own, strict=True):
            whole = tensor.full_tensor() if training else room[: tensor.numel()].view(tensor.shape)
            if rank != 1:
                dist.broadcast(whole, 0, receivers)
            if not training:
                (placement,) = tensor.placements
                local.copy_(
                    whole.chunk(2, placement.dim)[rank - 2] if placement.is_shard() else whole
                )

    with pgsdk.ProcessGroup(store.prefix("bridge"), rank, size) as pg:
        sides = (state, None) if training else (None, state)
        ways: dict[str, Callable[[], object]] = {
            GLOO: with_gloo,
            "reshard": lambda: pg.reshard(*sides).wait(),
            "reshard, atomic": lambda: pg.reshard(*sides, atomic=True).wait(),
        }
        ways["reshard"]()
        assert pg._resharder._channel is not None
        records = pg._resharder._channel.subgroup.records()
        sent = sum(record.bytes for record in records if not record.name.startswith("recv"))
        totals = torch.tensor([sent, 0 if training else sum(tensor.nbytes for tensor in own)])
        seconds = torch.zeros(len(ways), 1 + trials)
        for trial in range(1 + trials):
            for index in torch.arange(len(ways)).roll(trial).tolist():
                for tensor in () if training else own:
                    tensor.zero_()
                pg.barrier().wait()
                start = time.perf_counter()
                list(ways.values())[index]()
                seconds[index, trial] = time.perf_counter() - start
                pg.barrier().wait()
                if not all(map(torch.equal, own, expected)):
                    raise SystemExit(f"{list(ways)[index]} gave rank {rank} wrong weights.")
        pg.allreduce(seconds, "max").wait()
        pg.allreduce(totals).wait()
    dist.destroy_process_group()
    return dict(zip(ways, map(statistics.median, seconds[:, 1:].tolist()), strict=True)), totals


def layout_of(rank: int, ranks: int, tensors: int, shapes: int) -> Layout:
    """Half of the ranks have rows, as in FSDP2. The others want rows or columns, in teams."""
    training = rank < ranks // 2
    parts = ranks // 2 if training else min(TENSOR_PARALLEL, ranks // 2)
    kinds = []
    for kind in range(shapes):
        shape, dimension = [512 * (kind + 1), 1024], 0 if training else kind % 2
        own, offsets = [*shape], [0, 0]
        own[dimension] = -(-shape[dimension] // parts)
        offsets[dimension] = min(shape[dimension], rank % parts * own[dimension])
        own[dimension] = min(own[dimension], shape[dimension] - offsets[dimension])
        kinds.append(pgsdk.TensorSlice(torch.empty(()).expand(own), offsets, shape))
    state = {f"layers.{index:06}.weight": kinds[index % shapes] for index in range(tensors)}
    entries, nothing = read_entries(state, None)
    return Layout.of(*(entries, nothing)[:: 1 if training else -1])


def time_plan(ranks: int, tensors: int, shapes: int) -> tuple[float, int]:
    """The seconds that a rank which wants data takes from its call to its list of messages."""
    first, last = (layout_of(rank, ranks, tensors, shapes) for rank in (0, ranks - 1))
    trainer, server = outlines = {digest(each.outline): each.outline for each in (first, last)}
    # A rank's boxes are the same with one tensor of each shape, which is quicker to describe.
    told = [(trainer, layout_of(rank, ranks, shapes, shapes).held) for rank in range(ranks // 2)]
    told += [(server, [])] * (ranks - len(told))
    start = time.perf_counter()
    layout = layout_of(ranks - 1, ranks, tensors, shapes)
    digest(layout)
    catalog = Catalog(outlines, told)
    requests = planner.choose_holders(catalog, ranks - 1, layout.wanted)
    messages = planner.schedule(catalog, ranks - 1, ranks, requests, {})
    return time.perf_counter() - start, len(messages)


def main() -> None:
    args = harness.parser(
        __doc__,
        width=(1024, f"of the {LAYERS} blocks"),
        trials=(10, "of each way"),
        ranks=(1024, "in the plans"),
        tensors=(10_000, "in the plans"),
    ).parse_args()
    settings = args.width, args.trials
    medians, totals = pgsdk.testing.launch(push, 4, args=settings, timeout=3600)[0]
    sent, wanted = totals.tolist()
    print(f"{number(wanted / harness.MIB)} MiB wanted, and {sent / wanted:.4f} times that sent")
    table = Markdown({"Way": -len(GLOO), "Median ms": 1, "Speedup": 1, f"{TARGET}×": -10})
    for way, seconds in medians.items():
        speedup = medians[GLOO] / seconds
        verdict = "" if way == GLOO else MARKS[speedup >= TARGET]
        table.add(way, number(1e3 * seconds), f"{speedup:.1f}×", verdict)
    print(f"\nOne rank's plan for {args.tensors:,} tensors on {args.ranks:,} ranks")
    table = Markdown({"Different shapes": 1, "Seconds": 1, "Messages": 1})
    for shapes in (min(count, args.tensors) for count in (10, 100)):
        seconds, messages = time_plan(max(2, args.ranks), args.tensors, shapes)
        table.add(str(shapes), number(seconds), str(messages))


if __name__ == "__main__":
    main()
