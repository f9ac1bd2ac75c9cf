"""A pipeline stage remembers which rank holds each stage, so it ends with its membership."""

from typing import Any

from pgsdk._common import torch_private as private
from pgsdk._torch_compat.bridge import bridge_of, disable
from pgsdk._torch_compat.scopes import scoped


def follow(stage: Any) -> None:
    if hasattr(stage, "group"):  # Not every constructor that asks is a stage's.
        bridge = bridge_of(stage.group or scoped() or private.torch_default_group())
        if bridge is not None:
            bridge.follow(stage, _outdate)


def _outdate(stage: object) -> None:
    disable(stage, private.STAGE_METHODS, "pipeline stage")
