"""Trains with DDP and ZeRO on ranks that have different numbers of batches.

python examples/train_uneven.py --batches 8 20 14
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pgsdk
import pgsdk.testing

FEATURES = 16
LEARNING_RATE = 0.02
MAX_NORM = 1.0


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def batches(rank: int, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(rank)
    for _ in range(count):
        inputs = torch.randn(32, FEATURES, generator=generator)
        yield inputs, inputs[:, :4].sum(1, keepdim=True).sin()


def train(pg: pgsdk.ProcessGroup, counts: list[int]) -> tuple[list[float], dict[str, torch.Tensor]]:
    model = DistributedDataParallel(make_model(), process_group=pg)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, process_group=pg, lr=LEARNING_RATE
    )
    losses = []
    with pgsdk.Join([model, optimizer], divide_by_initial_world_size=False):
        for inputs, targets in batches(pg.rank(), counts[pg.rank()]):
            optimizer.zero_grad()
            loss = (model(inputs) - targets).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            mean = loss.detach()
            pg.allreduce(mean, op="avg").wait()  # Over the ranks that are still active.
            losses.append(mean.item())
    return losses, model.module.state_dict()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 20, 14], help="of each rank")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write each rank's weights here")
    args = parser.parse_args(argv)

    losses, weights = zip(
        *pgsdk.testing.run(train, len(args.batches), args=(args.batches,)), strict=True
    )
    for step, loss in enumerate(max(losses, key=len)):
        active = sum(count > step for count in args.batches)
        print(f"step {step:3}  active ranks {active}  loss {loss:.4f}")
    if args.save:
        torch.save(weights, args.save)


if __name__ == "__main__":
    main()
