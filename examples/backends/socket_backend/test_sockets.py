import pgsdk.testing


class TestSockets(pgsdk.testing.BackendConformance):
    backend = "sockets"
