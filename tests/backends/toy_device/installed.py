"""Makes "toy" torch's accelerator, and has it take CUDA's place as the device of pgsdk's "nccl"."""

import importlib.util
import os
import threading
import types

import torch
import torch.distributed as dist

from pgsdk._backends import specs
from toy_device.build import built

_spec = importlib.util.spec_from_file_location("_toy_device", built())
toy = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(toy)

_CYCLES_A_SECOND = 1e9


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


_module = types.ModuleType("toy")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: int(os.environ.get("TOY_DEVICES", 4)),
    current_device=_index,
    set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
    synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
    current_stream=lambda device=None: torch.accelerator.current_stream(_index(device)),
    memory_allocated=lambda device=None: toy.memory_allocated(_index(device)),
    Stream=torch.Stream,
    Event=torch.Event,
    stream=lambda stream: stream,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.empty(0, dtype=torch.uint8),
    set_rng_state=lambda state, device=None: None,
    _is_in_bad_fork=lambda: False,
    _sleep=lambda cycles: toy.sleep(cycles / _CYCLES_A_SECOND),
)
torch.utils.rename_privateuse1_backend("toy")
torch._register_device_module("toy", _module)
torch._C._toy_hasPrimaryContext = toy.has_context


def _nccl(store, rank, size, options):
    return toy.Nccl(store, rank, size, options.config.blocking != 0)


_nccl.Options = lambda: types.SimpleNamespace(config=types.SimpleNamespace(blocking=1))
dist.ProcessGroupNCCL, dist.is_nccl_available = _nccl, lambda: True

specs._CUDA_DEFAULT = _TOY_NCCL = specs.BackendSpec("toy", "nccl")
_real_spec = specs._spec
specs._spec = lambda *given: _TOY_NCCL if given == ("toy", "nccl") else _real_spec(*given)


def hold_stream(device):
    """Nothing that is queued after this runs until the event is set."""
    released = threading.Event()
    toy.launch(device, lambda: released.wait(60))
    return released
