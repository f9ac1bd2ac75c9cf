"""Builds a group across Ray actors on this machine, and averages a number that each one holds.

The driver serves the store and hands out its port. The actors get their ranks on arrival. On a
cluster, serve the store on an address that the actors can reach; nothing else changes.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import pgsdk

HOST = "127.0.0.1"
NUMBERS = (10.0, 20.0, 30.0)


class Worker:
    def __init__(self, port: int, size: int, secret: str) -> None:
        store = pgsdk.TCPStore(HOST, port, timeout=60)
        self.pg = pgsdk.ProcessGroup(store.prefix("ray"), size=size, timeout=60, secret=secret)

    async def average(self, number: float) -> tuple[int, float]:
        tensor = torch.tensor(number)
        await self.pg.allreduce(tensor, op="avg")
        return self.pg.rank(), tensor.item()

    async def close(self) -> None:
        self.pg.close()


@contextmanager
def local_ray(cpus: int) -> Iterator[Any]:
    """A Ray cluster that talks to nothing outside this machine."""
    # Ray reads these when it is imported. The second keeps it on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    # Even with usage stats off, Ray asks the clouds' metadata services where it runs, unless it
    # finds a cluster file in its home folder. The actors still find pgsdk's built core.
    home = str(Path.home())
    os.environ.setdefault("XDG_CACHE_HOME", f"{home}/.cache")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = folder
        try:
            ray.init(address="local", num_cpus=cpus, include_dashboard=False)
            yield ray
        finally:
            ray.shutdown()
            os.environ["HOME"] = home


def main() -> None:
    size, secret = len(NUMBERS), secrets.token_hex()
    with pgsdk.TCPStore(HOST, 0, is_server=True) as store, local_ray(size) as ray:
        actor = ray.remote(Worker)
        workers = [actor.remote(store.port, size, secret) for _ in NUMBERS]
        means = ray.get([w.average.remote(n) for w, n in zip(workers, NUMBERS, strict=True)])
        ray.get([worker.close.remote() for worker in workers])
    for rank, mean in sorted(means):
        print(f"rank {rank} of {size}: the mean of 10, 20 and 30 is {mean:g}")


if __name__ == "__main__":
    main()
