"""vLLM's CPU engine on two workers. Its second argument is JSON, with the engine's settings.

It saves the tokens and what the workers run on. With a third argument it then kills a worker.
"""

import json
import os
import signal
import sys

import tiny
from vllm import LLM, SamplingParams


def describe(worker):
    from unittest import mock

    import torch
    from vllm.distributed import parallel_state

    tp = parallel_state.get_tp_group()
    own = tp if tp.world_size > 1 else parallel_state.get_pp_group()
    # vLLM's build for AVX2 lacks its shared memory, so this asks what it would do if it had that.
    operations = dict.fromkeys(["init_shm_manager", "join_shm_manager"], mock.Mock())
    with mock.patch.multiple(torch.ops._C, create=True, **operations):
        again = type(own.device_communicator)(own.cpu_group, own.device, own.device_group, "tp:9")
    groups = torch.distributed.distributed_c10d._pg_map
    totals = tp.device_group.stats().operations if hasattr(tp.device_group, "stats") else {}
    return {
        "pid": os.getpid(),
        "backends": {group._get_backend(worker.device).name() for group in groups},
        "uses vLLM's shared memory": again.dist_module is not torch.distributed,
        "sums through pgsdk": totals["allreduce"].succeeded if "allreduce" in totals else 0,
    }


if __name__ == "__main__":
    engine = LLM(
        str(tiny.folder().parent / "llama"),
        skip_tokenizer_init=True,
        dtype="float16",  # On some CPUs, vLLM's own sums truncate bfloat16 where ours round it.
        kv_cache_memory_bytes=1 << 26,
        **json.loads(sys.argv[2]),
    )
    prompts = [{"prompt_token_ids": row["input_ids"].tolist()} for row in tiny.sentences(3)]
    greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, detokenize=False)
    outputs = engine.generate(prompts, greedy, use_tqdm=False)
    workers = engine.collective_rpc(describe)
    tiny.save([[list(each.outputs[0].token_ids) for each in outputs], workers])
    if sys.argv[3:]:
        os.kill(workers[1]["pid"], signal.SIGKILL)
        engine.generate(prompts, greedy, use_tqdm=False)
