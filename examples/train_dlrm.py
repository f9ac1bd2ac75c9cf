"""Trains a DLRM-style click model, with its embedding tables spread over the ranks.

Each rank owns some of the tables, and a share of each batch. One alltoall takes the indices to the
tables' owners, and another brings the embeddings back. The dense layers are replicated by DDP.

    python examples/train_dlrm.py --ranks 3
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import pgsdk
import pgsdk.testing

TABLES, ROWS, WIDTH, BAG = 7, 50, 8, 3
DENSE_FEATURES = 4
BATCH = 420  # Any number of ranks up to TABLES divides it.
LEARNING_RATE = 0.5


def make_batch(step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Dense features, indices as [table, sample, bag], and whether each sample was clicked."""
    generator = torch.Generator().manual_seed(step)
    dense = torch.randn(BATCH, DENSE_FEATURES, generator=generator)
    indices = torch.randint(ROWS, (TABLES, BATCH, BAG), generator=generator)
    liked = (indices[-1] < ROWS // 2).sum(1) - BAG / 2
    return dense, indices, (dense[:, 0] + liked > 0).float()


class Tables(nn.Module):
    def __init__(self, numbers: Sequence[int]) -> None:
        super().__init__()
        self.bags = nn.ModuleList()
        for number in numbers:
            torch.manual_seed(number)
            weight = torch.randn(ROWS, WIDTH) / WIDTH
            self.bags.append(nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True, _weight=weight))

    def forward(self, indices: Tensor) -> Tensor:
        """From [table, sample, bag] to [table, sample, width]."""
        return torch.stack([bag(rows) for bag, rows in zip(self.bags, indices, strict=True)])


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(TABLES)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, WIDTH), nn.ReLU())
        pairs = TABLES * (TABLES + 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        own = self.bottom(dense)
        features = torch.cat([own[None], embeddings]).transpose(0, 1)
        first, second = torch.triu_indices(TABLES + 1, TABLES + 1, 1)
        interactions = (features @ features.mT)[:, first, second]
        logits: Tensor = self.top(torch.cat([own, interactions], 1))
        return logits.squeeze(1)


def alltoall(pg: pgsdk.ProcessGroup, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    output = rows.new_empty(sum(received), *rows.shape[1:])
    pg.alltoall(output, rows, received, sent).wait()
    return output


class Exchange(torch.autograd.Function):
    """An alltoall whose gradients go back the way that the rows came."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, pg: pgsdk.ProcessGroup, sent: list[int], received: list[int]
    ) -> Tensor:
        ctx.way_back = pg, received, sent
        return alltoall(pg, rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        pg, sent, received = ctx.way_back
        # The loss is the mean of the ranks' losses, as it is for DDP.
        return alltoall(pg, gradient / pg.size(), sent, received), None, None, None


def train(pg: pgsdk.ProcessGroup, steps: int) -> tuple[list[float], list[Tensor], list[Tensor]]:
    size = pg.size()
    owned = [block.tolist() for block in torch.arange(TABLES).tensor_split(size)]
    to_owners, from_owner = [len(block) for block in owned], [len(owned[pg.rank()])] * size
    tables = Tables(owned[pg.rank()])
    dense = DistributedDataParallel(Dense(), process_group=pg)
    optimizer = torch.optim.SGD([*tables.parameters(), *dense.parameters()], lr=LEARNING_RATE)

    losses = []
    share = slice(pg.rank() * BATCH // size, (pg.rank() + 1) * BATCH // size)
    for step in range(steps):
        features, indices, clicks = make_batch(step)
        # Each rank's indices for this rank's tables, one rank after another.
        asked = alltoall(pg, indices[:, share], to_owners, from_owner)
        found = torch.cat([tables(of_rank) for of_rank in asked.chunk(size)])
        embeddings = Exchange.apply(found, pg, from_owner, to_owners)  # type: ignore[no-untyped-call]
        logits = dense(features[share], embeddings)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks[share])
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(pg.allreduce(loss.detach(), op="avg").result()[0].item())
    return losses, [*tables.state_dict().values()], [*dense.state_dict().values()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, choices=range(1, TABLES + 1), default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the weights here")
    args = parser.parse_args(argv)

    losses, tables, dense = zip(
        *pgsdk.testing.run(train, args.ranks, args=(args.steps,)), strict=True
    )
    for step in range(0, args.steps, max(1, args.steps // 10)):
        print(f"step {step:4}  loss {losses[0][step]:.4f}")
    if args.save:
        torch.save(
            {"tables": [each for block in tables for each in block], "dense": dense[0]}, args.save
        )


if __name__ == "__main__":
    main()
