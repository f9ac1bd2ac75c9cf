"""Helpers for testing code that uses pgsdk, and stores and backends of one's own."""

from pgsdk.testing._backend_suite import BackendConformance
from pgsdk.testing._ranks import RankError, launch, run
from pgsdk.testing._store_suite import StoreConformance

__all__ = ["BackendConformance", "RankError", "StoreConformance", "launch", "run"]
