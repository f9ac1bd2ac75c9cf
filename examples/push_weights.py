"""A trainer pushes its weights to inference workers, as in reinforcement learning for LLMs.

The trainers are one torch job and the workers another, each with its own default group. torch
cannot make a group that spans two such jobs. A pgsdk group can, and leaves both as they are.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pgsdk

TRAINERS, WORKERS = 2, 2
VERSIONS, STEPS = 4, 25


def new_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))


def examples(seed: int, count: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :1].sin() + inputs[:, 1:2] * 0.5


def held_out_loss(model: nn.Module, part: int = 0, parts: int = 1) -> Tensor:
    inputs, targets = (tensor.chunk(parts)[part] for tensor in examples(0, 256))
    with torch.no_grad():
        return nn.functional.mse_loss(model(inputs), targets) / parts


def train(bridge: pgsdk.ProcessGroup | None) -> None:
    """Only the first trainer has a place in the bridge."""
    model = new_model()
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for version in range(VERSIONS):
        for step in range(version * STEPS, (version + 1) * STEPS):
            inputs, targets = examples(1 + step * TRAINERS + dist.get_rank(), 32)
            optimizer.zero_grad()
            nn.functional.mse_loss(ddp(inputs), targets).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        if bridge is not None:
            # The tensors go from where they lie, so wait before the next step changes them.
            bridge.broadcast_object({"version": version, "weights": model.state_dict()}, 0).wait()
            report = bridge.recv_object(1).result()
            print(
                f"version {report['version']}: loss {held_out_loss(model):.5f} at the trainer, "
                f"{report['loss']:.5f} at the workers",
                flush=True,
            )
    if bridge is not None:
        bridge.broadcast_object(None, 0).wait()


def serve(bridge: pgsdk.ProcessGroup) -> None:
    model = new_model()
    while update := bridge.broadcast_object(None, 0).result():
        model.load_state_dict(update["weights"], assign=True)
        loss = held_out_loss(model, dist.get_rank(), dist.get_world_size())
        dist.all_reduce(loss)  # Over the workers' own default group.
        if dist.get_rank() == 0:
            bridge.send_object({"version": update["version"], "loss": loss.item()}, 0).wait()


def start(store: pgsdk.Store, index: int, _: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(index)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Both jobs are on this machine.
    training = index < TRAINERS
    job, rank, size = (
        ("trainers", index, TRAINERS) if training else ("workers", index - TRAINERS, WORKERS)
    )
    dist.init_process_group("gloo", store=store.prefix(job), rank=rank, world_size=size)
    if training and rank > 0:
        train(None)
    else:
        place = 0 if training else 1 + rank
        with pgsdk.ProcessGroup(store.prefix("bridge"), place, 1 + WORKERS, timeout=60) as bridge:
            (train if training else serve)(bridge)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    pgsdk.testing.launch(start, TRAINERS + WORKERS)
