import pgsdk.testing


class TestReductionServer(pgsdk.testing.BackendConformance):
    backend = "reduction-server"
    options = {"backend": {"servers": 2}}  # noqa: RUF012
    lacks = (
        "send",
        "broadcast",
        "reduce",
        "allgather",
        "reduce_scatter",
        "gather",
        "scatter",
        "alltoall",
    )
