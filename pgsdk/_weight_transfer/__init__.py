"""vLLM's weight-transfer backend "pgsdk", whose workers take their parts of a `reshard`."""

import contextlib


def register() -> None:
    """vLLM calls this entry point in each of its processes, and may do so more than once."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    with contextlib.suppress(ValueError):
        WeightTransferEngineFactory.register_engine("pgsdk", f"{__name__}.engine", "Engine")
