"""Each operation in each library, as a function of no arguments that calls it and waits.

Lists, options and buffer views are built ahead, so that no library is timed on building them.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import pgsdk
from pgsdk._bench.cases import ROOT, Case

Call = Callable[[], object]
Library = Callable[[Case], dict[str, Call]]


def pgsdk_calls(pg: pgsdk.ProcessGroup, case: Case) -> dict[str, Call]:
    out, src, to, origin = case.output, case.input, case.next, case.previous
    outs = _pieces(out, case) if case.rank == ROOT else None
    srcs = _pieces(src, case) if case.rank == ROOT else None

    def sendrecv() -> None:
        received = pg.recv(out, origin)
        pg.send(src, to).wait()
        received.wait()

    return {
        "allreduce": lambda: pg.allreduce(out).wait(),
        "broadcast": lambda: pg.broadcast(out, ROOT).wait(),
        "reduce": lambda: pg.reduce(out, ROOT).wait(),
        "allgather": lambda: pg.allgather(out, src).wait(),
        "reduce_scatter": lambda: pg.reduce_scatter(out, src).wait(),
        "gather": lambda: pg.gather(outs, src, ROOT).wait(),
        "scatter": lambda: pg.scatter(out, srcs, ROOT).wait(),
        "alltoall": lambda: pg.alltoall(out, src).wait(),
        "barrier": lambda: pg.barrier().wait(),
        "sendrecv": sendrecv,
    }


def gloo_calls(pg: Any, case: Case) -> dict[str, Call]:
    """`pg` is a `ProcessGroupGloo`, whose operations torch's type stubs leave out."""
    output, input, to, origin = case.output, case.input, case.next, case.previous
    out, src = [output], [input]
    outs, srcs = [_pieces(output, case)], [_pieces(input, case)]
    root_outs, root_srcs = (outs, srcs) if case.rank == ROOT else ([], [])
    broadcast, reduce = dist.BroadcastOptions(), dist.ReduceOptions()
    gather, scatter = dist.GatherOptions(), dist.ScatterOptions()
    broadcast.rootRank = reduce.rootRank = gather.rootRank = scatter.rootRank = ROOT
    even: list[int] = []
    # Gloo's reduce_scatter of a list is several times slower than this, the one-tensor form.
    reduce_scatter = getattr(pg, "reduce_scatter_single", None) or pg._reduce_scatter_base

    def sendrecv() -> None:
        received = pg.recv(out, origin, 0)
        pg.send(src, to, 0).wait()
        received.wait()

    return {
        "allreduce": lambda: pg.allreduce(out).wait(),
        "broadcast": lambda: pg.broadcast(out, broadcast).wait(),
        "reduce": lambda: pg.reduce(out, reduce).wait(),
        "allgather": lambda: pg.allgather(outs, src).wait(),
        "reduce_scatter": lambda: reduce_scatter(output, input).wait(),
        "gather": lambda: pg.gather(root_outs, src, gather).wait(),
        "scatter": lambda: pg.scatter(out, root_srcs, scatter).wait(),
        "alltoall": lambda: pg.alltoall_base(output, input, even, even).wait(),
        "barrier": lambda: pg.barrier().wait(),
        "sendrecv": sendrecv,
    }


@functools.cache
def mpi() -> Any:
    """Starts MPI without the locks that it would take for callers on many threads."""
    importlib.import_module("mpi4py").rc(threads=False)
    return importlib.import_module("mpi4py.MPI")


def mpi_calls(case: Case) -> dict[str, Call]:
    comm, in_place, add = mpi().COMM_WORLD, mpi().IN_PLACE, mpi().SUM
    out, src, to, origin = _message(case.output), _message(case.input), case.next, case.previous
    term, total = (in_place, out) if case.rank == ROOT else (out, None)
    return {
        "allreduce": lambda: comm.Allreduce(in_place, out),
        "broadcast": lambda: comm.Bcast(out, ROOT),
        "reduce": lambda: comm.Reduce(term, total, add, ROOT),
        "allgather": lambda: comm.Allgather(src, out),
        "reduce_scatter": lambda: comm.Reduce_scatter_block(src, out),
        "gather": lambda: comm.Gather(src, out, ROOT),
        "scatter": lambda: comm.Scatter(src, out, ROOT),
        "alltoall": lambda: comm.Alltoall(src, out),
        "barrier": lambda: comm.Barrier(),
        "sendrecv": lambda: comm.Sendrecv(src, to, 0, out, origin),
    }


def mpi_nonblocking_calls(case: Case) -> dict[str, Call]:
    comm, in_place, add = mpi().COMM_WORLD, mpi().IN_PLACE, mpi().SUM
    out, src, to, origin = _message(case.output), _message(case.input), case.next, case.previous
    term, total = (in_place, out) if case.rank == ROOT else (out, None)

    def sendrecv() -> None:
        received = comm.Irecv(out, origin)
        comm.Isend(src, to).Wait()
        received.Wait()

    return {
        "allreduce": lambda: comm.Iallreduce(in_place, out).Wait(),
        "broadcast": lambda: comm.Ibcast(out, ROOT).Wait(),
        "reduce": lambda: comm.Ireduce(term, total, add, ROOT).Wait(),
        "allgather": lambda: comm.Iallgather(src, out).Wait(),
        "reduce_scatter": lambda: comm.Ireduce_scatter_block(src, out).Wait(),
        "gather": lambda: comm.Igather(src, out, ROOT).Wait(),
        "scatter": lambda: comm.Iscatter(src, out, ROOT).Wait(),
        "alltoall": lambda: comm.Ialltoall(src, out).Wait(),
        "barrier": lambda: comm.Ibarrier().Wait(),
        "sendrecv": sendrecv,
    }


def _pieces(tensor: torch.Tensor, case: Case) -> list[torch.Tensor]:
    return list(tensor.chunk(case.ranks))


def _message(tensor: torch.Tensor) -> list[object]:
    """The tensor's own memory, in the form that mpi4py parses fastest."""
    array = tensor.numpy()
    return [mpi().buffer(array), mpi().Datatype.fromcode(array.dtype.char)]
