"""The scripts in benchmarks/ run, pass their own checks, and print their tables."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def rows_of(script):
    command = [sys.executable, BENCHMARKS / script, "--trials", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    row = r"^(.+?) +[\d.]+ +[\d.]+ +[\d.]+x(?:  (.+): (?:met|MISSED))?$"
    return dict(re.findall(row, done.stdout, re.M))


def test_startup():
    assert rows_of("startup.py") == {
        "store client, group and barrier": "3x",
        "group and barrier": "3x",
    }


def test_recovery():
    pytest.importorskip("torchft")
    assert rows_of("recovery.py") == {
        "SIGKILL to good allreduce, median": "under 20 ms",
        "SIGKILL to good allreduce, p99": "",
        "SIGKILL to earliest error, median": "",
        "configure alone, median": "5x",
        "configure and allreduce, median": "",
    }


def test_footprint():
    command = [sys.executable, BENCHMARKS / "footprint.py", "--mib", "1", "--seconds", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(\w+) +(\d+)(?: +[-\d.]+){3}$", done.stdout, re.M)
    assert rows == [("auto", "2"), ("auto", "8"), ("tcp", "2"), ("tcp", "8")]
