"""The weight-transfer engine for vLLM."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from support.harness import output_of

from pgsdk._reshard.slices import Spec
from pgsdk._weight_transfer.reads import boxes_read_by


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("read", "boxes"),
    [
        (lambda w: [w], [((0, 6), (0, 8))]),
        (lambda w: [], []),
        (lambda w: [w.t().narrow(0, 2, 3)], [((0, 6), (2, 5))]),
        (lambda w: [w[1:2].to(torch.float16), w.chunk(3)[2]], [((1, 2), (0, 8)), ((4, 6), (0, 8))]),
        (lambda w: [w[:3], w[2:4]], [((0, 2), (0, 8)), ((2, 3), (0, 8)), ((3, 4), (0, 8))]),
        (lambda w: [w.view(3, 2, 8)[1, :, 4:].reshape(-1)], [((2, 4), (4, 8))]),
        (lambda w: [w.view(-1)[14:18]], [((1, 3), (0, 8))]),
        (lambda w: [w[2].view(torch.uint8)], [((0, 6), (0, 8))]),
        (lambda w: [torch.tensor(w[5, 7].item())], [((5, 6), (7, 8))]),
    ],
)
def test_a_dry_run_finds_what_a_loader_reads_and_writes_nothing(read, boxes, inference):
    def load(weights):
        for part in read(dict(weights)["w"]):
            own[: part.numel()].view(part.shape).copy_(part)
        own.add_(1)

    own = torch.zeros(48)
    with torch.inference_mode(inference):
        assert boxes_read_by(load, {"w": Spec((6, 8), torch.float32)}) == {"w": boxes}
    assert not own.any()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="`make test-vllm` installs vLLM")
def test_vllms_cpu_engine_serves_whole_versions_and_each_worker_gets_only_its_part():
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    assert "pgsdk._weight_transfer:register" in [plugin.value for plugin in plugins]
    settings = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    script = Path(__file__).with_name("vllm_weights_script.py")
    out = output_of(sys.executable, script, env=settings, timeout=800)
    served = re.findall(r"pushing version (\d), it serves version (\d)", out)
    assert served == [("1", "1"), ("2", "1"), ("0", "0")]
    # Each of two trainers sends half of the model once. Whole tensors would make that twice.
    sent = [float(share) for share in re.findall(r"sent (\d\.\d+)", out)]
    assert len(sent) == 4 and all(0.4 < share < 0.55 for share in sent), sent
