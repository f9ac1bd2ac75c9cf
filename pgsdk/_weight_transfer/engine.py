"""The engine in each of vLLM's workers."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check
from vllm.model_executor.model_loader.reload import layerwise, meta

from pgsdk._common.errors import Error, UsageError
from pgsdk._native.objects import dtype_named
from pgsdk._reshard import TensorSlice, boxes
from pgsdk._reshard.boxes import Box
from pgsdk._reshard.slices import Spec, slices_of
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._weight_transfer.reads import boxes_read_by, on_meta
from pgsdk._weight_transfer.torch_private import keeping_tensors
from pgsdk.stores import open_store

_log = logging.getLogger("pgsdk")


@dataclass
class InitInfo:
    store: str  # A URL, with the prefix of the group that the trainers and the workers form.
    rank_offset: int  # The first worker's rank in that group.
    world_size: int
    timeout: float = 300


@dataclass
class UpdateInfo:
    """The checkpoint's tensors, as vLLM's own engines take them."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]

    def specs(self) -> dict[str, Spec]:
        columns = zip(self.names, self.shapes, self.dtype_names, strict=True)
        return {
            name: Spec(tuple(shape), dtype_named(dtype.removeprefix("torch.")))
            for name, shape, dtype in columns
        }


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """A whole update is one call of `update_weights`, so no request can run in the middle of it."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open = contextlib.ExitStack()
        self._group: ProcessGroup | None = None
        self._specs: dict[str, Spec] = {}
        self._boxes: dict[str, list[Box]] = {}  # What this worker reads of each of those.

    def init_transfer_engine(self, info: InitInfo) -> None:
        self.shutdown()
        config = self.parallel_config
        rank = info.rank_offset + config.data_parallel_index * config.world_size + config.rank
        store = self._open.enter_context(open_store(info.store))
        group = ProcessGroup(store, rank, info.world_size, timeout=info.timeout)
        self._group = self._open.enter_context(group)

    def start_weight_update(self) -> None:
        """The model stays as it is until all of the update has arrived."""

    def finish_weight_update(self) -> None:
        """`receive_weights` has done it all."""

    def receive_weights(self, info: UpdateInfo) -> None:
        if self._group is None:
            raise UsageError("Call init_weight_transfer_engine before update_weights.")
        try:
            target = self._room_for(info.specs())
        except BaseException:
            self._group.abort()  # The trainers would wait for this worker.
            raise
        try:
            self._group.reshard(None, target, atomic=True).wait()
        except Error as error:
            # The trainers get the same error. If several workers raised it, vLLM would read only
            # the first one's reply, and take the others for the replies to its next call.
            return _log.error("The update failed, and the model keeps its weights: %s", error)
        layerwise.initialize_layerwise_reload(self.model)
        self._load(self._checkpoint(target))
        layerwise.finalize_layerwise_reload(self.model, self.model_config)
        self._pack_tied_heads()

    def shutdown(self) -> None:
        self._group = None
        self._open.close()

    def _load(self, weights: Any) -> None:
        with disable_mtp_completeness_check():
            self.model.load_weights(weights)

    def _pack_tied_heads(self) -> None:
        """On the CPU, a head multiplies by a packed copy of its weight. vLLM renews that only for a
        layer that it has loaded, so one that is tied to the embedding would keep the old copy."""
        owners: dict[int, object] = {}
        for layer in self.model.modules():
            packed = isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "cpu_linear")
            if packed and owners.setdefault(layer.weight.data_ptr(), layer) is not layer:
                layer.quant_method.process_weights_after_loading(layer)

    def _room_for(self, specs: dict[str, Spec]) -> dict[str, set[TensorSlice]]:
        if specs != self._specs:
            with keeping_tensors(self.model):
                # The loaders need the parameters as they were before vLLM packed or quantized them.
                for layer in self.model.modules():
                    meta.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
                self._boxes, self._specs = boxes_read_by(self._load, specs), specs

        def room(spec: Spec, box: Box) -> TensorSlice:
            tensor = torch.empty(boxes.extents(box), dtype=spec.dtype, device="cpu")
            return TensorSlice(tensor, [start for start, _ in box], spec.shape)

        read = {name: each for name, each in self._boxes.items() if each}
        return {name: {room(specs[name], box) for box in each} for name, each in read.items()}

    def _checkpoint(self, arrived: dict[str, set[TensorSlice]]) -> Iterator[tuple[str, Tensor]]:
        """The loader takes whole tensors, one at a time. Only the parts that it reads are set."""
        for name, spec in self._specs.items():
            if name not in arrived:
                yield name, on_meta(spec)
                continue
            whole = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            for box, part in slices_of(arrived.pop(name)).parts:
                whole[tuple(slice(*span) for span in box)] = part
            yield name, whole
