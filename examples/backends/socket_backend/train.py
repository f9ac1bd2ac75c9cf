"""Trains with DDP on the backend "sockets": torchrun --nproc-per-node 2 train.py"""

import torch
from torch.nn.parallel import DistributedDataParallel

import pgsdk


def train(pg: pgsdk.ProcessGroup) -> float:
    torch.manual_seed(pg.rank())
    model = DistributedDataParallel(torch.nn.Linear(4, 1), process_group=pg)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(60):
        batch = torch.randn(32, 4)
        loss = torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    with pgsdk.ProcessGroup.from_env(backend="sockets") as pg:
        print(f"rank {pg.rank()}: loss {train(pg):.6f}\n", end="")
