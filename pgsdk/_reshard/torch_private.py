"""The internals of DTensor that say which part of the whole a rank holds."""

from typing import Any, NamedTuple


class Sharding(NamedTuple):
    """One cut of a dimension: it is chunked `groups` ways, and each of those `chunks` ways, of
    which this rank keeps the one at `position`. Only a strided shard has several groups."""

    dimension: int
    groups: int
    chunks: int
    position: int


def shardings_of(dtensor: Any) -> tuple[Sharding, ...] | None:
    """The cuts that give this rank's part, in order, or None if it is not in the mesh.

    torch's own helper reports a strided shard as one box, even where it is several. It also asks
    the mesh, which refuses once its group has changed members, though the shards are still good.
    """
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    spec = dtensor._spec
    if (coordinate := spec.mesh._coordinate_on_dim) is None:
        return None
    order = [axis for entry in spec.shard_order or () for axis in entry.mesh_dims]
    return tuple(
        Sharding(
            placement.dim,
            int(placement.split_factor) if isinstance(placement, _StridedShard) else 1,
            spec.mesh.size(axis),
            coordinate[axis],
        )
        for axis in order or range(len(spec.placements))
        if isinstance(placement := spec.placements[axis], Shard | _StridedShard)
    )


def local_tensor_of(dtensor: Any) -> Any:
    """Unlike `to_local`, it involves no autograd, and waits for a redistribution under way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    local = dtensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local
