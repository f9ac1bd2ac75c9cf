"""Every operation against one process. Equal bytes there mean equal bytes on all ranks."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from support.harness import fails, group, shared_segments
from support.reference import DTYPES, LAYOUTS, OPS, Ledger, ops_of, reduced, values
from torch._C import _distributed_c10d as c10d

import pgsdk
from pgsdk.testing import launch, run

KIB = 1024


def options(kind, op=None, root=None):
    made = getattr(c10d, f"{kind}Options")()
    if op is not None:
        made.reduceOp = getattr(dist.ReduceOp, op.upper())
    if root is not None:
        made.rootRank = root
    return made


class Case:
    """One random call. `rng` is the same on all ranks; layouts and call forms are each rank's."""

    def __init__(self, pg, seed, in_rank_order=True):
        self.pg, self.seed, self.rank, self.ranks = pg, seed, pg.rank(), range(pg.size())
        self.rng, self.own = random.Random(seed), random.Random(f"{seed}/{self.rank}")
        self.ledger = Ledger(self.own, self.own.choice([torch.empty, pg.empty]))
        self.in_rank_order = in_rank_order
        self.dtype = self.rng.choice(DTYPES)
        self.op = self.rng.choice(self.ops_of(self.dtype))
        self.root = self.rng.choice(self.ranks)

    def ops_of(self, dtype):
        """The order of a complex product shows in the signs of its zeros."""
        ordered = dtype.is_complex and not self.in_rank_order
        return [op for op in ops_of(dtype) if not (ordered and op == "product")]

    def shape(self):
        rng, size = self.rng, len(self.ranks)
        if rng.random() < 0.55:
            return tuple(rng.choice([0, 1, 1, 2, 3, 3, 5, 7]) for _ in range(rng.randrange(5)))
        edges = [32, 64 * size, 4 * KIB, 32 * KIB // max(1, size - 1), 32 * KIB, 64 * KIB]
        edge = rng.choice(edges if rng.random() < 0.85 else [256 * KIB, 64 * KIB * size])
        count = edge // self.dtype.itemsize + rng.choice([-1, 0, 1, 17])
        return rng.choice([(count,), (count // 3 + 1, 3), (2, 3, count // 12 + 1, 2)])

    def shapes(self):
        uneven = self.rng.random() < 0.5
        return [self.shape() for _ in self.ranks] if uneven else [self.shape()] * len(self.ranks)

    def data(self, shape, *key, dtype=None):
        return values(shape, dtype or self.dtype, self.seed, *key, signs=not self.in_rank_order)

    def one_of(self, *forms):
        return self.own.choice(forms)()

    def fused(self, after):
        alike = [dtype for dtype in DTYPES if self.op in self.ops_of(dtype)]
        tensors = []
        for index in range(self.rng.choice([1, 1, 2, 5])):
            shape, dtype = self.shape(), self.rng.choice([self.dtype, self.rng.choice(alike)])
            terms = [self.data(shape, index, rank, dtype=dtype) for rank in self.ranks]
            tensors.append(self.ledger.tensor(terms[self.rank], after(terms)))
        return tensors, tensors[0] if len(tensors) == 1 else tensors

    def allreduce(self):
        pg, op = self.pg, self.op
        tensors, ours = self.fused(lambda terms: reduced(terms, op))
        forms = [
            lambda: pg.allreduce(ours, op),
            lambda: pg.allreduce(tensor=ours, op=getattr(dist.ReduceOp, op.upper()), timeout=60),
        ]
        if len({tensor.dtype for tensor in tensors}) == 1:
            forms.append(lambda: pg.allreduce_coalesced(tensors, options("AllreduceCoalesced", op)))
        if len(tensors) == 1:
            forms.append(lambda: pg.allreduce(tensors, options("Allreduce", op)))
            forms.append(lambda: pg.allreduce(tensors, opts=options("Allreduce", op)))
        return self.one_of(*forms)

    def ours_or_torchs(self, tensors, ours, torchs):
        """With torch's options, a list of several tensors is not a fused call."""
        return self.one_of(ours, torchs) if len(tensors) == 1 else ours()

    def broadcast(self):
        tensors, ours = self.fused(lambda terms: terms[self.root])
        return self.ours_or_torchs(
            tensors,
            lambda: self.pg.broadcast(ours, self.root),
            lambda: self.pg.broadcast(tensors, options("Broadcast", root=self.root)),
        )

    def reduce(self):
        is_root = self.rank == self.root
        tensors, ours = self.fused(lambda terms: reduced(terms, self.op) if is_root else None)
        return self.ours_or_torchs(
            tensors,
            lambda: self.pg.reduce(ours, self.root, self.op),
            lambda: self.pg.reduce(tensors, options("Reduce", self.op, self.root)),
        )

    def pieces(self, shapes, *key):
        return [self.data(shapes[rank], rank, *key) for rank in self.ranks]

    def allgather(self):
        pieces = self.pieces(self.shapes())
        outputs, own = list(map(self.ledger.output, pieces)), self.ledger.tensor(pieces[self.rank])
        return self.one_of(
            lambda: self.pg.allgather(outputs, own),
            lambda: self.pg.allgather([outputs], [own]),
            lambda: self.pg.allgather([outputs], [own], options("Allgather")),
            lambda: self.pg.allgather_coalesced([[output] for output in outputs], [own]),
        )

    def gathered(self, index):
        pieces = self.pieces([self.shape()] * len(self.ranks), index)
        return self.ledger.output(torch.stack(pieces)), self.ledger.tensor(pieces[self.rank])

    def allgather_into_tensor(self):
        output, own = self.gathered(0)
        return self.own.choice([self.pg.allgather, self.pg._allgather_base])(output, own)

    def allgather_coalesced(self):
        outputs, inputs = map(list, zip(*map(self.gathered, range(3)), strict=True))
        return self.one_of(
            lambda: self.pg.allgather_into_tensor_coalesced(outputs, inputs),
            lambda: self.pg.allgather_coalesced(
                [[output[rank] for output in outputs] for rank in self.ranks], inputs
            ),
        )

    def scattered(self, shapes, index=0):
        terms = [self.data(shapes[self.rank], self.rank, rank, index) for rank in self.ranks]
        return self.ledger.output(reduced(terms, self.op)), self.pieces(shapes, self.rank, index)

    def reduce_scatter(self):
        output, pieces = self.scattered(self.shapes())
        inputs, opts = list(map(self.ledger.tensor, pieces)), options("ReduceScatter", self.op)
        return self.one_of(
            lambda: self.pg.reduce_scatter(output, inputs, self.op),
            lambda: self.pg.reduce_scatter([output], [inputs], opts),
        )

    def scattered_tensor(self, index):
        output, pieces = self.scattered([self.shape()] * len(self.ranks), index)
        return output, self.ledger.tensor(torch.stack(pieces))

    def reduce_scatter_tensor(self):
        output, wide = self.scattered_tensor(0)
        return self.one_of(
            lambda: self.pg.reduce_scatter(output, wide, self.op),
            lambda: self.pg._reduce_scatter_base(output, wide, options("ReduceScatter", self.op)),
        )

    def reduce_scatter_coalesced(self):
        outputs, wides = map(list, zip(*map(self.scattered_tensor, range(3)), strict=True))
        opts = options("ReduceScatter", self.op)
        return self.pg.reduce_scatter_tensor_coalesced(outputs, wides, opts)

    def gather(self):
        pieces, opts = self.pieces(self.shapes()), options("Gather", root=self.root)
        outputs = list(map(self.ledger.output, pieces)) if self.rank == self.root else None
        own = self.ledger.tensor(pieces[self.rank])
        return self.one_of(
            lambda: self.pg.gather(outputs, own, self.root),
            lambda: self.pg.gather([outputs] if outputs else [], [own], opts),
        )

    def scatter(self):
        pieces, opts = self.pieces(self.shapes()), options("Scatter", root=self.root)
        inputs = list(map(self.ledger.tensor, pieces)) if self.rank == self.root else None
        own = self.ledger.output(pieces[self.rank])
        return self.one_of(
            lambda: self.pg.scatter(own, inputs, self.root),
            lambda: self.pg.scatter([own], [inputs] if inputs else [], opts),
        )

    def traded(self, shapes):
        sent = [self.data(shapes[self.rank][peer], self.rank, peer) for peer in self.ranks]
        return [self.data(shapes[peer][self.rank], peer, self.rank) for peer in self.ranks], sent

    def alltoall(self):
        got, sent = self.traded([self.shapes() for _ in self.ranks])
        outputs, inputs = list(map(self.ledger.output, got)), list(map(self.ledger.tensor, sent))
        return self.one_of(
            lambda: self.pg.alltoall(outputs, inputs),
            lambda: self.pg.alltoall(outputs, inputs, options("AllToAll")),
        )

    def alltoall_tensor(self):
        row, even = self.shape(), self.rng.random() < 0.3
        got, sent = self.traded(
            [[(1 if even else self.rng.randrange(3), *row) for _ in self.ranks] for _ in self.ranks]
        )
        tensors = self.ledger.output(torch.cat(got)), self.ledger.tensor(torch.cat(sent))
        splits = [[] if even else list(map(len, side)) for side in (got, sent)]
        return self.one_of(
            lambda: self.pg.alltoall(*tensors, *(side or None for side in splits)),
            lambda: self.pg.alltoall_base(*tensors, *splits, options("AllToAll")),
        )

    def send_and_recv(self):
        pg, works = self.pg, [self.pg.barrier(options("Barrier"))]
        self.ledger.tensor(self.data((1,)))
        for index in range(3 * (len(self.ranks) - 1)):
            (src, dst), shape = self.rng.sample(self.ranks, 2), self.shape()
            tag, wrap = self.rng.randrange(2), self.own.choice([lambda t: t, lambda t: [t]])
            if self.rank == src:
                works.append(pg.send(wrap(self.ledger.tensor(self.data(shape, index))), dst, tag))
            if self.rank == dst:
                works.append(pg.recv(wrap(self.ledger.output(self.data(shape, index))), src, tag))
        return works


CALLS = [
    *[Case.allreduce] * 3,
    *(Case.broadcast, Case.reduce, Case.gather, Case.scatter, Case.send_and_recv),
    *(Case.allgather, Case.allgather_into_tensor, Case.allgather_coalesced),
    *(Case.reduce_scatter, Case.reduce_scatter_tensor, Case.reduce_scatter_coalesced),
    *(Case.alltoall, Case.alltoall_tensor),
]


def random_calls(store, rank, size, on_tcp, seeds):
    with group(store, rank, size, options={"transport": "tcp" if rank in on_tcp else "auto"}) as pg:
        pg.alltoall(torch.empty(size), torch.zeros(size)).wait()  # Opens every link.
        assert len(shared_segments()) == (0 if rank in on_tcp else size - len(on_tcp) - 1)
        for start in seeds[::4]:
            cases = [Case(pg, seed, len(on_tcp) in (0, size)) for seed in range(start, start + 4)]
            works = [CALLS[case.seed % len(CALLS)](case) for case in cases]
            for case, issued in zip(cases[::-1], works[::-1], strict=True):
                for work in issued if isinstance(issued, list) else [issued]:
                    work.wait()
                case.ledger.check(f"{CALLS[case.seed % len(CALLS)].__name__}, seed {case.seed}")


LINKS = {"shm": lambda size: [], "tcp": range, "mixed": lambda size: range(1, size, 3)}
GROUPS = [(1, "shm"), (2, "shm"), (2, "tcp"), *itertools.product(range(3, 9), LINKS)]


@pytest.mark.parametrize(
    "rounds", [24, pytest.param(400, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
@pytest.mark.parametrize(("size", "links"), GROUPS)
def test_random_calls_match_one_process(size, links, rounds):
    first = 100_000 * GROUPS.index((size, links))
    seeds = range(first, first + rounds // size * len(CALLS))
    launch(random_calls, size, args=(LINKS[links](size), seeds), timeout=100 + rounds)


def every_dtype_and_op(pg):
    ledger, layouts = Ledger(None), itertools.cycle(LAYOUTS[pg.rank() :])
    for dtype, op in itertools.product(DTYPES, OPS):
        if op not in ops_of(dtype):
            with fails(pgsdk.UsageError, op, str(dtype).removeprefix("torch.")):
                pg.allreduce(values((2,), dtype, 0), op)
            continue
        for shape in [(), (2, 0), (2, 3, 5, 7), (3, 6000 // dtype.itemsize + 1)]:
            terms = [values(shape, dtype, rank) for rank in range(pg.size())]
            tensor = ledger.tensor(terms[pg.rank()], reduced(terms, op), next(layouts))
            pg.allreduce(tensor, op).wait()
            ledger.check(op)


def test_each_dtype_reduces_where_torch_defines_the_op(transport):
    run(every_dtype_and_op, 3)


def opaque_dtypes(pg):
    for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bits16, torch.uint4):
        raw = torch.full((8,), pg.rank() + 1, dtype=torch.uint8)
        pg.broadcast(raw.view(dtype), 1).wait()
        assert raw.tolist() == [2] * 8
        with fails(pgsdk.UsageError, "not defined"):
            pg.allreduce(raw.view(dtype))


def test_dtypes_with_no_arithmetic_still_move(transport):
    run(opaque_dtypes, 2)


def in_place(pg):
    rank, size = pg.rank(), pg.size()
    for count in (3, 100_001):
        whole = [values((size, count), torch.float32, r) for r in range(size)]
        wide = whole[rank].clone()
        pg.reduce_scatter(wide[rank], wide).wait()
        assert torch.equal(wide[rank], reduced(whole, "sum")[rank])
        pg.allgather(wide, wide[rank]).wait()
        assert torch.equal(wide, reduced(whole, "sum"))


def test_a_rank_s_own_share_may_be_a_view_of_the_wide_tensor(transport):
    run(in_place, 3)


def special_tensors(pg):
    for call in (pg.allreduce, lambda tensor: pg.allreduce([tensor], options("Allreduce"))):
        weight = torch.nn.Parameter(torch.ones(3))
        with torch.inference_mode():
            inferred = torch.ones(3)
            call(inferred).wait()
        call(inferred).wait()
        call(weight).wait()
        assert (weight.tolist(), inferred.tolist()) == ([2] * 3, [4] * 3)
        assert weight.is_leaf and weight.requires_grad
    output = torch.zeros(2, 3, dtype=torch.cfloat)
    pg.allgather(output, torch.tensor(1j).expand(3).conj()).wait()
    assert output.eq(-1j).all()
    tensor = torch.tensor(float(pg.rank()))
    pg.allreduce(tensor, " MAX\n").wait()
    assert tensor == 1


def test_parameters_inference_tensors_lazy_views_and_padded_op_names(transport):
    run(special_tensors, 2)


def past_two_gib(pg):
    period = (torch.arange(251 << 12) % 251 % 100).byte()
    tensor = period.repeat((1 << 31) // len(period) + 2)

    def holds(expected):
        rows = tensor.view(torch.int64).view(-1, len(period) // 8)
        return all(torch.equal(row, expected.view(torch.int64)) for row in rows)

    pg.allreduce(tensor).wait()
    assert holds(2 * period)
    pg.broadcast(tensor.mul_(pg.rank()), 1).wait()
    assert holds(2 * period)
    (pg.send(tensor, 0) if pg.rank() else pg.recv(tensor.zero_(), 1)).wait()
    assert holds(2 * period)


@pytest.mark.slow
def test_a_tensor_past_two_gib(transport):
    run(past_two_gib, 2, timeout=170)
