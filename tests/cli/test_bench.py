"""The benchmark command. Nothing here depends on how fast anything is."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from pgsdk.__main__ import main
from pgsdk._cli.bench import launchers, optional_peers, plots
from pgsdk._cli.bench.cases import Case, WrongResultError
from pgsdk._cli.bench.measure import Contender, measure, summarize
from pgsdk._cli.bench.plan import OPS, Plan
from pgsdk._cli.bench.report import Table, sweeps

QUICK = ["bench", "--seconds", "0.005"]
needs_mpi = pytest.mark.skipif(
    not (launchers.find("openmpi") and launchers.find("mpich")),
    reason="needs the 'bench' extra, and MPICH as `make test` installs it",
)

# Loaded by every worker as it starts. Only the last rank's result is spoiled.
SABOTAGE = """
import sys

if "pgsdk._cli.bench.worker" in sys.orig_argv:
    from pgsdk._cli.bench import libraries

    honest = libraries.pgsdk_calls

    def pgsdk_calls(pg, case):
        calls = honest(pg, case)

        def allreduce():
            calls["allreduce"]()
            case.output[-1] += case.rank

        return calls | {"allreduce": allreduce}

    libraries.pgsdk_calls = pgsdk_calls
"""


def processes_using(folder):
    """Workers and mpirun have their temporary folder on their command lines."""
    found = []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(folder / "pgsdk-bench-") in cmdline.read_bytes():
                found.append(int(cmdline.parent.name))
    return found


def check_report(path, table, libraries, expected_rows):
    report = json.loads(path.read_text())
    assert report["format_version"] == 2
    assert report["machine"]["cores"] == len(os.sched_getaffinity(0))
    assert report["versions"]["torch"] == torch.__version__
    assert [(row["op"], row["bytes"]) for row in report["rows"]] == expected_rows
    for row in report["rows"]:
        assert set(row["timings"]) == set(libraries)
        for timing in row["timings"].values():
            assert 0 < timing["median_us"] <= timing["p99_us"]
            assert timing["calls"] >= 3
        ours = row["timings"]["pgsdk"]["median_us"]
        assert set(row["ratios"]) == set(libraries[1:])
        for name in set(row["ratios"]) - {"mpich"}:  # Which has a run of its own beside pgsdk.
            assert row["ratios"][name] == row["timings"][name]["median_us"] / ours
    printed = [line.split()[1] for line in table.splitlines() if line[2:].startswith(OPS)]
    assert printed == [op for op, _ in expected_rows]
    return report


@needs_mpi
@pytest.mark.parametrize(
    ("transport", "mpis"),
    [("auto", ["openmpi", "mpich"]), pytest.param("tcp", ["openmpi"], marks=pytest.mark.slow)],
)
def test_every_op_beside_gloo_and_mpi(transport, mpis, tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = ["--ranks", "2", "--sizes", "64KiB", "--transport", transport, "--json", str(path)]
    assert main([*QUICK, *flags]) == 0
    rows = [(op, 0 if op == "barrier" else 65536) for op in OPS]
    report = check_report(path, capsys.readouterr().out, ["pgsdk", "gloo", *mpis], rows)
    allreduce = report["rows"][0]
    for mpi in mpis:
        assert report["versions"][mpi] == launchers.find(mpi).version
        assert allreduce["timings"][mpi]["form"] in ("blocking", "nonblocking", "persistent")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("peer", ["deepspeed", "oneccl"])
def test_an_optional_peers_allreduce(peer, tmp_path):
    if not (optional_peers.has_deepspeed() if peer == "deepspeed" else launchers.find(peer)):
        pytest.skip(f"{peer} is optional, and not installed")
    path = tmp_path / "results.json"
    flags = ["--ranks", "2", "--ops", "allreduce,barrier", "--sizes", "64KiB", "--peers", peer]
    assert main([*QUICK, *flags, "--json", str(path)]) == 0
    assert [list(row["ratios"]) for row in json.loads(path.read_text())["rows"]] == [[peer], []]


def test_every_op_where_mpi_is_missing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(launchers, "find", lambda name: None)
    path = tmp_path / "results.json"
    flags = [
        "--ranks",
        "3",
        "--sizes",
        "60",
        "--dtype",
        "int32",
        "--tensors",
        "empty",
        "--json",
        str(path),
    ]
    assert main([*QUICK, *flags]) == 0
    table = capsys.readouterr().out
    assert "Running without Open MPI" in table
    assert "Running without MPICH" in table
    check_report(path, table, ["pgsdk", "gloo"], [(op, 0 if op == "barrier" else 60) for op in OPS])

    assert main([*QUICK, "--peers", "openmpi"]) == 2
    assert "'bench' extra" in capsys.readouterr().err


def test_prepared_calls_on_several_group_sizes_are_drawn_by_ranks(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path = tmp_path / "results.json"
    flags = ["--ranks", "2,3", "--ops", "sendrecv", "--sizes", "64", "--calls", "prepared"]
    outputs = ["--json", str(path), "--plots", str(tmp_path)]
    assert main([*QUICK, *flags, "--peers", "gloo", *outputs]) == 0
    report = check_report(path, capsys.readouterr().out, ["pgsdk", "gloo"], [("sendrecv", 64)] * 2)
    assert report["settings"]["calls"] == "prepared"
    figure = ElementTree.parse(tmp_path / "sendrecv-by-ranks-prepared.svg")
    assert {"pgsdk", "Gloo", "Ranks", "2", "3", "64 B"} <= set(figure.getroot().itertext())


def test_a_wrong_result_on_one_rank_ends_the_run(tmp_path, capsys, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = tmp_path / "results.json"
    flags = ["--ops", "allreduce", "--sizes", "1KiB", "--peers", "gloo", "--json", str(path)]
    assert main([*QUICK, *flags]) == 1
    output = capsys.readouterr()
    assert "pgsdk gave a wrong result for allreduce of 1 KiB on rank 1" in output.err
    assert "element 255" in output.err
    assert "allreduce" not in output.out
    assert not path.exists()
    assert processes_using(tmp_path) == []


@pytest.mark.parametrize("op", [op for op in OPS if op != "barrier"])
def test_a_call_that_does_nothing_is_caught(op):
    case = Case(op, 4096, torch.float32, rank=1 if op == "broadcast" else 0, ranks=2)
    case.fill()
    with pytest.raises(WrongResultError, match=f"idle gave a wrong result for {op}"):
        case.check("idle")


@needs_mpi
@pytest.mark.parametrize(
    ("peer", "signum", "status"), [("mpich", signal.SIGINT, 130), ("openmpi", signal.SIGKILL, -9)]
)
def test_no_worker_outlives_the_command(peer, signum, status, tmp_path):
    flags = ["--ops", "allreduce", "--sizes", ",".join(map(str, range(4, 2000, 4)))]  # Minutes.
    flags += ["--peers", peer]
    with subprocess.Popen(
        [sys.executable, "-m", "pgsdk", "bench", *flags],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            assert any(line.startswith("| allreduce") for line in command.stdout)
            assert len(processes_using(tmp_path)) >= 2
            command.send_signal(signum)
            assert command.wait(30) == status
        finally:
            command.kill()
    deadline = time.monotonic() + 30
    while processes_using(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes_using(tmp_path) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ops allreduce,sum", "'sum' is not one of allreduce, broadcast"),
        ("--ops \x1b[2J", r"'\x1b[2J' is not one of"),
        ("--sizes 1KB", "'1KB' is not a size"),
        ("--sizes 4,,8", "'' is not a size"),
        ("--sizes 0", "'0' is not a size"),
        ("--sizes 999999GiB", "does not fit in this machine's memory"),
        ("--ranks 1", "from 2 to 128"),
        ("--ranks two", "from 2 to 128"),
        ("--dtype bool", "'bool' is not one of float32"),
        ("--transport udp", "'udp' is not one of auto, tcp"),
        ("--peers nccl", "'nccl' is not one of gloo"),
        ("--peers none,gloo", "cannot be combined"),
        ("--peers openmpi --dtype bfloat16", "MPI has no bfloat16"),
        ("--peers mpich --transport tcp", "only compared over shared memory"),
        ("--peers deepspeed --dtype int32", "only compared in allreduce of float32, bfloat16"),
        ("--peers oneccl --ops barrier", "only compared in allreduce of float32"),
        ("--tensors pinned", "'pinned' is not one of plain, empty"),
        ("--plots /dev/null/plots", "cannot write in '/dev/null/plots'"),
        ("--seconds 0", "not a positive number"),
        ("--seconds nan", "not a positive number"),
        ("--json missing/results.json", "cannot write 'missing/results.json'"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["bench", "--sizes", "4", *flags.split()]))
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


def test_median_and_p99():
    nanoseconds = [1000 * n for n in range(1, 201)]
    assert summarize(nanoseconds) == {"median_us": 100.5, "p99_us": 198, "calls": 200, "form": ""}
    assert summarize(nanoseconds[:5]) == {"median_us": 3, "p99_us": 5, "calls": 5, "form": ""}


def test_the_fastest_form_counts_and_hopeless_ones_are_dropped(monkeypatch):
    clock, calls = [0], dict.fromkeys(["slow", "close", "fast", "other"], 0)
    monkeypatch.setattr("pgsdk._cli.bench.measure.perf_counter_ns", lambda: clock[0])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def contender(name, form, ms):
        def call():
            calls[form] += 1
            clock[0] += ms * 1_000_000

        return Contender(name, call, barrier=lambda: None, form=form)

    forms = [("a", "slow", 30), ("a", "close", 11), ("a", "fast", 10), ("b", "other", 90)]
    control = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    timings = measure([contender(*form) for form in forms], control, seconds=1)
    assert {name: (t["form"], t["median_us"]) for name, t in timings.items()} == {
        "a": ("fast", 10_000),
        "b": ("other", 90_000),
    }
    assert calls["slow"] == 1 < calls["close"] == calls["fast"] == calls["other"]


def test_a_sweep_is_against_the_faster_mpi_at_each_size_and_is_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plan = Plan(2, ["broadcast"], [4, 1024], "float32", "auto", ["openmpi", "mpich"], 1, [0, 1])
    rows = []
    for size, ratios in {
        4: {"openmpi": 0.5, "mpich": 7},
        1024: {"openmpi": 20, "mpich": 18},
    }.items():
        timings = {name: summarize([1000 * r]) for name, r in {"pgsdk": 1, **ratios}.items()}
        rows.append(
            {"op": "broadcast", "ranks": 2, "bytes": size, "timings": timings, "ratios": ratios}
        )
    (sweep,) = sweeps(rows)
    assert (sweep["ratios"], sweep["mean"]) == ([0.5, 18], pytest.approx(3))
    Table(plan).finish(rows)
    assert "| broadcast | 2 | 0.50× | 18.0× | 3.00× |" in " ".join(capsys.readouterr().out.split())

    plots.draw(plan, rows, tmp_path)
    words = set(ElementTree.parse(tmp_path / "broadcast-2-ranks.svg").getroot().itertext())
    assert {"pgsdk", "Open MPI", "MPICH", "broadcast, float32, 2 ranks on 2 cores"} <= words
