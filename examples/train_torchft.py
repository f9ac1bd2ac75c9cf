"""Trains a character-level language model under torchft, while a replica group dies and heals.

With --lighthouse, this process is instead one of the job's two replica groups.
torchft's manager listens on every interface, so run it on a network that you trust.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torchft
from char_lm import CharLM, Corpus, TextError, read_text
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import pgsdk
import pgsdk.torchft

REPLICAS = 2
WINDOWS_PER_STEP = 12
TIMEOUT = timedelta(seconds=20)


def train(text: str, steps: int, *, lighthouse: str, host: str, replica: int, die: bool) -> None:
    torch.set_num_threads(1)
    corpus = Corpus(text)
    model = CharLM(len(corpus.alphabet))
    adam = torch.optim.AdamW(model.parameters(), lr=4e-3)

    def save() -> dict[str, Any]:
        return {"model": model.state_dict(), "adam": adam.state_dict()}

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])
        say(f"replica {replica} healed to step {manager.current_step()}")

    # Each replica group has a store of its own. Under torchrun, that is torchrun's.
    store = pgsdk.TCPStore(host, 0, is_server=True)
    pg = pgsdk.torchft.ProcessGroup(TIMEOUT)
    manager = torchft.Manager(
        pg,
        load_state_dict=load,
        state_dict=save,
        checkpoint_transport=PGTransport(pg, TIMEOUT, torch.device("cpu")),
        min_replica_size=1,
        replica_id=f"replica{replica}",
        lighthouse_addr=lighthouse,
        hostname=host,
        store_addr=host,
        store_port=store.port,
        rank=0,
        world_size=1,
        timeout=TIMEOUT,
    )
    ddp = pgsdk.torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, adam)

    size = 0
    # Only steps that both took count, so the survivor is still there when the other returns.
    while (together := manager.batches_committed() - manager.current_step()) < steps:
        windows = corpus.batch(manager.current_step() * REPLICAS + replica, WINDOWS_PER_STEP)
        optimizer.zero_grad()  # Starts a quorum, which configures pg if the members changed.
        loss = torch.nn.functional.cross_entropy(ddp(windows[:, :-1]).mT, windows[:, 1:])
        if die and together >= steps // 2:
            manager.wait_quorum()  # Now the other replica counts on this one's gradients.
            os.kill(os.getpid(), signal.SIGKILL)
        torch.autograd.backward(loss)
        optimizer.step()  # Does nothing if the allreduce failed.
        if manager.errored():
            say(f"replica {replica} dropped a step")
            continue
        before, size = size, manager.num_participants()
        if size != before or manager.current_step() % 20 == 0:
            progress = f"step {manager.current_step()}  replicas {size}  loss {loss.item():.3f}"
            say(f"replica {replica}  {progress}")

    manager.shutdown()
    pg.shutdown()
    store.close()
    say(f"replica {replica} finished with weights {model.digest()}")


def say(line: str) -> None:
    print(line, flush=True)


def supervise(arguments: list[str]) -> None:
    """Starts a lighthouse and both replicas, and starts replica 0 again once it is dead."""
    with contextlib.ExitStack() as stack:
        lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, heartbeat_timeout_ms=2000)
        stack.callback(lighthouse.shutdown)
        url = "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2]

        def start(replica: int, *extra: str) -> subprocess.Popen[str]:
            command = [sys.executable, __file__, *arguments, "--lighthouse", url]
            command += ["--replica", str(replica), *extra]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def follow(process: subprocess.Popen[str], until: str) -> str:
            for line in process.stdout or ():
                say(line.rstrip())
                if until in line:
                    return line
                if victim.poll() not in (None, 0, -signal.SIGKILL):
                    break
            sys.exit("A replica failed.")

        victim, survivor = start(0, "--die"), start(1)
        follow(survivor, until="replicas 2")
        follow(survivor, until="replicas 1")
        victim.wait(TIMEOUT.seconds)
        say("replica 0 got SIGKILL; starting it again")
        victim = start(0)
        digests = {follow(p, until="finished").split()[-1] for p in (survivor, victim)}
        if survivor.wait() or victim.wait():
            sys.exit("A replica failed.")
        if len(digests) > 1:
            sys.exit("The weights differ.")
        say("The weights are equal.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="joint (default: %(default)s)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Python's manual)")
    parser.add_argument("--lighthouse", metavar="URL", help="such as http://host:29510")
    parser.add_argument("--replica", type=int, choices=range(REPLICAS), default=0)
    parser.add_argument("--host", default="127.0.0.1", help="this replica's own address")
    parser.add_argument("--die", action="store_true", help="this replica gets SIGKILL halfway")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more")
    try:
        text = read_text(args.text)
    except TextError as error:
        parser.error(str(error))
    if args.lighthouse:
        place = {"lighthouse": args.lighthouse, "host": args.host, "replica": args.replica}
        train(text, args.steps, **place, die=args.die)
    else:
        supervise(sys.argv[1:])


if __name__ == "__main__":
    main()
