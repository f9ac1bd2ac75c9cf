"""benchmarks/targets.py, which judges the benchmark's results."""

import importlib
import json
import sys

import pytest
from support import ROOT


@pytest.fixture
def targets(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("targets")


@pytest.mark.parametrize(
    ("transport", "op", "ranks", "size", "expected"),
    [
        ("auto", "allreduce", 2, 1024, {"gloo": (100, False), "mpi": (1, False)}),
        (
            "auto",
            "allreduce",
            2,
            2**20,
            {"gloo": (20, True), "openmpi": (1.5, False), "mpi": (1, False)},
        ),
        (
            "auto",
            "allreduce",
            2,
            2**27,
            {"gloo": (3, True), "openmpi": (1.3, True), "mpi": (1, False)},
        ),
        ("auto", "allreduce", 4, 4096, {"gloo": (3, True), "mpi": (1, False)}),
        ("auto", "alltoall", 3, 1024, {"mpi": (1, False)}),
        ("auto", "gather", 2, 1024, {}),
        ("auto", "broadcast", 16, 1024, {"gloo": (1, True)}),
        ("auto", "broadcast", 16, 2**16, {"gloo": (1, True), "mpi": (1, False)}),
        ("tcp", "allreduce", 2, 2**14, {"gloo": (10, True), "openmpi": (1, True)}),
        ("tcp", "allreduce", 2, 2**20, {"openmpi": (1, True)}),
        ("tcp", "allreduce", 2, 2**24, {"gloo": (1.5, True), "openmpi": (1, True)}),
    ],
)
def test_targets_on_two_cores(targets, transport, op, ranks, size, expected):
    ratios = {"gloo": 20, "openmpi": 1.4, "mpich": 0.9}
    rows = [{"op": op, "ranks": ranks, "bytes": size, "ratios": each} for each in (ratios, {})]
    settings = {"dtype": "float32", "tensors": "plain", "transport": transport}
    targets.judge({"settings": settings, "machine": {"cores": 2}, "rows": rows, "sweeps": []})
    judged, unjudged = (row["targets"] for row in rows)
    assert {name: (v["target"], v["met"]) for name, v in judged.items()} == expected
    assert {name: v["met"] for name, v in unjudged.items()} == dict.fromkeys(expected)


def test_prepared_calls_and_an_alltoall_of_many_ranks_have_targets_of_their_own(targets):
    row = {"op": "allreduce", "ranks": 2, "bytes": 64, "ratios": {"openmpi": 1.4}}
    sweeps = [
        {"op": op, "ranks": ranks, "ratios": [1.2], "mean": 1.2}
        for op, ranks in [("alltoall", 16), ("alltoall", 2), ("allgather", 16)]
    ]
    settings = {"dtype": "float32", "tensors": "plain", "transport": "auto", "calls": "prepared"}
    targets.judge({"settings": settings, "machine": {"cores": 2}, "rows": [row], "sweeps": sweeps})
    assert row["targets"]["mpi"] == {"target": 1.5, "met": False}
    assert [sweep["mean_met"] for sweep in sweeps] == [True, False, False]


def test_the_script_gives_the_verdicts_that_the_command_once_gave(
    targets, tmp_path, monkeypatch, capsys
):
    released = (ROOT / "tests/released/f90136d/bench.json").read_text()
    results, path = json.loads(released), tmp_path / "results.json"
    for row in results["rows"]:
        row["targets"] = {}
    results["sweeps"][0].update(never_slower=None, mean_met=None)
    path.write_text(json.dumps(results))
    monkeypatch.setattr(sys, "argv", ["targets.py", str(path), "--json", str(path)])
    targets.main()
    assert path.read_text() == released
    assert "| allreduce | 2 | 4 B | 100× Gloo | 11.5× | **missed** |" in " ".join(
        capsys.readouterr().out.split()
    )

    path.write_text("[]")
    with pytest.raises(SystemExit):
        targets.main()
    assert "it is not benchmark JSON of format 2" in capsys.readouterr().err
