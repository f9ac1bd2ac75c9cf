"""Generates text with a GPT-2 that is cut both ways, and compares it with one process's.

The layers are dealt out to pipeline stages. Within a stage, each rank holds some of every layer's
attention heads and hidden units, as in Megatron-LM. Needs `transformers`, and downloads the model
(350 MB) unless --model names a folder.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

import pgsdk


def share(count: int, pg: pgsdk.ProcessGroup) -> range:
    return range(count * pg.rank() // pg.size(), count * (pg.rank() + 1) // pg.size())


class Checkpoint:
    """Reads only the slices that are asked for."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        self._file: Any = safe_open(folder / "model.safetensors", "pt")
        names = self._file.keys()  # type: ignore[no-untyped-call]
        self._names = {name.removeprefix("transformer."): name for name in names}

    def read(self, name: str, part: range | None = None, dim: int = 0) -> Tensor:
        cut = slice(None) if part is None else slice(part.start, part.stop)
        tensor: Tensor = self._file.get_slice(self._names[name])[(*[slice(None)] * dim, cut)]
        return tensor


class Norm:
    def __init__(self, saved: Checkpoint, name: str) -> None:
        self.weight, self.bias = saved.read(f"{name}.weight"), saved.read(f"{name}.bias")
        self.epsilon = saved.config["layer_norm_epsilon"]

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class ColumnParallel:
    """Makes this rank's share of the outputs, from all of the inputs."""

    def __init__(self, saved: Checkpoint, name: str, parts: list[range]) -> None:
        self.weight = torch.cat([saved.read(f"{name}.weight", part, dim=1) for part in parts], 1)
        self.bias = torch.cat([saved.read(f"{name}.bias", part) for part in parts])

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class RowParallel:
    """Makes all of the outputs, from each rank's share of the inputs."""

    def __init__(self, saved: Checkpoint, name: str, part: range, tp: pgsdk.ProcessGroup) -> None:
        self.weight, self.bias = saved.read(f"{name}.weight", part), saved.read(f"{name}.bias")
        self.tp = tp

    def __call__(self, x: Tensor) -> Tensor:
        partial = x @ self.weight
        self.tp.allreduce(partial).wait()
        return partial + self.bias


class Layer:
    def __init__(self, saved: Checkpoint, name: str, tp: pgsdk.ProcessGroup) -> None:
        width, heads = saved.config["n_embd"], share(saved.config["n_head"], tp)
        self.head_width = width // saved.config["n_head"]
        own = range(heads.start * self.head_width, heads.stop * self.head_width)
        thirds = [range(own.start + at, own.stop + at) for at in (0, width, 2 * width)]
        units = share(saved.config.get("n_inner") or 4 * width, tp)
        self.norms = Norm(saved, f"{name}.ln_1"), Norm(saved, f"{name}.ln_2")
        self.project = ColumnParallel(saved, f"{name}.attn.c_attn", thirds)
        self.merge = RowParallel(saved, f"{name}.attn.c_proj", own, tp)
        self.up = ColumnParallel(saved, f"{name}.mlp.c_fc", [units])
        self.down = RowParallel(saved, f"{name}.mlp.c_proj", units, tp)
        self.cache = torch.empty(2, len(heads), 0, self.head_width)

    def __call__(self, x: Tensor) -> Tensor:
        """Takes the whole prompt at first, and then one token at a time."""
        projected = self.project(self.norms[0](x)).view(len(x), 3, -1, self.head_width)
        projected = projected.permute(1, 2, 0, 3)
        self.cache = torch.cat([self.cache, projected[1:]], dim=2)
        attended = functional.scaled_dot_product_attention(
            projected[0], self.cache[0], self.cache[1], is_causal=len(x) > 1
        )
        x = x + self.merge(attended.transpose(0, 1).flatten(1))
        return x + self.down(functional.gelu(self.up(self.norms[1](x)), approximate="tanh"))


@torch.inference_mode()
def generate(
    world: pgsdk.ProcessGroup, folder: Path, tp_size: int, prompt: list[int], count: int
) -> list[int]:
    torch.set_num_threads(1)
    axes = world.grid(pp=-1, tp=tp_size)
    with axes["pp"] as pp, axes["tp"] as tp:
        saved, stage, last_stage = Checkpoint(folder), pp.rank(), pp.size() - 1
        layers = [Layer(saved, f"h.{index}", tp) for index in share(saved.config["n_layer"], pp)]
        if stage == 0:
            words, positions = saved.read("wte.weight"), saved.read("wpe.weight")
        if stage == last_stage:
            vocabulary = share(saved.config["vocab_size"], tp)
            norm, head = Norm(saved, "ln_f"), saved.read("wte.weight", vocabulary)

        tokens, done = list(prompt), 0
        for _ in range(count):
            if stage == 0:
                x = words[tokens[done:]] + positions[done : len(tokens)]
            else:
                x = pp.recv_object(stage - 1).result()  # Its shape comes with it.
            for layer in layers:
                x = layer(x)
            token = None
            if stage < last_stage:
                pp.send_object(x, stage + 1).wait()
            else:
                score, index = (head @ norm(x[-1])).max(0)
                offers = tp.allgather_object((score.item(), vocabulary[index])).result()
                _, token = max(offers, key=lambda offer: offer[0])
            done = len(tokens)
            tokens.append(pp.broadcast_object(token, last_stage).result())
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="(default: %(default)s)")
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=24, help="(default: %(default)s)")
    parser.add_argument("--tp", type=int, default=2, help="ranks a stage (default: %(default)s)")
    parser.add_argument("--pp", type=int, default=2, help="stages (default: %(default)s)")
    args = parser.parse_args()

    # Imported here, as the ranks import this file too, and need neither.
    import transformers
    from huggingface_hub import snapshot_download

    folder = Path(args.model)
    if not folder.is_dir():
        wanted = ["config.json", "model.safetensors", "tokenizer*.json"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))
    config = Checkpoint(folder).config
    if config.get("model_type") != "gpt2":
        parser.error("--model must be a GPT-2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(args.prompt)
    if not prompt:
        parser.error("--prompt is empty")
    for option, value, limit in [
        ("--tp", args.tp, config["n_head"]),
        ("--pp", args.pp, config["n_layer"]),
        ("--tokens", args.tokens, config["n_positions"] - len(prompt)),
    ]:
        if not 1 <= value <= limit:
            parser.error(f"{option} must be from 1 to {limit} for this model and prompt")

    by_rank = pgsdk.testing.run(
        generate, args.tp * args.pp, args=(folder, args.tp, prompt, args.tokens), timeout=600
    )
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    alone = list(prompt)
    with torch.inference_mode():
        cache, fresh = None, prompt
        for _ in range(args.tokens):
            output = model(torch.tensor([fresh]), past_key_values=cache)
            cache, fresh = output.past_key_values, [int(output.logits[0, -1].argmax())]
            alone += fresh
    print(f"{args.pp} stages of {args.tp} ranks: {tokenizer.decode(by_rank[0])!r}")
    print(f"one process:         {tokenizer.decode(alone)!r}")
    if any(tokens != alone for tokens in by_rank):
        raise SystemExit("The tokens differ.")
    print(f"All {len(by_rank)} ranks have the same {args.tokens} new tokens as one process.")


if __name__ == "__main__":
    main()
