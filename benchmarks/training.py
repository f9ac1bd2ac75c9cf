"""Times a training step of DDP and of FSDP2, beside Gloo, on a model of wide layers and few rows.

Each is also run with collectives that do nothing. What a step takes beyond that is communication:
the collectives themselves, waiting for peers, and the CPU time that they take from the computing.
"""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import MARKS
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.markdown import Markdown, number

LAYERS = 8
WARMUP_STEPS = 3
TARGET = 1.6
OURS, GLOO, SILENT = "pgsdk", "Gloo", "none"


class NoCollective:
    """For FSDP2's all-gather and reduce-scatter."""

    def allocate(self, size: Sequence[int], **settings: Any) -> torch.Tensor:
        return torch.empty(*size, **settings)

    def __call__(self, *_: object, **__: object) -> None:
        return None


def with_ddp(model: nn.Module, mesh: dist.DeviceMesh, silent: bool) -> nn.Module:
    ddp = DistributedDataParallel(model, device_mesh=mesh, gradient_as_bucket_view=True)
    if silent:
        ddp.register_comm_hook(None, noop_hook)
    return ddp


def with_fsdp(model: nn.Module, mesh: dist.DeviceMesh, silent: bool) -> nn.Module:
    for layer in model.children():
        sharded: Any = fully_shard(layer, mesh=mesh)
        if silent:
            sharded.set_custom_all_gather(NoCollective())
            sharded.set_custom_reduce_scatter(NoCollective())
    fully_shard(model, mesh=mesh)
    return model


SHARED_BUCKETS = "DDP, shared buckets"
WRAPPERS = {"DDP": with_ddp, SHARED_BUCKETS: with_ddp, "FSDP2": with_fsdp}


def trainer(model: nn.Module, rows: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> float:
        optimizer.zero_grad()
        loss = (model(rows) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def new_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(LAYERS))
    )


def run_rank(
    pg: pgsdk.ProcessGroup, width: int, batch: int, trials: int
) -> dict[str, dict[str, float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = pgsdk.PrefixStore("gloo", pg.get_group_store())
    dist.init_process_group("gloo", store=store, rank=pg.rank(), world_size=pg.size())
    torch.set_flush_denormal(True)  # A silent FSDP2 computes on whatever its buffers held.
    rows = torch.randn(batch, width, generator=torch.Generator().manual_seed(pg.rank()))
    mesh = pg.device_mesh()
    meshes = {OURS: mesh, GLOO: dist.init_device_mesh("cpu", (pg.size(),)), SILENT: mesh}

    medians = {}
    for wrapper, wrap in WRAPPERS.items():
        # At 0, DDP takes its buckets from a backend that can allocate, which Gloo cannot.
        os.environ["DDP_DISABLE_COMM_MEM"] = "0" if wrapper == SHARED_BUCKETS else "1"
        steps = {
            name: trainer(wrap(new_model(width), mesh, name == SILENT), rows)
            for name, mesh in meshes.items()
        }
        names, seconds = list(steps), torch.zeros(len(steps), WARMUP_STEPS + trials)
        for trial in range(WARMUP_STEPS + trials):
            losses = {}
            for index in torch.arange(len(names)).roll(trial).tolist():
                pg.barrier().wait()
                start = time.perf_counter()
                losses[names[index]] = steps[names[index]]()
                seconds[index, trial] = time.perf_counter() - start
            torch.testing.assert_close(losses[OURS], losses[GLOO], rtol=1e-4, atol=0)
        pg.allreduce(seconds, "max").wait()
        timed = seconds[:, WARMUP_STEPS:].tolist()
        medians[wrapper] = dict(zip(names, map(statistics.median, timed), strict=True))
    dist.destroy_process_group()
    return medians


def main() -> None:
    args = harness.parser(
        __doc__,
        ranks=(2, "processes"),
        width=(1024, f"of each of the {LAYERS} layers"),
        batch=(8, "rows on each rank"),
        trials=(40, "steps of each"),
    ).parse_args()
    settings = args.width, args.batch, args.trials
    medians = pgsdk.testing.run(run_rank, args.ranks, args=settings, timeout=3600)[0]

    mib = LAYERS * args.width * (args.width + 1) * 4 / harness.MIB
    print(
        f"Median ms a step on the slowest of {args.ranks} ranks, with {number(mib)} MiB of weights "
        f"and {args.batch} rows a rank"
    )
    table = Markdown(
        {
            "Wrapper": -len(SHARED_BUCKETS),
            OURS: 6,
            GLOO: 6,
            "Speedup": 1,
            f"{TARGET}×": -10,
            "No collectives": 1,
        }
        | {f"Communication, {name}": 1 for name in (OURS, GLOO)}
    )
    for wrapper, each in medians.items():
        speedup = each[GLOO] / each[OURS]
        table.add(
            wrapper,
            *(number(1e3 * each[name]) for name in (OURS, GLOO)),
            f"{speedup:.2f}×",
            MARKS[speedup >= TARGET],
            number(1e3 * each[SILENT]),
            *(f"{1 - each[SILENT] / each[name]:.0%}" for name in (OURS, GLOO)),
        )


if __name__ == "__main__":
    main()
