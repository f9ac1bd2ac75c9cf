"""Tokens a second of vLLM's CPU engine on two workers, with PGSDK_VLLM and without it.

Both engines stay up, and take turns. vLLM's build for CPUs without AVX-512 has no shared-memory
collectives, and uses Gloo instead. Run by `make bench-vllm`.
"""

import os
import statistics
import time
from collections import defaultdict
from typing import Any

import harness
import torch

PROMPT_TOKENS = 32
NEW_TOKENS = 32
BATCHES = 1, 8
# vLLM's idle workers spin for 1 s, and would take the cores from the other engine.
PAUSE_SECONDS = 1.2


def start_engine(library: str, model: str, eager: bool) -> Any:
    from vllm import LLM

    os.environ["PGSDK_VLLM"] = "1" if library == "pgsdk" else "0"
    return LLM(
        model,
        tensor_parallel_size=2,
        dtype="float32",  # On some CPUs, vLLM's own sums truncate bfloat16 where ours round it.
        enforce_eager=eager,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=256,
        kv_cache_memory_bytes=1 << 28,
    )


def generate(engine: Any, batch: int) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the tokens."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(row, row + PROMPT_TOKENS))} for row in range(batch)]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = engine.generate(prompts, greedy, use_tqdm=False)
    rate = batch * NEW_TOKENS / (time.perf_counter() - start)
    return rate, [list(each.outputs[0].token_ids) for each in outputs]


def main() -> None:
    parser = harness.parser(__doc__, trials=(12, "of each engine"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    halves = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    os.environ.update(
        VLLM_CPU_OMP_THREADS_BIND="|".join(",".join(map(str, half)) for half in halves),
        VLLM_WORKER_MULTIPROC_METHOD="spawn",  # So that each engine reads PGSDK_VLLM anew.
        VLLM_HOST_IP=harness.HOST,
        VLLM_NO_USAGE_STATS="1",
        VLLM_LOGGING_LEVEL="ERROR",
        GLOO_SOCKET_IFNAME="lo",
        PGSDK_HOST=harness.HOST,
    )
    libraries = "vllm", "pgsdk"
    engines = {library: start_engine(library, args.model, args.eager) for library in libraries}
    rates, tokens = defaultdict(list), {}
    for trial in range(args.trials + 1):  # The first warms up.
        for library in libraries[:: -1 if trial % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            for batch in BATCHES:
                rate, tokens[batch, library] = generate(engines[library], batch)
                rates[batch, library].append(rate)
        # Larger batches are split by when their prompts arrive, which can change the rounding.
        if tokens[1, "pgsdk"] != tokens[1, "vllm"]:
            raise SystemExit("The two engines gave different tokens.")
    mode = "eager" if args.eager else "compiled"
    print(f"{args.model}, float32, {mode}, 2 workers, {len(cores)} cores, {args.trials} trials")
    print("vLLM's own:", "shared memory" if hasattr(torch.ops._C, "init_shm_manager") else "Gloo")
    print(
        f"{'tokens a second':16}{'pgsdk':>8}{'vLLM':>8}{'range of ratios':>18}{'median':>8}  target"
    )
    for batch in BATCHES:
        ours, theirs = rates[batch, "pgsdk"][1:], rates[batch, "vllm"][1:]
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        name, ratio = f"{batch} prompt{'s' * (batch > 1)}", statistics.median(ratios)
        print(
            f"{name:16}{statistics.median(ours):8.1f}{statistics.median(theirs):8.1f}"
            f"{f'{min(ratios):.2f} to {max(ratios):.2f}':>18}{ratio:7.2f}x"
            f"  1x: {'met' if ratio >= 1 else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
