"""A pipeline stage remembers which rank holds each stage, so it ends with its membership."""

from typing import Any

from pgsdk._torch_compat.adapter import disable, find_adapter
from pgsdk._torch_compat.scopes import scoped
from pgsdk._torch_compat.torch_private import groups, meshes


def track(stage: Any) -> None:
    if hasattr(stage, "group"):  # Not every constructor that asks is a stage's.
        adapter = find_adapter(stage.group or scoped() or groups.torch_default_group())
        if adapter is not None:
            adapter.track(stage, _outdate)


def _outdate(stage: object) -> None:
    disable(stage, meshes.STAGE_METHODS, "pipeline stage")
