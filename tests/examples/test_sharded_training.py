"""The FSDP2 examples, and the benchmarks of training steps and of sharded state."""

import re
import subprocess
import sys

import pytest
import torch
from support import ROOT

sys.path.insert(0, str(ROOT / "examples"))

import char_lm


def output_of(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_resumes_at_another_size_as_one_process_would(tmp_path):
    (tmp_path / "step-000000009").mkdir()  # A save that was cut short.
    flags = "--ranks", "3", "2", "--steps", "3", "--checkpoints", tmp_path
    lines = re.findall(
        r"step (\d+)  ranks (\d)  loss (.+)", output_of("examples/checkpoint_fsdp.py", *flags)
    )
    assert [line[:2] for line in lines] == [("3", "3"), ("6", "2")]

    corpus, losses = char_lm.Corpus(char_lm.read_text(None)), []
    torch.manual_seed(0)
    model = char_lm.CharLM(len(corpus.alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    for step in range(6):
        optimizer.zero_grad()
        losses.append(model.loss(corpus.batch(step, 24)))
        losses[-1].backward()
        optimizer.step()
    expected = losses[2].item(), losses[5].item()
    assert [float(line[2]) for line in lines] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_benchmark_passes_its_own_check_and_prints_its_table():
    printed = output_of("benchmarks/training.py", "--width", "16", "--trials", "2")
    row = r"^\| (\w+) .*× \| (?:met|\*\*missed\*\*) .*% \|.*% \|$"
    assert re.findall(row, printed, re.M) == ["DDP", "FSDP2"]


@pytest.mark.slow
def test_the_elastic_example_has_the_losses_of_an_undisturbed_run():
    printed = output_of("examples/train_fsdp.py")
    events = re.findall(r"^-- (\w+) a worker$", printed, re.M)
    assert events == ["kill", "add", "preempt", "add", "kill"]
    assert re.findall(r"(\d) workers", printed)[-6:] == ["3", "2", "3", "2", "3", "2"]
    assert printed.count("has no more to do") == 2 and "with the job at step 120" in printed
    assert float(re.search(r"differ by (\S+) at most", printed)[1]) < 1e-6


@pytest.mark.slow
def test_the_benchmarks_of_sharded_state_pass_their_own_checks_and_print_their_tables():
    flags = "--width", "64", "--trials", "1"
    printed = output_of("benchmarks/reshard.py", *flags, "--ranks", "16", "--tensors", "200")
    assert len(re.findall(r"^\| reshard.*(?:met|missed)", printed, re.M)) == 2
    assert 1 <= float(re.search(r"(\S+) times that sent", printed)[1]) < 1.05
    printed = output_of("benchmarks/sharded_state.py", *flags, "--batch", "1", "--deaths", "1")
    assert len(re.findall(r"^\|.*\| (?:met|\*\*missed)", printed, re.M)) == 2
