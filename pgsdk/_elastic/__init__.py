"""Training whose workers come and go.

`job` has the public classes. `membership` readies the group for each step, with `joining` and
`admitting` for newcomers. The workers' state is a `state.State` that each has all of, or else a
`sharded_state.ShardedState`, which keeps `snapshots` of its `parts` on the workers that `keepers`
chooses.
"""

from pgsdk._elastic.job import Elastic, Step
from pgsdk._elastic.sampler import ElasticSampler

__all__ = ["Elastic", "ElasticSampler", "Step"]
