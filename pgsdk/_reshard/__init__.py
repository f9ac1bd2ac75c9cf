"""Moves a state dict from one layout to another.

`entries` turns a rank's state dicts into named boxes, with `slices` for each kind of tensor.
`catalog` holds what all ranks have and want, `planner` chooses who sends what, and `transfer` moves
it. `protocol` is one call from start to end, which `resharder` runs on a thread, behind a `work`.
"""

from pgsdk._reshard.resharder import Resharder
from pgsdk._reshard.slices import TensorSlice
from pgsdk._reshard.work import ReshardWork

__all__ = ["ReshardWork", "Resharder", "TensorSlice"]
