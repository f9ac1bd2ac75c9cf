"""The examples of uneven inputs and of DLRM, against one process."""

import importlib
import itertools
import re

import pytest
import torch
from support import ROOT
from support.training import assert_close
from torch import nn


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def printed_losses(capsys):
    return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]


def test_ddp_with_zero_on_uneven_inputs(example, tmp_path, capsys):
    uneven, counts = example("train_uneven"), [2, 7, 4]
    uneven.main(["--batches", *map(str, counts), "--save", str(tmp_path / "weights")])

    model, losses = uneven.make_model(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=uneven.LEARNING_RATE)
    for batches in itertools.zip_longest(*itertools.starmap(uneven.batches, enumerate(counts))):
        inputs, targets = map(torch.cat, zip(*filter(None, batches), strict=True))
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), uneven.MAX_NORM)
        optimizer.step()
        losses.append(loss.item())
    assert_close(printed_losses(capsys), losses)
    assert_close(torch.load(tmp_path / "weights"), (model.state_dict(),) * 3)


def test_dlrm(example, tmp_path, capsys):
    dlrm = example("train_dlrm")
    dlrm.main(["--ranks", "3", "--steps", "10", "--save", str(tmp_path / "weights")])

    tables, dense, losses = dlrm.Tables(range(dlrm.TABLES)), dlrm.Dense(), []
    before = [weight.clone() for weight in tables.state_dict().values()]
    optimizer = torch.optim.SGD([*tables.parameters(), *dense.parameters()], dlrm.LEARNING_RATE)
    for features, indices, clicks in map(dlrm.make_batch, range(10)):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(
            dense(features, tables(indices)), clicks
        )
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    saved = torch.load(tmp_path / "weights")
    assert_close(printed_losses(capsys), losses)
    assert_close(saved["dense"], [*dense.state_dict().values()], 1e-6)
    assert_close(saved["tables"], [*tables.state_dict().values()], 1e-6)
    assert all((a - b).abs().max() > 1e-4 for a, b in zip(saved["tables"], before, strict=True))
