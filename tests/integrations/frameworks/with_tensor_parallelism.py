"""Transformers' tensor parallelism: a forward and a backward pass, and generation."""

import tiny
import torch
from transformers import AutoModelForCausalLM, DistributedConfig

model = AutoModelForCausalLM.from_pretrained(
    tiny.folder().parent / "llama", distributed_config=DistributedConfig(tp_size=2)
)
tokens = torch.stack([row["input_ids"] for row in tiny.sentences(2)])
loss = model(tokens, labels=tokens).loss
loss.backward()
gradient = model.model.layers[0].self_attn.q_proj.weight.grad
assert gradient.to_local().numel() * 2 == gradient.numel(), "the model is not sharded"
generated = model.generate(tokens, max_new_tokens=8, do_sample=False)
tiny.save([loss.detach(), gradient.full_tensor(), generated])
