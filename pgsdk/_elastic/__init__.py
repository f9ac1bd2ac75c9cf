"""Training whose workers come and go."""

from pgsdk._elastic.job import Elastic, Step

__all__ = ["Elastic", "Step"]
