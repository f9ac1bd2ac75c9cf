"""Each operation in mpi4py, in each of its three forms, with buffer views built ahead."""

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pgsdk._cli.bench.cases import ROOT, Case
from pgsdk._cli.bench.libraries import contender
from pgsdk._cli.bench.measure import Call, Contender


@functools.cache
def mpi() -> Any:
    """Starts MPI."""
    return importlib.import_module("mpi4py.MPI")


def contenders(name: str, case: Case) -> list[Contender]:
    forms = {"blocking": _blocking, "nonblocking": _nonblocking, "persistent": _persistent}
    return [contender(name, calls(case), case, form) for form, calls in forms.items()]


def _blocking(case: Case) -> dict[str, Call]:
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


def _nonblocking(case: Case) -> dict[str, Call]:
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


def _persistent(case: Case) -> dict[str, Call]:
    comm, in_place, add = mpi().COMM_WORLD, mpi().IN_PLACE, mpi().SUM
    out, src, to, origin = _message(case.output), _message(case.input), case.next, case.previous
    term, total = (in_place, out) if case.rank == ROOT else (out, None)
    factories: dict[str, Callable[[], list[Any]]] = {
        "allreduce": lambda: [comm.Allreduce_init(in_place, out)],
        "broadcast": lambda: [comm.Bcast_init(out, ROOT)],
        "reduce": lambda: [comm.Reduce_init(term, total, add, ROOT)],
        "allgather": lambda: [comm.Allgather_init(src, out)],
        "reduce_scatter": lambda: [comm.Reduce_scatter_block_init(src, out)],
        "gather": lambda: [comm.Gather_init(src, out, ROOT)],
        "scatter": lambda: [comm.Scatter_init(src, out, ROOT)],
        "alltoall": lambda: [comm.Alltoall_init(src, out)],
        "barrier": lambda: [comm.Barrier_init()],
        "sendrecv": lambda: [comm.Recv_init(out, origin), comm.Send_init(src, to)],
    }
    requests = factories[case.op]()
    for request in requests:
        weakref.finalize(case, request.Free)  # Each holds scratch space of the tensor's size.
    first, last = requests[0], requests[-1]

    def collective() -> None:
        first.Start()
        first.Wait()

    def sendrecv() -> None:
        first.Start()
        last.Start()
        last.Wait()
        first.Wait()

    return {"barrier": comm.Barrier, case.op: sendrecv if case.op == "sendrecv" else collective}


def _message(tensor: torch.Tensor) -> list[object]:
    """The tensor's own memory, in the form that mpi4py parses fastest."""
    array = tensor.numpy()
    return [mpi().buffer(array), mpi().Datatype.fromcode(array.dtype.char)]
