import importlib.util
import sys

import pytest
from support import ROOT
from support.harness import output_of

EXAMPLE = ROOT / "examples" / "ray_actors.py"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_the_example_forms_a_group_across_ray_actors(isolated):
    lines = output_of(*isolated, sys.executable, EXAMPLE).splitlines()
    assert [line for line in lines if line.startswith("rank ")] == [
        f"rank {rank} of 3: the mean of 10, 20 and 30 is 20" for rank in range(3)
    ]
