"""One row's tensors, and the values that they must end with."""

from collections.abc import Callable

import torch

from pgsdk._cli.bench.plan import format_size

ROOT = 0
# Inputs repeat with a prime period, so that a chunk which lands in the wrong place shows.
PERIOD = 4093
# Whole numbers up to here are exact in every dtype, so any order of summing gives the same bits.
EXACT_LIMIT = 256
UNWRITTEN = -1

IN_PLACE = ("allreduce", "broadcast", "reduce")
WIDE_INPUT = ("reduce_scatter", "scatter", "alltoall")
WIDE_OUTPUT = ("allgather", "gather", "alltoall")


class WrongResultError(Exception):
    """A library gave values other than the expected ones."""


class Case:
    """The tensors of one operation on one rank. The libraries take turns on the same memory.

    `size` is that of the larger tensor, rounded up to whole elements and equal shards. For an
    operation that works in place, `output` is `input`. A result may be off by `tolerance`.
    """

    def __init__(
        self,
        op: str,
        size: int,
        dtype: torch.dtype,
        rank: int,
        ranks: int,
        *,
        empty: Callable[..., torch.Tensor] = torch.empty,
        tolerance: float = 0,
    ) -> None:
        self.op, self.rank, self.ranks, self._tolerance = op, rank, ranks, tolerance
        self.next, self.previous = (rank + 1) % ranks, (rank - 1) % ranks
        shards = ranks if op in WIDE_INPUT + WIDE_OUTPUT else 1
        self._shard = -(-size // (dtype.itemsize * shards))
        whole = self._shard * shards
        self.bytes = whole * dtype.itemsize
        self.input = empty(whole if op in WIDE_INPUT else self._shard, dtype=dtype)
        self.output = self.input
        if op not in IN_PLACE:
            self.output = empty(whole if op in WIDE_OUTPUT else self._shard, dtype=dtype)
        generator = torch.Generator().manual_seed(0)
        patterns = torch.randint(1, EXACT_LIMIT // ranks + 1, (ranks, PERIOD), generator=generator)
        self._patterns = patterns.to(dtype)
        self._expected = self._expect()

    def fill(self) -> None:
        """Sets the tensors up for one call whose result `check` can judge."""
        if self.output is not self.input:
            self.output.fill_(UNWRITTEN)
        _tile(self.input, self._patterns[self.rank])

    def fill_for_repeats(self) -> None:
        """Sets the tensors up for any number of calls, after `fill`."""
        if self.op in ("allreduce", "reduce"):
            self.input.zero_()  # Anything else, summed in place over and over, overflows.

    def check(self, library: str) -> None:
        if self._expected is None or torch.equal(self.output, self._expected):
            return
        wrong = ~((self.output - self._expected).abs() <= self._tolerance)  # NaN is wrong too.
        if not wrong.any():
            return
        index = int(wrong.byte().argmax())
        raise WrongResultError(
            f"{library} gave a wrong result for {self.op} of {format_size(self.bytes)} on rank "
            f"{self.rank} of {self.ranks}: element {index} is {self.output[index].item()}, "
            f"not {self._expected[index].item()}"
        )

    def _expect(self) -> torch.Tensor | None:
        if self.op == "barrier" or (self.op in ("reduce", "gather") and self.rank != ROOT):
            return None
        if self.op in WIDE_OUTPUT:
            sources = self._patterns
        elif self.op in ("broadcast", "scatter"):
            sources = self._patterns[[ROOT]]
        elif self.op == "sendrecv":
            sources = self._patterns[[self.previous]]
        else:
            sources = self._patterns.sum(0, keepdim=True)
        start = self.rank * self._shard if self.op in WIDE_INPUT else 0
        expected = torch.empty_like(self.output)
        for shard, source in zip(expected.chunk(len(sources)), sources, strict=True):
            _tile(shard, source.roll(-start))
        return expected


def _tile(tensor: torch.Tensor, pattern: torch.Tensor) -> None:
    repeats, rest = divmod(len(tensor), PERIOD)
    tensor[: repeats * PERIOD].view(repeats, PERIOD).copy_(pattern)
    tensor[repeats * PERIOD :].copy_(pattern[:rest])
