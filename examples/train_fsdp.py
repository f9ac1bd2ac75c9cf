"""Trains a language model with FSDP2 while its workers are killed, preempted and added.

No checkpoint is written, and no worker restarts. At the end, the losses are compared with those of
one undisturbed process. With --store, this process is instead one more worker of the job there.
"""

import argparse
import functools
import multiprocessing
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from char_lm import CONTEXT, CharLM, Corpus, TextError, read_text
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import pgsdk

WINDOWS_PER_STEP = 24
WINDOWS_PER_EPOCH = 1000
MAX_WORKERS = 4
EVENTS = ("kill", "add", "preempt", "add", "kill")
# Sums over workers are rounded in another order than in one process, and training amplifies that.
# In float64 it stays far below what one wrong sample would cause.
TOLERANCE = 1e-6


def build(corpus: Corpus, group: pgsdk.ProcessGroup | None) -> dict[str, Any]:
    """Elastic calls it after each change of members, and then fills what it returns."""
    torch.manual_seed(0)
    model = CharLM(len(corpus.alphabet), width=48).double()
    if group is not None:
        mesh = group.device_mesh()
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=50)
    return {"model": model, "optimizer": optimizer, "schedule": warm_up}


def data_of(corpus: Corpus) -> tuple[TensorDataset, pgsdk.ElasticSampler]:
    windows = corpus.tokens.long().unfold(0, CONTEXT + 1, CONTEXT)[:WINDOWS_PER_EPOCH]
    dataset = TensorDataset(windows)
    return dataset, pgsdk.ElasticSampler(dataset, batch_size=WINDOWS_PER_STEP)


def train(store: pgsdk.Store, corpus: Corpus, steps: int) -> None:
    dataset, sampler = data_of(corpus)
    loader = DataLoader(
        dataset,
        batch_sampler=sampler,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    builder = functools.partial(build, corpus)

    with pgsdk.Elastic(store, build=builder, copies=2, max_size=MAX_WORKERS, name="demo") as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        for step in job.steps(steps):
            model, optimizer = job.state["model"], job.state["optimizer"]
            with step:
                (windows,) = step.batch(loader)
                optimizer.zero_grad()
                loss = model.loss(windows) * sampler.weight(step)
                loss.backward()
                optimizer.step()
                job.state["schedule"].step()
                job.group.allreduce(loss := loss.detach(), op="avg").wait()
            if step.committed:
                store.set(f"loss/{step.number}", str(loss.item()))
                store.set("progress", f"{job.step} {step.size}")
                if step.members_changed and step.rank == 0:
                    say(f"step {step.number}: {step.size} workers")
        if not job.is_member:
            say(f"a worker has no more to do, with the job at step {job.step}")


def train_alone(corpus: Corpus, steps: int) -> list[float]:
    (dataset, sampler), state, losses = data_of(corpus), build(corpus, None), []
    for number in range(steps):
        state["optimizer"].zero_grad()
        loss = state["model"].loss(dataset.tensors[0][sampler.indices(number)])
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def say(line: str) -> None:
    sys.stdout.write(line + "\n")  # One write, so that the workers' lines do not mix.
    sys.stdout.flush()


def work(url: str, text: str, steps: int) -> None:
    torch.set_num_threads(1)
    # It is about changing the model's output in place, which nothing here does.
    warnings.filterwarnings("ignore", ".*returned a view tensor")
    with pgsdk.open_store(url) as store:
        train(store, Corpus(text), steps)


def supervise(store: pgsdk.TCPStore, text: str, steps: int) -> list[float]:
    """Starts three workers, disturbs them now and then, and returns the loss of each step."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([fully_shard.__module__, "torch._dynamo"])
    started: list[multiprocessing.process.BaseProcess] = []
    workers: list[multiprocessing.process.BaseProcess] = []

    def add_worker() -> None:
        arguments = f"tcp://127.0.0.1:{store.port}", text, steps
        workers.append(context.Process(target=work, args=arguments))
        workers[-1].start()
        started.append(workers[-1])

    def reaches(step: int) -> bool:
        """Waits until all workers have passed that step together, unless the run ends first."""
        while all(worker.is_alive() for worker in workers):
            done, size = map(int, store.get("progress").split())
            if done > step and size == len(workers):
                return True
            time.sleep(0.01)
        return False

    store.set("progress", "0 0")
    try:
        for _ in range(3):
            add_worker()
        for turn, event in enumerate(EVENTS, 1):
            if not reaches(turn * steps // (2 * len(EVENTS))):
                break
            say(f"-- {event} a worker")
            if event == "add":
                add_worker()
            else:
                workers.pop(0).kill() if event == "kill" else workers.pop(0).terminate()
        for worker in workers:
            worker.join()
        say("-- add a worker after the end")
        add_worker()
        workers[-1].join()
    finally:
        for worker in started:
            worker.kill()
    if any(worker.exitcode for worker in workers):
        sys.exit("A worker failed.")
    return [float(store.get(f"loss/{number}")) for number in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120, help="steps (default: %(default)s)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Python's manual)")
    parser.add_argument("--store", metavar="URL", help="such as redis://host:6379/0/my-job")
    args = parser.parse_args()
    try:
        text = read_text(args.text)
    except TextError as error:
        parser.error(str(error))
    if args.steps < 1 or len(data_of(corpus := Corpus(text))[0]) < WINDOWS_PER_STEP:
        parser.error(f"it needs a step, and a text of {WINDOWS_PER_STEP * CONTEXT + 1} characters")
    if args.store:
        return work(args.store, text, args.steps)
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as store:
        losses = supervise(store, text, args.steps)
    torch.set_num_threads(1)
    alone = train_alone(corpus, args.steps)
    for number in range(0, args.steps, max(1, args.steps // 10)):
        say(f"step {number:4}  loss {losses[number]:.4f}  undisturbed {alone[number]:.4f}")
    worst = max(abs(ours - theirs) for ours, theirs in zip(losses, alone, strict=True))
    say(f"Over all {args.steps} steps, the two differ by {worst:.1e} at most.")
    if not worst < TOLERANCE:
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
