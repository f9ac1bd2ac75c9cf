"""torch's communication hooks for DDP, against one process."""

import pickle

import torch
from support.harness import fails, group, interrupted, until
from support.training import (
    alone,
    assert_close,
    batch,
    initialized,
    sgd,
    trained,
    wrapped,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import pgsdk
from pgsdk.testing import launch, run


def half_precision(pg):
    ddp = wrapped(pg)
    ddp.register_comm_hook(pg, default_hooks.fp16_compress_hook)
    result = trained(pg, ddp, 4)
    assert_close(result, alone(4, sgd), 2e-3)
    assert not torch.equal(result, trained(pg, wrapped(pg), 4))


def with_power_sgd(pg):
    """Layers of one shape, so that only the order tells their buckets' collectives apart."""
    layers = [nn.Linear(6, 16, bias=False), *(nn.Linear(16, 16, bias=False) for _ in range(5))]
    ddp = wrapped(pg, initialized(nn.Sequential(*layers)))
    state = powerSGD_hook.PowerSGDState(pg, 2, start_powerSGD_iter=2)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return trained(pg, ddp, 8, lambda parameters: torch.optim.SGD(parameters, lr=0.005)), state


def power_sgd(pg):
    """The compression is linear, so the ranks get what one rank gets from the whole batch."""
    result, state = with_power_sgd(pg)
    assert state.compression_stats()[0] > 2 and len(state.q_memory_dict) > 2
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as single:
        assert_close(result, with_power_sgd(single)[0], 1e-3)
    saved = pickle.dumps(state)
    with fails(pgsdk.UsageError, "pg.scope()"):
        pickle.loads(saved)
    with pg.scope():
        assert pickle.loads(saved).process_group is pg


def test_half_precision_matches_one_process():
    run(half_precision, 3, threads=True)


def test_power_sgd_matches_one_process():
    run(power_sgd, 2)  # As processes, since the hook seeds torch's global generator.


def interrupted_in_a_hook(store, rank, size):
    with group(store, rank, size) as pg:
        ddp = wrapped(pg)
        ddp.register_comm_hook(pg, default_hooks.allreduce_hook)
        if rank == 0:
            loss = ddp(batch(0)).sum()
            with interrupted(lambda: pg.records()[-1].name == "allreduce"):
                loss.backward()
            pg.abort()
        until(pg.errored)


def test_the_wait_for_a_hook_of_torch_s_answers_ctrl_c():
    launch(interrupted_in_a_hook, 2)
