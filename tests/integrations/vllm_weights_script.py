"""Two sharded trainers update vLLM's CPU engine, and one of them is killed in an update."""

import multiprocessing
import os
import signal

import torch

import pgsdk

MODEL = "distilbert/distilgpt2"
PROMPT = [464, 3139, 286, 4881, 318, 257, 1748, 326]
TRAINERS = WORKERS = 2


def weights_of(version):
    """Each version changes every element, by another amount in each row and column."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for name, tensor in saved.items():
        if not name.endswith(".attn.bias"):
            tensor *= 1 + 0.1 * version * torch.arange(tensor.numel()).view(tensor.shape).sin()
    return saved


def trainer(url, rank, versions, dies):
    from torch.distributed.tensor import Shard, distribute_tensor

    from pgsdk._reshard.transfer import Transfer

    torch.set_num_threads(1)
    with pgsdk.open_store(url) as store, pgsdk.ProcessGroup(store, rank, TRAINERS + WORKERS) as pg:
        mesh = pg.subgroup(range(TRAINERS)).device_mesh()
        for version in versions:
            shards = {
                name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
                for name, tensor in weights_of(version).items()
            }
            if dies and (rank, version) == (1, versions[-1]):
                Transfer._finish_oldest = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            try:
                pg.reshard(shards, None, atomic=True).wait()
            except pgsdk.PeerError as error:
                assert dies and error.ranks == (1,)
                return
            records = pg._resharder._channel.subgroup.records()
            sent = sum(record.bytes for record in records if record.name == "send")
            print(f"sent {sent / sum(each.nbytes for each in shards.values()):.3f}", flush=True)


def main():
    import transformers
    from vllm import LLM, SamplingParams

    llm = LLM(
        MODEL,
        tensor_parallel_size=WORKERS,
        dtype="float32",
        enforce_eager=True,
        max_model_len=64,
        kv_cache_memory_bytes=1 << 27,
        enable_prefix_caching=False,
        weight_transfer_config={"backend": "pgsdk"},
    )
    reference, saved = transformers.AutoModelForCausalLM.from_pretrained(MODEL), weights_of(0)
    tensors = {
        "names": list(saved),
        "dtype_names": ["float32"] * len(saved),
        "shapes": [list(tensor.shape) for tensor in saved.values()],
    }

    def expected(version):
        reference.load_state_dict(weights_of(version), strict=False)
        with torch.no_grad():
            odds = reference(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
        return odds[range(len(PROMPT) - 1), PROMPT[1:]]

    def served():
        settings = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate([{"prompt_token_ids": PROMPT}], settings, use_tqdm=False)
        pairs = zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
        return torch.tensor([odds[token].logprob for odds, token in pairs])

    odds = [expected(version) for version in (0, 1)]
    assert (odds[0] - odds[1]).abs().max() > 0.1
    torch.testing.assert_close(served(), odds[0], rtol=0, atol=0.01)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.tensor", "pgsdk._elastic"])
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as store:
        # The first trainers push version 1, and die in version 2. The next go back to version 0.
        for attempt, (versions, results) in enumerate([([1, 2], [1, 1]), ([0], [0])]):
            url = f"tcp://127.0.0.1:{store.port}/weights-{attempt}"
            trainers = [
                context.Process(target=trainer, args=(url, r, versions, attempt == 0), daemon=True)
                for r in range(TRAINERS)
            ]
            for process in trainers:
                process.start()
            group = {"store": url, "rank_offset": TRAINERS, "world_size": TRAINERS + WORKERS}
            llm.init_weight_transfer_engine({"init_info": group})
            for version, result in zip(versions, results, strict=True):
                llm.start_weight_update()
                llm.update_weights({"update_info": tensors})
                llm.finish_weight_update()
                torch.testing.assert_close(served(), odds[result], rtol=0, atol=0.01)
                print(f"after pushing version {version}, it serves version {result}", flush=True)
            for process in trainers:
                process.join()
            assert [process.exitcode for process in trainers] == [0, 0 if attempt else -9]


if __name__ == "__main__":
    main()
