"""Helpers for testing code that uses pgsdk, and stores of one's own."""

from pgsdk.testing._ranks import RankError, launch, run
from pgsdk.testing._store_suite import StoreConformance

__all__ = ["RankError", "StoreConformance", "launch", "run"]
