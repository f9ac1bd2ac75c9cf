"""Deals a dataset out to workers that come and go."""

import itertools
import weakref
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Sampler

from pgsdk._common.errors import UsageError
from pgsdk._settings import checked_integer


class _Step(Protocol):
    number: int
    rank: int
    size: int


class _Position(NamedTuple):
    number: int
    rank: int
    size: int


class ElasticSampler(Sampler[list[int]]):
    """A `batch_sampler` for `DataLoader`, with which each sample counts once in each epoch.

    A step's samples depend on its number alone, and its workers share them. `batch_size` is for all
    workers together, and is a maximum: the steps of an epoch differ by one sample at most, so that
    none is left with too few. `len(sampler)` is the steps in an epoch. Take each step's batch with
    `step.batch(loader)`. All workers must make their samplers alike.
    """

    def __init__(
        self, dataset: Sized, batch_size: int, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        if not isinstance(dataset, Sized) or len(dataset) == 0:
            raise UsageError("dataset must have a length, and at least one sample.")
        if checked_integer("batch_size", batch_size) < 1:
            raise UsageError(f"batch_size is {batch_size}, but must be at least 1.")
        self._samples, self._steps = len(dataset), -(-len(dataset) // int(batch_size))
        self._seed = checked_integer("seed", seed) if shuffle else None
        self._shuffled = -1, torch.empty(0)  # The latest epoch, and its order.
        self._start: _Position | None = None

    def __len__(self) -> int:
        return self._steps

    def indices(self, number: int) -> list[int]:
        """The samples of the step with that number, for all workers together."""
        epoch, places = number // self._steps, self._places(number)
        if self._seed is None:
            return list(places)
        if self._shuffled[0] != epoch:
            generator = torch.Generator().manual_seed((self._seed + epoch) % 2**63)
            self._shuffled = epoch, torch.randperm(self._samples, generator=generator, device="cpu")
        return self._shuffled[1][places.start : places.stop].tolist()

    def weight(self, step: _Step) -> float:
        """What to multiply this worker's mean loss by, if gradients are averaged over the workers.

        All samples then count equally, although the workers' shares may differ by one.
        """
        places = self._places(step.number)
        return len(places[step.rank :: step.size]) * step.size / len(places)

    def __iter__(self) -> Iterator[list[int]]:
        if self._start is None:
            raise UsageError(
                "A loop over this loader would not follow the job's steps. Call "
                "step.batch(loader) in each step instead."
            )
        first, rank, size = self._start
        return (self.indices(number)[rank::size] for number in itertools.count(first))

    def __repr__(self) -> str:
        order = "in order" if self._seed is None else f"seed {self._seed}"
        return f"<pgsdk.ElasticSampler, {self._samples} samples in {self._steps} steps, {order}>"

    def _places(self, number: int) -> range:
        turn = number % self._steps
        return range(*(self._samples * each // self._steps for each in (turn, turn + 1)))

    def _load_from(self, start: _Position, loader: DataLoader[Any]) -> Iterator[Any]:
        if start.size > (fewest := self._samples // self._steps):
            raise UsageError(
                f"a step has as few as {fewest} samples, which leaves some of the {start.size} "
                "workers with none. Raise batch_size, or lower max_size."
            )
        try:
            self._start = start
            return iter(loader)
        finally:
            self._start = None


class Batches:
    """Keeps each loader's iterator, which loads ahead, for as long as the steps come in order."""

    def __init__(self) -> None:
        self._ahead = weakref.WeakKeyDictionary[DataLoader[Any], tuple[_Position, Iterator[Any]]]()
        self.samplers: set[str] = set()  # Those of the latest step, for the workers to compare.

    def take(self, loader: DataLoader[Any], step: _Step) -> Any:
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, ElasticSampler) or not loader.in_order:
            raise UsageError(
                "batch takes a DataLoader(dataset, batch_sampler=pgsdk.ElasticSampler(...)), "
                "which must not have in_order=False."
            )
        self.samplers.add(repr(sampler))
        position = _Position(step.number, step.rank, step.size)
        expected, batches = self._ahead.pop(loader, (None, iter(())))
        if expected != position:
            del batches  # Its workers end before the new ones start.
            batches = sampler._load_from(position, loader)
        batch = next(batches)
        self._ahead[loader] = position._replace(number=step.number + 1), batches
        return batch

    def close(self) -> None:
        self._ahead.clear()
