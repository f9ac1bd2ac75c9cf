"""Backends in Python for the tests. Their ranks are threads, or meet through the store."""

import itertools
import queue
from collections import defaultdict

import torch

import pgsdk


class OverTheStore(pgsdk.Backend):
    """Only send and recv."""

    def __init__(self, context):
        super().__init__(context)
        self.counts = defaultdict(itertools.count)

    def key(self, src, dst):
        return f"{src} to {dst}, number {next(self.counts[src, dst])}"

    def send(self, tensor, dst):
        self.store.set(self.key(self.rank, dst), tensor.view(torch.uint8).numpy().data)

    def recv(self, tensor, src):
        data = bytearray(self.store.get(self.key(src, self.rank)))
        tensor.view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))


class Rendezvous(pgsdk.Backend):
    """Only send and recv, between threads, where a send blocks until it is received."""

    lines = {}  # noqa: RUF012

    def __init__(self, context):
        super().__init__(context)
        self.name = self.store.compare_set("name", "", str(id(self)))
        self.aborted = False

    def line(self, *ends):
        return self.lines.setdefault((self.name, *ends), queue.SimpleQueue())

    def take(self, line):
        while not self.aborted:
            try:
                return line.get(timeout=0.05)
            except queue.Empty:
                pass
        raise RuntimeError("aborted")

    def send(self, tensor, dst):
        taken = queue.SimpleQueue()
        self.line(self.rank, dst).put((tensor, taken))
        self.take(taken)

    def recv(self, tensor, src):
        sent, taken = self.take(self.line(src, self.rank))
        tensor.copy_(sent)
        taken.put(None)

    def abort(self):
        self.aborted = True
