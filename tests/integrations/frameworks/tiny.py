"""The model and the data that the programs here share, and how each rank saves its result."""

import os
import sys
from pathlib import Path

import torch

VOCABULARY = 64


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config)


def sentences(count):
    rows = torch.randint(VOCABULARY, (count, 12), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def classifier():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))


def points(count):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def folder():
    return Path(sys.argv[1])


def save(result, into=None):
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")
    torch.save(result, (into or folder()) / f"result{rank}.pt")
