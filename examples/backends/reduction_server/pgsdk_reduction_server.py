"""A pgsdk backend whose allreduce goes through reduction servers.

Each rank sends a slice of its tensor to each server, which reduces the ranks' slices and sends the
result back. So a rank sends its tensor once, where a ring sends it almost twice. Here the servers
are threads of the first `options["backend"]["servers"]` ranks. It has no other operation.

It trusts its network: nothing here is authenticated.
"""

import contextlib
import functools
import socket
import struct
import threading
from collections.abc import Callable

import torch
from torch import Tensor

import pgsdk

COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
RANK = struct.Struct("<I")
REQUEST = struct.Struct("<32p8pQ")  # dtype, op, elements


def memory_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def read_into(peer: socket.socket, memory: memoryview) -> memoryview:
    done = 0
    while done < len(memory):
        if not (count := peer.recv_into(memory[done:])):
            raise ConnectionError("the other end closed the connection")
        done += count
    return memory


def read(peer: socket.socket, form: struct.Struct) -> bytes:
    return bytes(read_into(peer, memoryview(bytearray(form.size))))


def reduce_once(ranks: list[socket.socket]) -> None:
    terms = []
    for rank in ranks:
        dtype, op, count = REQUEST.unpack(read(rank, REQUEST))
        terms.append(torch.empty(count, dtype=DTYPES[dtype.decode()]))
        read_into(rank, memory_of(terms[-1]))
    narrow = terms[0].is_floating_point() and terms[0].element_size() < 4
    result = functools.reduce(COMBINE[op.decode()], (t.float() if narrow else t for t in terms))
    if op == b"avg":
        result = result / len(ranks)
    for rank in ranks:
        rank.sendall(memory_of(result.to(terms[0].dtype)))


def serve(listener: socket.socket, size: int) -> None:
    """Runs until a rank hangs up."""
    with listener, contextlib.ExitStack() as connections, contextlib.suppress(OSError):
        ranks: dict[int, socket.socket] = {}
        while len(ranks) < size:
            connection = connections.enter_context(listener.accept()[0])
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ranks[RANK.unpack(read(connection, RANK))[0]] = connection
        while True:
            reduce_once([ranks[rank] for rank in range(size)])


class ReductionServer(pgsdk.Backend):
    def __init__(self, context: pgsdk.BackendContext) -> None:
        super().__init__(context)
        count = min(context.options.get("servers", 1), self.size)
        self.thread = None
        if self.rank < count:
            family = socket.AF_INET6 if ":" in context.host else socket.AF_INET
            listener = socket.create_server((context.host, 0), family=family, backlog=self.size)
            listener.settimeout(context.timeout)
            self.store.set(f"server {self.rank}", f"{context.host} {listener.getsockname()[1]}")
            self.thread = threading.Thread(target=serve, args=(listener, self.size), daemon=True)
            self.thread.start()
        self.servers = [self.connect(index) for index in range(count)]

    def connect(self, index: int) -> socket.socket:
        host, port = self.store.get(f"server {index}").decode().split()
        server = socket.create_connection((host, int(port)))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.sendall(RANK.pack(self.rank))
        return server

    def allreduce(self, tensor: Tensor, op: str) -> None:
        slices = list(zip(self.servers, tensor.tensor_split(len(self.servers)), strict=True))
        for server, part in slices:
            server.sendall(REQUEST.pack(str(part.dtype).encode(), op.encode(), len(part)))
            server.sendall(memory_of(part))
        for server, part in slices:
            read_into(server, memory_of(part))

    def abort(self) -> None:
        for server in self.servers:
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for server in self.servers:
            server.close()
        if self.thread is not None:  # It may still be sending other ranks their last result.
            self.thread.join()
