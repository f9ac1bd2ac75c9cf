"""Kills, freezes, preempts and adds the workers of an elastic job at random, then audits what
they did.

Run it as a script for the long version.
"""

import argparse
import contextlib
import functools
import json
import logging
import multiprocessing
import operator
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import sharded_training
import torch

import pgsdk

WIDTH = 40_000  # Several chunks, so that faults fall inside operations.
MAX_SIZE = 5
HEARTBEAT = 0.5
PATIENCE = 60
KINDS = ["replicated", *sharded_training.KINDS]
# A sharded job survives the loss of one worker fewer than this at a time.
COPIES = {"fsdp": 2, "hsdp": 2, "zero": 3}


def new_state():
    weights = torch.zeros(WIDTH, dtype=torch.float64)
    return weights, torch.optim.SGD([weights], lr=0.25, momentum=0.5)


def gradient(weights, step, rank):
    """It depends on the weights, so a worker with the wrong state spoils the sum.

    Its sums are exact, as their order depends on which workers share memory, unlike the replay's.
    """
    coarse = (weights.roll(rank + 1) * 2**20).floor() % 2**30 / 2**23
    return coarse + torch.arange(WIDTH) % (step % 97 + rank + 2)


def fingerprint(tensor):
    return tensor.view(torch.int64).mul(torch.arange(1, WIDTH + 1)).sum().item()


def resources():
    maps = Path("/proc/self/maps").read_text().count("memfd:pgsdk")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), maps


def train(job, folder):
    """Yields what the audit needs of each committed step."""
    weights, optimizer = job.state["weights"], job.state["optimizer"]
    for step in job.steps():
        with step:
            weights.grad = gradient(weights, step.number, step.rank)
            stop = torch.tensor((folder / "stop").exists())
            job.group.allreduce([weights.grad, stop]).wait()
        if step.committed:
            optimizer.step()
            yield step.number, step.size, step.rank, fingerprint(weights.grad), fingerprint(weights)
            if stop:
                break
            time.sleep(0.002)  # Keeps the replay short.


def work(url, folder, transport, kind):
    torch.set_num_threads(1)
    logging.basicConfig(filename=folder / f"{os.getpid()}.txt", level=logging.INFO)
    settings = {"heartbeat_timeout": HEARTBEAT, "options": {"transport": transport}}
    if kind == "replicated":
        settings["state"] = dict(zip(["weights", "optimizer"], new_state(), strict=True))
    else:
        settings |= {
            "build": functools.partial(sharded_training.build, kind),
            "copies": COPIES[kind],
        }
    with (
        open(folder / f"{os.getpid()}.log", "w", buffering=1) as log,
        pgsdk.open_store(url) as store,
        pgsdk.Elastic(store, max_size=MAX_SIZE, timeout=PATIENCE, **settings) as job,
    ):
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        stopped = (folder / "stop").exists
        for entry in (
            train(job, folder) if "state" in settings else sharded_training.train(job, stopped)
        ):
            print(json.dumps([*entry, resources()]), file=log)


