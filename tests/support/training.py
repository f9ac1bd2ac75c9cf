"""A small model and its data, for comparing ranks with one process."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ROWS = 12


def seeded(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def initialized(module, seed=0):
    """Without the global generator, which ranks that are threads would share."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(0.3 * seeded(*parameter.shape, seed=100 * seed + index))
    return module


def mlp(seed=0):
    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    return initialized(nn.Sequential(*layers), seed)


def batch(step, rank=0, size=1):
    return seeded(ROWS, 6, seed=step)[rank::size]


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.05)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.2)


def train(model, optimizer, steps, rank=0, size=1):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, rank, size)).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([parameter.detach().flatten() for parameter in whole])


def alone(steps, optimizer=adam, seed=0):
    model = mlp(seed)
    return weights(train(model, optimizer(model.parameters()), range(steps)))


def wrapped(pg, model=None, **settings):
    model = mlp(pg.rank()) if model is None else model
    return DistributedDataParallel(model, process_group=pg, bucket_cap_mb=1e-4, **settings)


def trained(pg, model, steps, optimizer=sgd):
    return weights(train(model, optimizer(model.parameters()), range(steps), pg.rank(), pg.size()))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
