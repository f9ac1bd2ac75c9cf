"""Trains a character-level language model with FSDP2, and resumes it at another size.

For each number in --ranks, that many processes load the newest checkpoint, train for --steps, and
save as they go. Nothing here calls init_process_group.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from char_lm import CharLM, Corpus, TextError, read_text
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.fsdp import fully_shard

import pgsdk

WINDOWS_PER_STEP = 24
STEPS_PER_CHECKPOINT = 50


class Training:
    """The model and its optimizer, each rank holding a shard of both."""

    def __init__(self, pg: pgsdk.ProcessGroup, corpus: Corpus) -> None:
        torch.manual_seed(0)
        self.model = CharLM(len(corpus.alphabet))
        mesh = pg.device_mesh()
        for part in (*self.model.layers, self.model):
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=4e-3)
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]


def newest_checkpoint(folder: Path) -> Path | None:
    """torch writes `.metadata` last, so a save that was cut short has none."""
    return max((path.parent for path in folder.glob("step-*/.metadata")), default=None)


def train(pg: pgsdk.ProcessGroup, corpus: Corpus, folder: Path, steps: int) -> None:
    training = Training(pg, corpus)
    state = {"training": training}
    if checkpoint := newest_checkpoint(folder):
        load(state, checkpoint_id=checkpoint, process_group=pg)

    saving: Any = None
    for left in reversed(range(steps)):
        # The batch depends on the step alone, so the result does not depend on the size.
        share = corpus.batch(training.step, WINDOWS_PER_STEP)[pg.rank() :: pg.size()]
        training.optimizer.zero_grad()
        loss = training.model.loss(share) * len(share) * pg.size() / WINDOWS_PER_STEP
        torch.autograd.backward(loss)
        training.optimizer.step()
        training.step += 1
        if left % STEPS_PER_CHECKPOINT == 0:
            if saving:
                saving.result()
            path = folder / f"step-{training.step:09}"
            saving = async_save(state, checkpoint_id=path, process_group=pg)  # Training goes on.
            pg.allreduce(loss := loss.detach(), op="avg").wait()
            if pg.rank() == 0:
                print(f"step {training.step}  ranks {pg.size()}  loss {loss:.4f}", flush=True)
    saving.result()


def run_rank(rank: int, size: int, port: int, text: str, folder: Path, steps: int) -> None:
    torch.set_num_threads(1)
    with pgsdk.TCPStore("127.0.0.1", port) as store, pgsdk.ProcessGroup(store, rank, size) as pg:
        train(pg, Corpus(text), folder, steps)


def run_job(size: int, *arguments: object) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([fully_shard.__module__, load.__module__, "torch._dynamo"])
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as store:
        ranks = [
            context.Process(target=run_rank, args=(rank, size, store.port, *arguments), daemon=True)
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("A rank failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[3, 2], help="(default: 3 2)")
    parser.add_argument("--steps", type=int, default=100, help="at each size (default: 100)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Python's manual)")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="(default: not kept)")
    args = parser.parse_args()
    if args.steps < 1 or not all(1 <= size <= WINDOWS_PER_STEP for size in args.ranks):
        parser.error(f"--steps must be at least 1, and --ranks from 1 to {WINDOWS_PER_STEP}")
    try:
        text = read_text(args.text)
        if args.checkpoints:
            args.checkpoints.mkdir(parents=True, exist_ok=True)
    except (TextError, OSError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as scratch:
        for size in args.ranks:
            run_job(size, text, args.checkpoints or Path(scratch), args.steps)


if __name__ == "__main__":
    main()
