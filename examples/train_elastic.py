"""Trains a character-level language model while its workers are killed and replaced.

With --store, this process is instead one more worker of the job at that URL.
"""

import argparse
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch
from char_lm import CharLM, Corpus, TextError, read_text

import pgsdk

WINDOWS_PER_STEP = 24
MAX_WORKERS = 4


def train(store: pgsdk.Store, text: str, steps: int) -> None:
    torch.set_num_threads(1)
    corpus = Corpus(text)
    model = CharLM(len(corpus.alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    state = {"model": model, "optimizer": optimizer}
    size = 0

    with pgsdk.Elastic(store, max_size=MAX_WORKERS, state=state) as job:
        for step in job.steps(steps):
            with step:
                # The batch depends on the step alone, so the result does not depend on the size.
                share = corpus.batch(step.number, WINDOWS_PER_STEP)[step.rank :: step.size]
                optimizer.zero_grad()
                loss = model.loss(share) * len(share) / WINDOWS_PER_STEP
                torch.autograd.backward(loss)
                gradients = [p.grad for p in model.parameters() if p.grad is not None]
                job.group.allreduce([*gradients, loss]).wait()
            if not step.committed:
                continue
            optimizer.step()

            if step.rank == 0:
                store.set("progress", str(job.step))
                if step.size != size or job.step % max(1, steps // 10) == 0:
                    say(f"step {job.step}/{steps}  workers {step.size}  loss {loss.item():.3f}")
            size = step.size
            store.set(f"working-{os.getpid()}", "")

    say(f"worker {os.getpid()} finished with weights {model.digest()}")


def say(line: str) -> None:
    sys.stdout.write(line + "\n")  # One write, so that the workers' lines do not mix.
    sys.stdout.flush()


def work(url: str, text: str, steps: int) -> None:
    with pgsdk.open_store(url) as store:
        train(store, text, steps)


def supervise(text: str, steps: int) -> None:
    """Starts three workers. Three times in the run's first half, replaces one of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    workers: list[multiprocessing.process.BaseProcess] = []
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as store:
        arguments = f"tcp://127.0.0.1:{store.port}", text, steps

        def add_worker() -> None:
            workers.append(context.Process(target=work, args=arguments, daemon=True))
            workers[-1].start()
            say(f"started worker {workers[-1].pid}")

        def ready_for_a_kill(step: int) -> bool:
            working = store.check([f"working-{worker.pid}" for worker in workers])
            return working and store.add("progress", 0) >= step

        for _ in range(3):
            add_worker()
        for turn in (1, 2, 3):
            while not ready_for_a_kill(turn * steps // 6) and workers[0].is_alive():
                time.sleep(0.01)
            if store.add("progress", 0) > steps * 3 // 4:
                break  # A newcomer might find the job over.
            victim = workers.pop(random.randrange(len(workers)))
            victim.kill()
            victim.join()
            say(f"killed worker {victim.pid}")
            add_worker()
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        sys.exit("A worker failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="steps (default: %(default)s)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Python's manual)")
    parser.add_argument("--store", metavar="URL", help="such as redis://host:6379/0/my-job")
    args = parser.parse_args()
    try:
        text = read_text(args.text)
    except TextError as error:
        parser.error(str(error))
    if args.store:
        work(args.store, text, args.steps)
    else:
        supervise(text, args.steps)


if __name__ == "__main__":
    main()
