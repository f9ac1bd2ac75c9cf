"""What every backend must do, as tests that pytest collects from a subclass."""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import pgsdk
from pgsdk._common.errors import AbortedError, MismatchError, UsageError
from pgsdk.testing._asserts import equal, raises
from pgsdk.testing._ranks import launch

# This is far longer than a healthy call takes, even on a busy machine.
_TIMEOUT = 60.0
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def _values(seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small whole numbers, so that a reduction is exact in any order and any dtype."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 4, shape, generator=generator).to(dtype)


def _reduced(terms: Sequence[Tensor], op: str) -> Tensor:
    result = functools.reduce(_COMBINE[op], terms)
    return result / len(terms) if op == "avg" else result


def _same(got: Tensor, expected: Tensor, what: object) -> None:
    got = got.cpu()
    equal((what, got.dtype, got.shape), (what, expected.dtype, expected.shape))
    # Only an average is ever rounded.
    close = torch.equal(got, expected) or (
        got.is_floating_point() and got.allclose(expected, rtol=2 * torch.finfo(got.dtype).eps)
    )
    assert close, f"{what}: got {got}, expected {expected}"


class BackendConformance:
    """Subclass this as `Test...` in a pytest file, and set `backend`. The ranks are threads."""

    #: A name or a factory. Wrap a plain function in `staticmethod`.
    backend: Any = None
    #: The device type that it is for.
    device = "cpu"
    #: The groups' options, such as `{"backend": {...}}`.
    options: Mapping[str, object] = {}
    #: The sizes of the groups that are tried.
    sizes: Sequence[int] = (1, 3)
    #: Operations that it can neither do nor compose, such as "send". They must be refused by name.
    lacks: Sequence[str] = ()
    #: The number of elements in the large tensor.
    large = 1 << 20

    def device_of(self, rank: int) -> torch.device:
        """Override it if each rank needs a device of its own."""
        return torch.device(self.device)

    def _group(self, store: pgsdk.Store, rank: int, size: int) -> "pgsdk.ProcessGroup":
        backend, options = {self.device: self.backend}, {"check": True, **self.options}
        return pgsdk.ProcessGroup(
            store, rank, size, backend=backend, timeout=_TIMEOUT, options=options
        )

    def _each_rank(self, body: Callable[..., None], needs: str = "", smallest: int = 1) -> None:
        """Calls `body(pg, put)`, where `put` copies a tensor to the rank's device."""

        def main(store: pgsdk.Store, rank: int, size: int) -> None:
            with self._group(store, rank, size) as pg:

                def put(tensor: Tensor) -> Tensor:
                    return tensor.to(self.device_of(rank), copy=True)

                if size > 1 and needs in self.lacks:
                    with raises(UsageError, "has no " + needs):
                        body(pg, put)
                    equal(pg.errored(), None)
                else:
                    body(pg, put)
                pg.agree(True).wait()

        for size in self.sizes:
            if size >= smallest:
                launch(main, size, threads=True, timeout=2 * _TIMEOUT)

    def _reductions(self) -> Iterator[tuple[torch.dtype, str]]:
        for dtype in _FLOATS:
            yield from ((dtype, op) for op in ("sum", "avg", "product", "min", "max"))
        for dtype in _INTEGERS:
            yield from ((dtype, op) for op in _COMBINE if op != "avg")
        yield torch.complex64, "sum"

    def test_allreduce_with_every_op_and_dtype(self) -> None:
        def body(pg: Any, put: Any) -> None:
            for dtype, op in self._reductions():
                terms = [_values(rank, 13, dtype=dtype) for rank in range(pg.size())]
                tensor = put(terms[pg.rank()])
                pg.allreduce(tensor, op).wait()
                _same(tensor, _reduced(terms, op), (dtype, op))

        self._each_rank(body, "allreduce")

    def test_allreduce_of_any_size_and_layout(self) -> None:
        def body(pg: Any, put: Any) -> None:
            def total(*shape: int) -> Tensor:
                return _reduced([_values(rank, *shape) for rank in range(pg.size())], "sum")

            shapes = [(), (0,), (1,), (2,), (4, 0, 2), (self.large + 1,)]
            tensors = [put(_values(pg.rank(), *shape)) for shape in shapes]
            for work in [pg.allreduce(tensor) for tensor in tensors]:
                work.wait()
            for shape, tensor in zip(shapes, tensors, strict=True):
                _same(tensor, total(*shape), shape)
            whole, expected = put(_values(pg.rank(), 6, 8)), _values(pg.rank(), 6, 8)
            counts = put(torch.ones(3, dtype=torch.int64))
            pg.allreduce([whole.t()[1::2], counts]).wait()
            expected[:, 1::2] = total(6, 8)[:, 1::2]
            _same(whole, expected, "a strided view")
            _same(counts, torch.full((3,), pg.size()), "a second dtype in the list")

        self._each_rank(body, "allreduce")

    def test_operations_on_one_tensor_run_in_order_and_complete_their_futures(self) -> None:
        def body(pg: Any, put: Any) -> None:
            tensor = put(torch.ones(5, dtype=torch.int64))
            works = [pg.allreduce(tensor) for _ in range(8)]
            (result,) = works[-1].get_future().wait()
            works[-1].wait()
            _same(result, torch.full((5,), pg.size() ** 8), "eight sums")
            pg.barrier().wait()
            equal([work.is_completed() for work in works], [True] * 8)

        self._each_rank(body, "allreduce")

    def test_broadcast(self) -> None:
        def body(pg: Any, put: Any) -> None:
            for root in range(pg.size()):
                for dtype, length in ((torch.int16, 7), (torch.float32, self.large)):
                    tensor = put(_values(pg.rank(), length, dtype=dtype))
                    pg.broadcast(tensor, root).wait()
                    _same(tensor, _values(root, length, dtype=dtype), (root, dtype))

        self._each_rank(body, "broadcast")

    def test_reduce_changes_only_the_root(self) -> None:
        def body(pg: Any, put: Any) -> None:
            terms = [_values(rank, 9) for rank in range(pg.size())]
            for root in range(pg.size()):
                for op in ("sum", "avg", "max"):
                    tensor = put(terms[pg.rank()])
                    pg.reduce(tensor, root, op).wait()
                    expected = _reduced(terms, op) if pg.rank() == root else terms[pg.rank()]
                    _same(tensor, expected, (root, op))

        self._each_rank(body, "reduce")

    def test_allgather(self) -> None:
        def body(pg: Any, put: Any) -> None:
            even = [_values(rank, 2, 3) for rank in range(pg.size())]
            output = put(torch.zeros(2 * pg.size(), 3))
            pg.allgather(output, put(even[pg.rank()])).wait()
            _same(output, torch.cat(even), "one tensor")
            uneven = [_values(rank, 3 * rank) for rank in range(pg.size())]
            outputs = [put(torch.full_like(each, -1)) for each in uneven]
            pg.allgather(outputs, put(uneven[pg.rank()])).wait()
            _same(torch.cat([each.cpu() for each in outputs]), torch.cat(uneven), "an uneven list")

        self._each_rank(body, "allgather")

    def test_reduce_scatter(self) -> None:
        def body(pg: Any, put: Any) -> None:
            me, ranks = pg.rank(), range(pg.size())
            terms = [_values(rank, pg.size(), 5) for rank in ranks]
            for op in ("sum", "avg", "min"):
                output, input = put(torch.zeros(5)), put(terms[me])
                pg.reduce_scatter(output, input, op).wait()
                _same(output, _reduced(terms, op)[me], op)
                _same(input, terms[me], "the input")
            output = put(torch.zeros(2 * me))
            pg.reduce_scatter(output, [put(_values(me, 2 * rank)) for rank in ranks]).wait()
            _same(output, _reduced([_values(rank, 2 * me) for rank in ranks], "sum"), "uneven")

        self._each_rank(body, "reduce_scatter")

    def test_gather(self) -> None:
        def body(pg: Any, put: Any) -> None:
            shards = [_values(rank, 1 + 2 * rank) for rank in range(pg.size())]
            for root in range(pg.size()):
                outputs = [put(torch.full_like(each, -1)) for each in shards]
                wide = outputs if pg.rank() == root else None
                pg.gather(wide, put(shards[pg.rank()]), root).wait()
                for got, expected in zip(wide or (), shards, strict=False):
                    _same(got, expected, root)

        self._each_rank(body, "gather")

    def test_scatter(self) -> None:
        def body(pg: Any, put: Any) -> None:
            shards = [_values(rank, 1 + 2 * rank) for rank in range(pg.size())]
            for root in range(pg.size()):
                output = put(torch.full_like(shards[pg.rank()], -1))
                pg.scatter(
                    output, list(map(put, shards)) if pg.rank() == root else None, root
                ).wait()
                _same(output, shards[pg.rank()], root)

        self._each_rank(body, "scatter")

    def test_alltoall(self) -> None:
        def body(pg: Any, put: Any) -> None:
            me, ranks = pg.rank(), range(pg.size())
            sent = [_values(10 * me + to, me + 2 * to, 2) for to in ranks]
            expected = [_values(10 * rank + me, rank + 2 * me, 2) for rank in ranks]
            outputs = [put(torch.full_like(each, -1)) for each in expected]
            pg.alltoall(outputs, list(map(put, sent))).wait()
            _same(torch.cat([each.cpu() for each in outputs]), torch.cat(expected), "lists")
            output = put(torch.full_like(torch.cat(expected), -1))
            splits = [list(map(len, side)) for side in (expected, sent)]
            pg.alltoall(output, put(torch.cat(sent)), *splits).wait()
            _same(output, torch.cat(expected), "splits")

        self._each_rank(body, "alltoall")

    def test_sends_are_matched_by_peer_and_tag(self) -> None:
        def body(pg: Any, put: Any) -> None:
            me, lengths = pg.rank(), (self.large, 0, 3)
            after, before = (me + 1) % pg.size(), (me - 1) % pg.size()
            works = [pg.send(put(_values(me, n)), after, tag) for tag, n in enumerate(lengths)]
            for tag, length in reversed(list(enumerate(lengths))):
                tensor = put(torch.full((length,), -1.0))
                work = pg.recv(tensor, None if tag else before, tag)
                work.wait()
                _same(tensor, _values(before, length), tag)
                equal(work.source_rank(), before)
            for work in works:
                work.wait()

        def refused(pg: Any, put: Any) -> None:
            send = pg.send(put(torch.ones(1)), (pg.rank() + 1) % pg.size())
            with raises(UsageError, "has no recv"):
                pg.recv(put(torch.ones(1))).wait()
            send.wait()

        self._each_rank(refused if "send" in self.lacks else body, "send", smallest=2)

    def test_a_mismatch_is_an_error_and_writes_nothing(self) -> None:
        def body(pg: Any, put: Any) -> None:
            tensor = put(torch.ones(4 + pg.rank()))
            with raises(MismatchError, "allreduce"):
                pg.allreduce(tensor).wait()
            _same(tensor, torch.ones(4 + pg.rank()), "the output")

        self._each_rank(body, smallest=2)

    def test_it_goes_on_after_abort_shrink_and_reconfigure_and_leaves_no_keys(self) -> None:
        if "allreduce" in self.lacks:
            return self.test_allreduce_with_every_op_and_dtype()
        size, store = max(3, *self.sizes), pgsdk.MemoryStore()
        all_summed = threading.Barrier(size, timeout=_TIMEOUT)

        def count(pg: Any, rank: int) -> None:
            tensor = torch.ones(3).to(self.device_of(rank))
            pg.allreduce(tensor).wait(_TIMEOUT)
            _same(tensor, torch.full((3,), float(pg.size())), f"{pg.size()} ranks")

        def main(_: object, rank: int, size: int) -> None:
            with self._group(store.prefix("first"), rank, size) as pg:
                count(pg, rank)
                all_summed.wait()
                if rank == 0:
                    pg.abort()
                    return
                with raises(AbortedError, "rank 0"):
                    count(pg, rank)
                pg.shrink()
                count(pg, rank)
                pg.agree(True).wait()
                pg.reconfigure(store.prefix("second"), size - 1 - rank, size - 1)
                count(pg, rank)

        launch(main, size, threads=True, timeout=2 * _TIMEOUT)
        deadline = time.monotonic() + _TIMEOUT
        while store.list_keys() and time.monotonic() < deadline:
            time.sleep(0.01)
        equal(store.list_keys(), [])
