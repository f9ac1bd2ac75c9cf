"""Two more allreduces, which run only when asked for: DeepSpeed's and oneCCL's.

Each has to be compiled first. DeepSpeed's is its shared-memory kernel, called as torch's operator.
oneCCL's torch bindings are not on PyPI, so it gets the few lines of C++ below.
"""

import atexit
import ctypes
import importlib
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pgsdk._cli.bench import launchers
from pgsdk._cli.bench.cases import Case
from pgsdk._cli.bench.measure import Call
from pgsdk._common.errors import Error

Allreduce = Callable[[Case], Call]

DTYPES = {"deepspeed": ("float32", "bfloat16", "float16"), "oneccl": ("float32",)}
_BUILD_SECONDS = 900
_ONECCL_LIBRARY = "oneccl.so"
_ONECCL_SOURCE = """
#include <oneapi/ccl.hpp>
static ccl::shared_ptr_class<ccl::kvs> store;
static ccl::communicator* world;
using Address = ccl::kvs::address_type;
extern "C" {
int address_bytes() { ccl::init(); return sizeof(Address); }
void serve(Address* address) { *address = (store = ccl::create_main_kvs())->get_address(); }
void join(const Address* address, int rank, int size) {
  if (!store) store = ccl::create_kvs(*address);
  world = new ccl::communicator(ccl::create_communicator(size, rank, store));
}
void leave() { delete world; }
void allreduce(float* data, size_t count) {
  ccl::allreduce(data, data, count, ccl::reduction::sum, *world).wait();
}
}
"""


def has_deepspeed() -> bool:
    return importlib.util.find_spec("deepspeed") is not None


def build(name: str, folder: Path) -> None:
    """Compiles the library's code before the workers start, so that no deadline runs meanwhile."""
    if name == "deepspeed":
        command = [sys.executable, "-c", f"import {__name__} as peers; peers._load_deepspeed()"]
    else:
        prefix = launchers.PREFIXES["oneccl"]
        command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O2", "-fPIC"]
        command += ["-shared", f"-I{prefix}/include", "-xc++", "-", f"-L{prefix}/lib", "-lccl"]
        command += ["-o", str(folder / _ONECCL_LIBRARY)]
    try:
        done = subprocess.run(
            command, input=_ONECCL_SOURCE, capture_output=True, text=True, timeout=_BUILD_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"cannot build for {name}: {error}") from None
    if done.returncode:
        raise Error(f"cannot build for {name}:\n{done.stderr}".rstrip())


def start(name: str, control: Any, folder: Path) -> Allreduce:
    """Sets the library up. All ranks of `control`, a Gloo group, must call this."""
    return (_start_deepspeed if name == "deepspeed" else _start_oneccl)(control, folder)


def _load_deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
    return builders.ShareMemCommBuilder().load(verbose=False)


def _start_deepspeed(control: Any, folder: Path) -> Allreduce:
    # DeepSpeed uses the address only to name its shared-memory files.
    os.environ.update(LOCAL_SIZE=str(control.size()), MASTER_ADDR=folder.name)
    _load_deepspeed().initialize(control.size(), control.rank())
    # torch's operators are not in its type stubs.
    operators: Any = torch.ops
    allreduce = operators.deepspeed.inference_all_reduce_.default

    def bind(case: Case) -> Call:
        tensor = case.output
        return lambda: allreduce(tensor)

    return bind


def _start_oneccl(control: Any, folder: Path) -> Allreduce:
    library = ctypes.CDLL(str(folder / _ONECCL_LIBRARY))
    address = torch.zeros(library.address_bytes(), dtype=torch.uint8)
    pointer = ctypes.c_void_p(address.data_ptr())
    if control.rank() == 0:
        library.serve(pointer)
    control.broadcast([address]).wait()
    library.join(pointer, control.rank(), control.size())
    # This ends the MPI that oneCCL has started, whose launcher would take an exit for a crash.
    atexit.register(library.leave)
    allreduce = library.allreduce

    def bind(case: Case) -> Call:
        data, count = ctypes.c_void_p(case.output.data_ptr()), ctypes.c_size_t(len(case.output))
        return lambda: allreduce(data, count)

    return bind