class Chaos:
    def __init__(self, url, folder, seed, kind, redis=None):
        self.kind, self.redis = kind, redis
        self.url, self.folder, self.random = url, folder, random.Random(seed)
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["pgsdk._elastic", "torch._dynamo"])
        self.workers, self.preempted = [], []
        self.counts = Counter()

    def join(self):
        transport = self.random.choice(["auto", "auto", "tcp"])
        arguments = self.url, self.folder, transport, self.kind
        worker = self.context.Process(target=work, args=arguments)
        worker.start()
        self.workers.append(worker)

    def logged(self, worker):
        path = self.folder / f"{worker.pid}.log"
        return path.stat().st_size if path.exists() else 0

    def working(self, count):
        """Waits until `count` workers have committed new steps, and returns them."""
        # A line can be of a step from before this call, so a few are needed.
        marks = {worker: self.logged(worker) + 300 for worker in self.workers}
        end = time.monotonic() + PATIENCE
        while len(found := [w for w in self.workers if self.logged(w) > marks[w]]) < count:
            assert all(worker.is_alive() for worker in self.workers), "a worker failed"
            assert time.monotonic() < end, "the job hangs"
            time.sleep(0.005)
        return found

    def burst(self):
        """Up to three faults in quick succession, which spare one worker that has the state."""
        spared = self.random.choice(self.working(max(1, len(self.workers) - 1)))
        frozen, losses_left = [], COPIES.get(self.kind, MAX_SIZE) - 1
        restarting = self.redis is not None and self.random.random() < 0.3
        if restarting:
            self.counts["restart"] += 1
            self.redis.kill()
            self.redis.start()
        for _ in range(self.random.randint(1, 3)):
            victims = [w for w in self.workers if w is not spared and w not in frozen]
            faults = ["kill", "freeze", "preempt", "join", "join", "join"]
            fault = self.random.choice(faults) if victims else "join"
            full = len(self.workers) == MAX_SIZE
            # With the record lost and rank 0 frozen, a second job may start.
            if (fault == "freeze" and restarting) or (fault == "join" and full):
                fault = "kill"
            if fault in ("kill", "freeze") and (losses_left := losses_left - 1) < 0:
                fault = "preempt"
            self.counts[fault] += 1
            if fault == "join":
                self.join()
            elif fault == "kill":
                victim = self.random.choice(victims)
                self.workers.remove(victim)
                victim.kill()
                victim.join()
            elif fault == "preempt":
                self.preempted.append(self.random.choice(victims))
                self.workers.remove(self.preempted[-1])
                self.preempted[-1].terminate()
            else:
                frozen.append(self.random.choice(victims))
                os.kill(frozen[-1].pid, signal.SIGSTOP)
            time.sleep(self.random.choice([0, 0.001, 0.02, 0.08]) * self.random.random())
        for worker in frozen:
            time.sleep(self.random.uniform(0, 2.5 * HEARTBEAT))
            os.kill(worker.pid, signal.SIGCONT)
        while self.preempted:
            self.preempted[-1].join(PATIENCE)
            # One that had only just started had no handler yet.
            assert self.preempted[-1].exitcode in (0, -signal.SIGTERM)
            self.preempted.pop()

    def run(self, faults):
        try:
            self.join()
            while self.counts.total() < faults:
                self.burst()
            self.working(len(self.workers))
            (self.folder / "stop").touch()
            for worker in self.workers:
                worker.join(PATIENCE)
                assert worker.exitcode == 0
        finally:
            for worker in self.workers + self.preempted:
                worker.kill()
                worker.join()
        return [worker.pid for worker in self.workers]


def audit(folder, survivors, kind):
    """Replays the committed steps in this process. Returns their number, and peak resources."""
    by_step, last, peaks = defaultdict(list), {}, (0, 0, 0)
    for path in folder.glob("*.log"):
        for line in path.read_text().split("\n")[:-1]:
            number, *entry, used = json.loads(line)
            by_step[number].append(entry)
            last[int(path.stem)] = number
            peaks = tuple(map(max, peaks, used))
    assert sorted(by_step) == list(range(len(by_step)))
    assert {last[pid] for pid in survivors} == {len(by_step) - 1}
    (replay if kind == "replicated" else sharded_training.replay)(sorted(by_step.items()))
    # Room for a group, the one before it and the one being formed, however many faults there were.
    # A sharded job has the subgroups of its mesh and its copies too, and its snapshots' memory.
    limits = (100, 20, 20) if kind == "replicated" else (150, 30, 80)
    assert all(map(operator.le, peaks, limits)), f"a leak: {peaks}"
    return len(by_step), peaks


def replay(steps):
    weights, optimizer = new_state()
    for number, entries in steps:
        size = entries[0][0]
        weights.grad = sum(gradient(weights, number, rank) for rank in range(size))
        optimizer.step()
        expected = [size, fingerprint(weights.grad), fingerprint(weights)]
        assert all([entry[0], *entry[2:]] == expected for entry in entries), f"step {number}"
        assert len({entry[1] for entry in entries}) == len(entries), f"two groups did {number}"


def run_chaos(faults, seed, folder, kind="replicated", redis=None):
    with contextlib.ExitStack() as stack:
        if redis is None:
            server = stack.enter_context(pgsdk.TCPStore("127.0.0.1", 0, is_server=True))
            url = f"tcp://127.0.0.1:{server.port}/chaos"
        else:
            url = f"{stack.enter_context(redis).start().url}/chaos"
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        chaos = Chaos(url, folder, seed, kind, redis)
        steps, peaks = audit(folder, chaos.run(faults), kind)
        with pgsdk.open_store(url) as store:
            assert not (keys := store.list_keys()), f"keys were left: {keys}"
    return (
        f"{kind}, {dict(chaos.counts)}: {steps} steps equal their replay. At most {peaks[0]} "
        f"descriptors, {peaks[1]} threads and {peaks[2]} shared segments in a worker."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="for each kind of state")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--redis", action="store_true", help="use Redis, and restart it empty too")
    parser.add_argument("--state", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    for kind in args.state:
        logs = Path(tempfile.mkdtemp(prefix="pgsdk-chaos-"))
        print(f"Seed {args.seed}. If it fails, the workers' logs stay in {logs}.", flush=True)
        redis = None
        if args.redis:
            from support.store_servers import Redis

            (logs / "redis").mkdir()
            redis = Redis(logs / "redis")
        print(run_chaos(args.faults, args.seed, logs, kind, redis))
        shutil.rmtree(logs)
