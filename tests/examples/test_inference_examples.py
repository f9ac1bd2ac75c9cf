"""The examples of parallel inference, and of pushing weights to workers."""

import re
import sys

import pytest
from support import ROOT
from support.harness import output_of

EXAMPLES = ROOT / "examples"


def test_the_servers_follow_the_trainers_and_outlive_one():
    out = output_of(sys.executable, EXAMPLES / "push_weights.py")
    rows = re.findall(r"^(.*)version (\d): loss (\S+) at the trainers, (\S+) here$", out, re.M)
    versions, trained, served = ([float(row[column]) for row in rows] for column in (1, 2, 3))
    # The kill may come too late to stop the last update.
    assert versions == [0, 1, 2, 2 if rows[-1][0] == "trainer 1 was lost, so still " else 3]
    assert served == pytest.approx(trained, abs=2e-5)
    assert len(set(trained)) >= 3 and trained[-1] < trained[0]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("tp", "pp"), [(2, 2), pytest.param(5, 1, marks=pytest.mark.slow)])
def test_distilgpt2_gives_the_tokens_of_one_process(tp, pp):
    pytest.importorskip("transformers")
    script = EXAMPLES / "parallel_inference.py"
    out = output_of(sys.executable, script, "--tp", tp, "--pp", pp, timeout=500)
    parallel, alone = re.findall(r": +['\"](.*)['\"]$", out, re.M)
    assert parallel == alone and len(alone.split()) > 15
    assert f"All {tp * pp} ranks have the same 24 new tokens" in out
