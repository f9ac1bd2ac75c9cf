"""Runs another program, unedited, inside the scope of the launcher's group."""

import runpy
import sys

import torch.distributed as dist

import pgsdk

del sys.argv[0]
with pgsdk.ProcessGroup.from_env() as pg:
    with pg.scope():
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert not dist.is_initialized(), "the program made a default group of its own"
    pg.barrier().wait()
