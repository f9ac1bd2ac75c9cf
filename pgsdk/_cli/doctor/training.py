"""Checks DDP and FSDP2 under `init_process_group("pgsdk")`, against training on one CPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import pgsdk
from pgsdk._cli.doctor.rank import TIMEOUT, Rank, expect_values

_STEPS, _ROWS, _WIDTH = 3, 4, 16
# A GPU may multiply float32 with fewer bits.
_TOLERANCE = 2e-3


def ddp(rank: Rank) -> None:
    _compare(rank, nn.parallel.DistributedDataParallel, lambda parameter: parameter)


def fsdp2(rank: Rank) -> None:
    from torch.distributed.fsdp import fully_shard  # Importing it takes seconds.

    def shard(model: nn.Sequential) -> nn.Module:
        mesh = dist.init_device_mesh(rank.device.type, (rank.size,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    _compare(rank, shard, lambda parameter: parameter.full_tensor())


def _model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 5))


def _train(model: nn.Module, batches: torch.Tensor) -> list[nn.Parameter]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def _compare(
    rank: Rank, wrap: Callable[[nn.Sequential], nn.Module], whole: Callable[[Any], torch.Tensor]
) -> None:
    generator = torch.Generator().manual_seed(1)
    batches = torch.randn(_STEPS, rank.size, _ROWS, _WIDTH, generator=generator)
    expected = _train(_model(), batches)
    pgsdk.register_with_torch(**rank.settings)
    dist.init_process_group(
        "pgsdk",
        store=rank.store,
        rank=rank.index,
        world_size=rank.size,
        timeout=timedelta(seconds=TIMEOUT),
    )
    trained = _train(wrap(_model().to(rank.device)), rank.put(batches[:, rank.index]))
    for got, wanted in zip(trained, expected, strict=True):
        expect_values(whole(got.detach()), wanted.detach(), "training", _TOLERANCE)
    dist.destroy_process_group()
