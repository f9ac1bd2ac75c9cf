"""Each operation in pgsdk and in Gloo, as a function of no arguments that calls it and waits.

Lists and options are built ahead, so that no library is timed on building them.
"""

from typing import Any

import torch
import torch.distributed as dist

import pgsdk
from pgsdk._backends.torch_private import reduce_scatter_single
from pgsdk._cli.bench.cases import ROOT, Case
from pgsdk._cli.bench.measure import Call, Contender


def contender(name: str, calls: dict[str, Call], case: Case, form: str = "") -> Contender:
    return Contender(name, calls[case.op], calls["barrier"], case, form)


def pgsdk_calls(pg: pgsdk.ProcessGroup, case: Case) -> dict[str, Call]:
    out, src, to, origin = case.output, case.input, case.next, case.previous
    outs = _pieces(out, case) if case.rank == ROOT else None
    srcs = _pieces(src, case) if case.rank == ROOT else None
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
        "sendrecv": lambda: pg.sendrecv(src, to, out, origin).wait(),
    }


def prepared_calls(pg: pgsdk.ProcessGroup, case: Case) -> dict[str, Call]:
    out, src, is_root = case.output, case.input, case.rank == ROOT
    arguments: dict[str, tuple[object, ...]] = {
        "allreduce": (out,),
        "broadcast": (out, ROOT),
        "reduce": (out, ROOT),
        "gather": (_pieces(out, case) if is_root else None, src, ROOT),
        "scatter": (out, _pieces(src, case) if is_root else None, ROOT),
        "barrier": (),
        "sendrecv": (src, case.next, out, case.previous),
    }
    call = pg.prepare(getattr(pg, case.op), *arguments.get(case.op, (out, src)))
    # Every other library is called through a Python function, so this one is too.
    return {"barrier": pg.prepare(pg.barrier).run, case.op: lambda: call.run()}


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
    reduce_scatter = reduce_scatter_single(pg)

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


def _pieces(tensor: torch.Tensor, case: Case) -> list[torch.Tensor]:
    return list(tensor.chunk(case.ranks))
