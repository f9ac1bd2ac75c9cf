"""Trains a character-level language model on several processes, with pgsdk.

Each rank takes its share of every batch. Gradients are summed with `pg.allreduce` while the
backward pass is still running. A twin of the model takes the same steps over Gloo, for comparison.
"""

import argparse
import copy
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from char_lm import MAX_FILE_BYTES, CharLM, Corpus, TextError, read_text
from torch.multiprocessing.spawn import ProcessException, spawn

import pgsdk

WINDOWS_PER_RANK = 16
LEARNING_RATE = 4e-3
BUCKET_BYTES = 256 * 1024
TIMEOUT = timedelta(seconds=120)


class Replica:
    """One rank's copy of a model, kept equal to the others by summing gradients."""

    def __init__(self, model: CharLM, group: pgsdk.ProcessGroup) -> None:
        self.model = model
        self.group = group
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
        self.communication_seconds: list[float] = []
        self.step_seconds: list[float] = []
        self._pending: list[dist.Work] = []
        # The backward pass reaches the last layers first, so their bucket is the first to go.
        bucket: list[torch.Tensor] = []
        for parameter in reversed(list(model.parameters())):
            if sum(p.nbytes for p in bucket) >= BUCKET_BYTES:
                self._reduce_when_ready(bucket)
                bucket = []
            bucket.append(parameter)
        self._reduce_when_ready(bucket)

    def _reduce_when_ready(self, bucket: list[torch.Tensor]) -> None:
        """Makes the gradients views of one tensor, which is sent when the last is ready."""
        sizes = [parameter.numel() for parameter in bucket]
        gradients = bucket[0].new_zeros(sum(sizes))
        ready = 0

        def on_gradient(_: torch.Tensor) -> None:
            nonlocal ready
            ready += 1
            if ready % len(bucket) == 0:
                start = time.perf_counter()
                self._pending.append(self.group.allreduce(gradients))  # Returns at once.
                self.communication_seconds[-1] += time.perf_counter() - start

        for parameter, view in zip(bucket, torch.split(gradients, sizes), strict=True):
            parameter.grad = view.view_as(parameter)
            parameter.register_post_accumulate_grad_hook(on_gradient)  # type: ignore[no-untyped-call]

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        """Trains on this rank's share of the batch. Returns that share's part of the loss."""
        step_start = time.perf_counter()
        self.communication_seconds.append(0.0)
        self.optimizer.zero_grad(set_to_none=False)
        share = batch.chunk(self.group.size())[self.group.rank()]
        loss: torch.Tensor = self.model.loss(share) / self.group.size()
        torch.autograd.backward(loss)

        start = time.perf_counter()
        for work in self._pending:
            work.wait()
        self.communication_seconds[-1] += time.perf_counter() - start
        self._pending.clear()

        self.optimizer.step()
        self.step_seconds.append(time.perf_counter() - step_start)
        return loss.detach()


def train(pg: pgsdk.ProcessGroup, gloo: pgsdk.ProcessGroup, text: str, steps: int) -> None:
    def say(line: str) -> None:
        if pg.rank() == 0:
            print(printable(line), flush=True)

    corpus = Corpus(text)
    torch.manual_seed(pg.rank())
    model = CharLM(len(corpus.alphabet))
    for parameter in model.parameters():
        pg.broadcast(parameter.detach(), root=0).wait()
    twin = Replica(copy.deepcopy(model), gloo)
    ours = Replica(model, pg)
    count = sum(parameter.numel() for parameter in model.parameters())
    say(f"Training {count:,} parameters on {len(text):,} characters, with {pg.size()} ranks.")

    for step in range(1, steps + 1):
        batch = corpus.batch(step, WINDOWS_PER_RANK * pg.size())
        losses = {}
        # They take turns to go first and the ranks start together, so neither is favoured.
        for replica in (ours, twin) if step % 2 else (twin, ours):
            pg.barrier().wait()
            losses[replica] = replica.step(batch)
        if step in (1, steps) or step % max(1, steps // 10) == 0:
            pg.allreduce(losses[ours]).wait()
            say(f"step {step:>{len(str(steps))}}/{steps}  loss {losses[ours].item():.3f}")

    if pg.rank() == 0:
        say(f"\nSample:\n{model.sample(corpus, 240)}\n")
    say(f"All {pg.size()} ranks have bit-identical weights (SHA-256 {common_digest(pg, model)}).")
    say(f"\n{'Median ms a step':<16}{'communication':>15}{'on last rank':>14}{'whole step':>12}")
    for name, replica in (("pgsdk", ours), ("Gloo", twin)):
        waits = from_all_ranks(pg, torch.tensor(replica.communication_seconds)) * 1000
        whole = from_all_ranks(pg, torch.tensor(replica.step_seconds)) * 1000
        mean, least, total = waits.mean(0).median(), waits.amin(0).median(), whole.mean(0).median()
        say(f"{name:<16}{mean:>15.3f}{least:>14.3f}{total:>12.3f}")
    say(
        "Communication is the time inside the gradients' allreduce calls and waits, averaged over\n"
        "the ranks. It includes waiting for a slower rank. 'On last rank' is the least that any\n"
        "rank spent, which leaves most of that out. Background work shows only in the whole step."
    )


def from_all_ranks(pg: pgsdk.ProcessGroup, tensor: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor, stacked in rank order."""
    stacked = tensor.new_empty(pg.size(), *tensor.shape)
    pg.allgather(list(stacked), tensor).wait()
    return stacked


def common_digest(pg: pgsdk.ProcessGroup, model: CharLM) -> str:
    """A short hash of the weights. Raises unless they are the same on all ranks, bit for bit."""
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    bits = from_all_ranks(pg, weights.view(torch.uint8))
    if different := [rank for rank, row in enumerate(bits) if not torch.equal(row, bits[0])]:
        raise RuntimeError(f"the weights on ranks {different} differ from those on rank 0")
    return model.digest()


def printable(text: str) -> str:
    """Escapes what a terminal would obey, or could not show."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def run_rank(rank: int, size: int, port: int, text: str, steps: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with (
        pgsdk.TCPStore("127.0.0.1", port, timeout=TIMEOUT) as store,
        pgsdk.ProcessGroup(store.prefix("train"), rank, size, timeout=TIMEOUT) as pg,
    ):
        gloo = dist.ProcessGroupGloo(store.prefix("gloo"), rank, size, TIMEOUT)
        # Gloo has the three methods that a Replica calls.
        train(pg, cast(pgsdk.ProcessGroup, gloo), text, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=500, help="steps (default: %(default)s)")
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"UTF-8, or UTF-16 with a byte-order mark, of up to {MAX_FILE_BYTES >> 20} MiB "
        "(default: the documentation that ships with Python)",
    )
    args = parser.parse_args()
    if args.ranks < 1 or args.steps < 1:
        parser.error("--ranks and --steps must be at least 1")
    try:
        text = read_text(args.text)
    except TextError as error:
        parser.error(str(error))

    # The store is only where the ranks find each other. Port 0 picks a free one.
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as store:
        try:
            rank_args = (args.ranks, store.port, text, args.steps)
            spawn(run_rank, rank_args, args.ranks, daemon=True)  # type: ignore[no-untyped-call]
        except ProcessException as error:
            sys.exit(f"Training failed: {error}")
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
