"""vLLM's CPU engine on two workers, with and without PGSDK_VLLM. Run by `make test-vllm`."""

import importlib.util
import json
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.harness import output_of, started

PROGRAMS = Path(__file__).with_name("frameworks")
EAGER = {"tensor_parallel_size": 2, "enforce_eager": True}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs `make test-vllm`"),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    runpy.run_path(PROGRAMS / "tiny.py")["llama"]().save_pretrained(folder / "llama")
    return folder


def serve(home, name, settings, *more, **variables):
    """The tokens, a description of each worker, and all that the engine printed."""
    (folder := home / name).mkdir()
    variables |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if more else "0",  # One process less to start.
        "VLLM_CACHE_ROOT": str(home / "cache"),
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # The program sends the workers a function.
    }
    command = sys.executable, PROGRAMS / "with_vllm.py", folder, json.dumps(settings), *more
    with started(*command, env=variables) as engine:
        log = "".join(engine.communicate(timeout=800))
    assert engine.returncode == (1 if more else 0), log
    return (*torch.load(folder / "result0.pt"), log)


@pytest.fixture(scope="module")
def expected(home):
    """vLLM's own tokens. The plug-in is installed, but off."""
    tokens, workers, _ = serve(home, "own", EAGER)
    for worker in workers:
        assert worker["backends"] == {"gloo"} and worker["uses vLLM's shared memory"]
    assert len({token for row in tokens for token in row}) > 10
    return tokens


def assert_all_is_on_pgsdk(workers, sums):
    for worker in workers:
        assert worker["backends"] == {"pgsdk"} and not worker["uses vLLM's shared memory"]
        assert worker["sums through pgsdk"] >= sums


def test_it_gives_the_same_tokens_and_names_a_killed_worker(home, expected):
    tokens, workers, log = serve(home, "killed", EAGER, "kill", PGSDK_VLLM="1")
    assert tokens == expected
    assert_all_is_on_pgsdk(workers, sums=24 * 2 * 2)  # Two in each layer, for each token.
    assert re.search(r"The group tp:0 has failed: .*rank 1 died", log), log
    assert f"rank 1 is pid {workers[1]['pid']} on {socket.gethostname()}." in log


def test_pipeline_parallelism(home):
    # vLLM's pipeline on the CPU fails unless the model is traced. This spares it the compiler.
    traced = {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
    settings = {"pipeline_parallel_size": 2, "compilation_config": traced}
    tokens, workers, _ = serve(home, "pipeline", settings, PGSDK_VLLM="1")
    assert tokens == serve(home, "own pipeline", settings)[0]
    assert_all_is_on_pgsdk(workers, sums=0)


def test_compiled_after_a_run_without_it(home):
    """vLLM keeps compiled models on disk, and one with its own collectives must not be reused."""
    settings = {"tensor_parallel_size": 2}
    own_tokens = serve(home, "own compiled", settings)[0]
    tokens, workers, _ = serve(home, "compiled", settings, PGSDK_VLLM="1")
    assert tokens == own_tokens
    assert_all_is_on_pgsdk(workers, sums=24 * 2 * 2)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it binds a worker to each core")
def test_the_benchmark_runs(home):
    benchmark = ROOT / "benchmarks" / "vllm_engine.py"
    arguments = "--model", home / "llama", "--trials", 1, "--eager"
    out = output_of(sys.executable, benchmark, *arguments, timeout=800)
    assert len(re.findall(r"^\d+ prompts? .* [\d.]+x  1x: (met|MISSED)$", out, re.M)) == 2
