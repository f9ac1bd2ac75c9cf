"""Checks how operations use a GPU's streams, memory and contexts."""

import threading
from collections.abc import Callable
from typing import Any

import torch

import pgsdk
from pgsdk._cli.doctor import torch_private
from pgsdk._cli.doctor.rank import TIMEOUT, Rank, expect, expect_values
from pgsdk._common.errors import Error

# A stream is kept busy for about a tenth of a second, or longer if the host is too slow for that.
_BUSY_CYCLES = [1 << power for power in range(28, 33)]
_ELEMENTS = 1 << 16

_WAYS_TO_WAIT: dict[str, Callable[[Any], object]] = {
    "wait()": lambda work: work.wait(),
    "get_future().wait()": lambda work: work.get_future().wait(),
    "synchronize()": lambda work: work.synchronize(),
    "block_current_stream()": lambda work: work.block_current_stream(),
}


def _behind_a_busy_stream(
    rank: Rank, pg: "pgsdk.ProcessGroup", start: Callable[[], Any], then: Callable[[Any], None]
) -> None:
    """Calls `start` on a new stream that is still busy, and then `then` with its result."""
    busy = rank.runtime.Stream()
    # The first try may wait for the stream, as it loads kernels and allocates memory.
    for cycles in _BUSY_CYCLES:
        rank.runtime.synchronize()
        with rank.runtime.stream(busy):
            torch_private.keep_busy(rank.device, cycles)
            idle_again = busy.record_event()
            started = start()
            in_time = not idle_again.query()
            then(started)
        if pg.agree(in_time).result():
            return
    raise Error("a call waited for its stream, instead of following it.")


def stream_order(rank: Rank) -> None:
    tensor, expected = rank.put(torch.zeros(_ELEMENTS)), torch.full((_ELEMENTS,), float(rank.size))
    with rank.group() as pg:
        calls: dict[str, Callable[[], Any]] = {
            "an allreduce": lambda: pg.allreduce(tensor.fill_(1)),
            "a coalesced allreduce": lambda: torch_private.coalesced_allreduce(pg, tensor.fill_(1)),
        }
        for call, start in calls.items():
            for way, wait in _WAYS_TO_WAIT.items():

                def read(work: Any, wait: Any = wait, what: str = f"{call}, after {way},") -> None:
                    with rank.runtime.stream(rank.runtime.Stream()):
                        wait(work)
                        expect_values(tensor, expected, what)
                        tensor.zero_()

                _behind_a_busy_stream(rank, pg, start, read)


def memory_release(rank: Rank) -> None:
    """An input must outlast its operation, and no tensor may outlast `wait()`: FSDP needs both."""
    with rank.group() as pg:
        before = rank.runtime.memory_allocated()

        def start() -> list["pgsdk.Work"]:
            output = torch.empty(_ELEMENTS, device=rank.device)
            work = pg.reduce_scatter(output, torch.ones(rank.size, _ELEMENTS, device=rank.device))
            # This takes the input's memory, if that is free.
            torch.zeros(rank.size, _ELEMENTS, device=rank.device)
            return [work]

        def finish(works: list["pgsdk.Work"]) -> None:
            (output,) = works[0].result()
            held = rank.runtime.memory_allocated() - before - output.nbytes
            expect(held == 0, f"{held} bytes of input were still allocated after wait().")
            expected = torch.full((_ELEMENTS,), float(rank.size))
            expect_values(output, expected, "a reduce_scatter whose input was dropped")
            del output, works[0]
            held = rank.runtime.memory_allocated() - before
            expect(held == 0, f"{held} bytes of output were still allocated after wait().")

        _behind_a_busy_stream(rank, pg, start, finish)


def contexts(rank: Rank) -> None:
    """A thread that does not choose its device would use the first."""
    with rank.group() as pg:
        tensor, called = rank.put(torch.ones(4)), threading.Event()
        torch_private.keep_busy(rank.device, _BUSY_CYCLES[0])
        pg.allreduce(tensor).get_future().add_done_callback(lambda _: called.set())
        expect(called.wait(TIMEOUT), "a future's callback was not called.")
        pg.barrier().wait()
        pg.allgather_object(tensor).get_future().wait()
    used = [str(each) for each in rank.setup.devices if torch_private.has_context(each)]
    expect({*used} == {str(rank.device)}, f"the rank on {rank.device} has used {used}.")
