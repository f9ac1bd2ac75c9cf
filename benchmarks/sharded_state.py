"""What `Elastic(build=...)` costs an FSDP2 transformer, and what it saves after a death.

Steps on a plain group take turns with steps of an elastic job that keeps two copies. Recovery is
timed from the SIGKILL of one of three workers until the others can begin their next step. It is
beside a restart of two workers on Gloo, from a distributed checkpoint that is in the page cache.
Neither counts the steps that must be taken again.
"""

import functools
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import HOST, MARKS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import fully_shard

import pgsdk
from pgsdk._cli.bench.markdown import Markdown, number

LAYERS, CONTEXT = 4, 128
MAX_OVERHEAD, MIN_SPEEDUP = 0.15, 5
# The second leaves out Python's start and its imports, which a real restart cannot.
RESTARTS = {"spawn": "Restart", "forkserver": "Restart, with torch imported already"}


def build(width: int, mesh: dist.DeviceMesh) -> dict[str, Any]:
    torch.manual_seed(0)
    layer = functools.partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
    model = nn.Sequential(*(layer(width, 4, 4 * width) for _ in range(LAYERS)))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def elastic(store: pgsdk.Store, width: int) -> pgsdk.Elastic:
    return pgsdk.Elastic(
        store.prefix("job"), min_size=2, build=lambda g: build(width, g.device_mesh())
    )


def update(state: Any, rows: torch.Tensor) -> float:
    state["optimizer"].zero_grad()
    (loss := (state["model"](rows) - rows.flip(1)).square().mean()).backward()
    state["optimizer"].step()
    return float(loss.detach())


def shared_mib() -> float:
    """The memory in use in this process's regions from `pg.empty`, where the snapshots lie."""
    files = [
        path for path in Path("/proc/self/fd").iterdir() if "memfd:pgsdk" in os.path.realpath(path)
    ]
    return sum(path.stat().st_blocks for path in files) * 512 / harness.MIB


def time_steps(
    store: pgsdk.Store, rank: int, size: int, width: int, batch: int, trials: int
) -> tuple[list[float], float, float]:
    """The median seconds of each kind of step, and the MiB of a worker's state and its copies."""
    rows, seconds = torch.randn(batch, CONTEXT, width), torch.zeros(2, 3 + trials)
    with pgsdk.ProcessGroup(store.prefix("plain"), rank, size) as pg, elastic(store, width) as job:
        state, steps = build(width, pg.device_mesh()), job.steps()

        def elastic_step() -> float:
            with next(steps):
                loss = update(job.state, rows)
            return loss

        for trial in range(3 + trials):
            losses = []
            for index in (trial % 2, 1 - trial % 2):
                pg.barrier().wait()
                start = time.perf_counter()
                losses.append(elastic_step() if index else update(state, rows))
                seconds[index, trial] = time.perf_counter() - start
            torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
        pg.allreduce(seconds, "max").wait()
        copies = shared_mib()
    own = 3 * sum(each.to_local().nbytes for each in state["model"].state_dict().values())
    return [*map(statistics.median, seconds[:, 3:].tolist())], own / harness.MIB, copies


def recover(store: pgsdk.Store, rank: int, _: int, width: int, folder: str) -> float:
    rows, sizes = torch.randn(1, 4, width), list[int]()
    with elastic(store, width) as job:
        for step in job.steps():
            if step.size == 2 and 3 in sizes:
                seconds = time.monotonic() - float(store.get("killed"))
                with step:  # Leaving before it would look like a second death to the other worker.
                    update(job.state, rows)
                return seconds
            with step:
                if sizes.count(3) == 3:
                    job.group.barrier().wait()
                    if step.rank == 0:
                        store.set("killed", str(time.monotonic()))
                        os.kill(os.getpid(), signal.SIGKILL)
                update(job.state, rows)
                if sizes.count(3) == 1:
                    model, optimizer = get_state_dict(job.state["model"], job.state["optimizer"])
                    saved = {"model": model, "optimizer": optimizer}
                    save(saved, checkpoint_id=folder, process_group=job.group)
            sizes.append(step.size)
    raise AssertionError("the steps never end")


def restart(rank: int, port: int, width: int, folder: str) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore(HOST, port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    state = build(width, dist.init_device_mesh("cpu", (2,)))
    model, optimizer = get_state_dict(*state.values())
    saved: dict[str, Any] = {"model": model, "optimizer": optimizer}
    load(saved, checkpoint_id=folder)
    set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=saved["optimizer"])
    store.set(f"ready {rank}", str(time.monotonic()))
    dist.destroy_process_group()


def time_restart(method: str, width: int, folder: str) -> float:
    context: Any = multiprocessing.get_context(method)
    store, start = harness.torch_server(), time.monotonic()
    ranks = [context.Process(target=restart, args=(r, store.port, width, folder)) for r in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("A restart failed.")
    return max(float(store.get(f"ready {rank}")) for rank in (0, 1)) - start


def main() -> None:
    args = harness.parser(
        __doc__,
        width=(256, f"of the {LAYERS} layers, a multiple of 4"),
        batch=(8, f"sequences of {CONTEXT} tokens on each rank"),
        trials=(12, "steps of each kind"),
        deaths=(3, "recoveries, and restarts of each kind"),
    ).parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    multiprocessing.set_forkserver_preload(
        [
            "pgsdk._elastic",
            "torch._dynamo",
            load.__module__,
            save.__module__,
            get_state_dict.__module__,
        ]
    )
    (warm := multiprocessing.get_context("forkserver").Process()).start()
    warm.join()

    settings = args.width, args.batch, args.trials
    (plain, copying), own, copies = pgsdk.testing.launch(
        time_steps, 2, args=settings, timeout=3600
    )[0]
    print(f"2 workers with {args.batch * CONTEXT} tokens and {number(own)} MiB of state each")
    table = Markdown(
        {
            "Plain ms": 1,
            "Elastic ms": 1,
            "Overhead": 1,
            f"{MAX_OVERHEAD:.0%}": -10,
            "MiB in copies": 1,
        }
    )
    overhead = copying / plain - 1
    table.add(
        number(1e3 * plain),
        number(1e3 * copying),
        f"{overhead:.1%}",
        MARKS[overhead <= MAX_OVERHEAD],
        number(copies),
    )

    seconds: dict[str, list[float]] = {way: [] for way in ("Elastic", *RESTARTS.values())}
    for _ in range(args.deaths):
        with tempfile.TemporaryDirectory() as folder:
            results = pgsdk.testing.launch(recover, 3, args=(args.width, folder), check=False)
            if len(times := [each for each in results if isinstance(each, float)]) != 2:
                raise SystemExit("\n".join(map(str, results)))
            seconds["Elastic"].append(max(times))
            for method, way in RESTARTS.items():
                seconds[way].append(time_restart(method, args.width, folder))
    print()
    table = Markdown(
        {
            "After a death": -max(map(len, seconds)),
            "Median ms": 1,
            "Times Elastic's": 1,
            f"{MIN_SPEEDUP}×": -10,
        }
    )
    for way, each in seconds.items():
        ratio = statistics.median(each) / statistics.median(seconds["Elastic"])
        verdict = MARKS[ratio >= MIN_SPEEDUP] if way == RESTARTS["spawn"] else ""
        table.add(way, number(1e3 * statistics.median(each)), f"{ratio:.1f}×", verdict)


if __name__ == "__main__":
    main()
