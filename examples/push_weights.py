"""FSDP2 trainers update a running tensor-parallel model, as in reinforcement learning for LLMs.

The trainers are one torch job and the servers another, each with its own default group. A pgsdk
group spans both, and each server gets just its part of the weights, from the trainers that have it.
In the last update a trainer is killed. The servers then answer from one whole version, as always.
"""

import os
import signal
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pgsdk

TRAINERS, SERVERS = 2, 2
VERSIONS, STEPS = 4, 5
WIDTH = 1024
LOST = pgsdk.PeerError, pgsdk.DeadlineError


def new_model() -> nn.Module:
    layers = nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def loss_on(model: nn.Module, seed: int) -> Tensor:
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(inputs), inputs[:, :1].sin() + inputs[:, 1:2] * 0.5)


def train(bridge: pgsdk.ProcessGroup) -> None:
    model: Any = fully_shard(new_model(), reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    for version in range(VERSIONS):
        for step in range(version * STEPS, (version + 1) * STEPS):
            optimizer.zero_grad()
            torch.autograd.backward(loss_on(model, 1 + step * TRAINERS + dist.get_rank()))
            optimizer.step()
        with torch.no_grad():  # The servers check their answers against this.
            state = {"model": model.state_dict(), "version": version, "loss": loss_on(model, 0)}
        if bridge.rank() == 0:
            bridge.send_object("an update is ready", TRAINERS)
        update = bridge.reshard(state, None, atomic=True)
        if version == VERSIONS - 1 and bridge.rank() == 1:
            die_during_the_update(bridge)
        try:
            update.wait()
        except LOST:
            return


def die_during_the_update(bridge: pgsdk.ProcessGroup) -> None:
    """Lets all ranks reach the update, which the group's records show, and then dies."""
    while [each for each in bridge.records() if each.name == "atomic_reshard"][-1].end is None:
        time.sleep(0.0001)
    time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


@torch.no_grad()
def serve(bridge: pgsdk.ProcessGroup) -> None:
    mesh = dist.init_device_mesh("cpu", (SERVERS,))
    model = parallelize_module(new_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    state: dict[str, Any] = {"model": model.state_dict(), "version": None, "loss": torch.zeros(())}

    def answer() -> float:
        """A request, whose right answer is known for each version."""
        loss = loss_on(model, 0)
        if state["version"] is not None and not torch.isclose(loss, state["loss"], rtol=1e-4):
            raise RuntimeError(f"the answer {loss} is not that of version {state['version']}.")
        return loss.item()

    def report(text: str) -> None:
        loss = answer()
        if dist.get_rank() == 0:
            print(f"{text}: loss {state['loss']:.5f} at the trainers, {loss:.5f} here", flush=True)

    for _ in range(VERSIONS):
        notice = bridge.recv_object(0) if dist.get_rank() == 0 else None
        ready = torch.tensor(False)
        while not ready:
            time.sleep(0.01)  # Until the next request.
            if state["version"] is not None:
                answer()
            dist.broadcast(ready.fill_(notice is not None and notice.is_completed()), 0)
        try:
            bridge.reshard(None, state, atomic=True).wait()
        except LOST as error:
            report(f"trainer {error.ranks[0]} was lost, so still version {state['version']}")
        else:
            report(f"version {state['version']}")


def start(store: pgsdk.Store, index: int, size: int) -> None:
    torch.manual_seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Both jobs are on this machine.
    training = index < TRAINERS
    job, rank, count = (
        ("trainers", index, TRAINERS) if training else ("servers", index - TRAINERS, SERVERS)
    )
    dist.init_process_group("gloo", store=store.prefix(job), rank=rank, world_size=count)
    with pgsdk.ProcessGroup(store.prefix("bridge"), index, size, timeout=60) as bridge:
        (train if training else serve)(bridge)
    dist.destroy_process_group()


if __name__ == "__main__":
    results = pgsdk.testing.launch(start, TRAINERS + SERVERS, check=False)
    del results[1]  # The trainer that was killed.
    if failures := [str(result) for result in results if result is not None]:
        sys.exit("\n".join(failures))
