"""Checks two ranks over each transport. Its last line is what a rank finds its system to be."""

import ctypes
import errno
import json
import os
import platform
import re
import tempfile
from pathlib import Path

import pytest
import torch
from support.training import alone, assert_close, seeded, sgd, trained, wrapped

import pgsdk
from pgsdk import _build
from pgsdk._rendezvous import cores

# Twice what a container's /dev/shm holds.
LARGE = (128 << 20) // 4
SIGNATURE = rb"(?:GCC: \([^)]*\)|clang version) [0-9.]+"
DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8


def exercise(pg, transport):
    rank = pg.rank()
    for dtype in DTYPES:
        terms = [(20 * seeded(100_003, seed=seed)).to(dtype) for seed in range(2)]
        for op, combine in ("sum", torch.add), ("product", torch.mul), ("max", torch.maximum):
            assert pg.allreduce(terms[rank].clone(), op).result()[0].equal(combine(*terms))

    for tensor in torch.empty(LARGE), pg.empty(LARGE):
        pg.allreduce(tensor.fill_(rank + 1)).wait()
        assert tensor.eq(3).all()
        # Where it is allowed, these two read the peer's memory with process_vm_readv.
        pg.allgather(tensor, torch.full([LARGE // 2], float(rank))).wait()
        assert tensor.view(2, -1).eq(torch.tensor([[0], [1]])).all()
        pg.sendrecv(torch.full([LARGE], float(rank)), 1 - rank, tensor, 1 - rank).wait()
        assert tensor.eq(1 - rank).all()
    assert ("memfd:pgsdk " in Path("/proc/self/maps").read_text()) == (transport == "auto")

    # These pass objects, futures and exceptions between our compiler's code and torch's.
    assert pg.allgather_object({"rank": rank}).result() == [{"rank": 0}, {"rank": 1}]
    assert pg.allreduce(torch.ones(1)).get_future().then(lambda done: done.value()[0]).wait() == 2
    assert_close(trained(pg, wrapped(pg), 3), alone(3, sgd))
    with pytest.raises(pgsdk.MismatchError, match="dtypes"):
        pg.allreduce(torch.ones(4, dtype=DTYPES[rank])).wait()
    return system()


def system():
    libc = ctypes.CDLL(None, use_errno=True)
    libc.gnu_get_libc_version.restype = ctypes.c_char_p
    zero = ctypes.c_long(0)
    refused = libc.process_vm_readv(os.getpid(), None, zero, None, zero, zero) < 0
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    shm = os.statvfs("/dev/shm")
    return {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "glibc": libc.gnu_get_libc_version().decode(),
        "compilers": compilers_of(_build.built_extension()),
        "user": os.geteuid(),
        "capabilities": int(status["CapEff"], 16),
        "writing at home": errno.errorcode.get(error_of_writing(Path.home())),
        "process_vm_readv": errno.errorcode[ctypes.get_errno()] if refused else None,
        "shm bytes": shm.f_blocks * shm.f_frsize,
        "quota": cores._quota(),
    }


def compilers_of(library):
    """Each compiler signs what it makes."""
    return sorted({match.decode() for match in re.findall(SIGNATURE, library.read_bytes())})


def error_of_writing(folder):
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.errno
    return None


if __name__ == "__main__":
    for transport in "auto", "tcp":
        options = {"transport": transport, "host": "127.0.0.1"}
        found, _ = pgsdk.testing.run(exercise, 2, args=[transport], timeout=600, options=options)
    print(json.dumps(found))
