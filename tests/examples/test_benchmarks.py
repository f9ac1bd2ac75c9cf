"""The scripts in benchmarks/ run, pass their own checks, and print their tables."""

import re
import subprocess
import sys

import pytest
from support import ROOT

BENCHMARKS = ROOT / "benchmarks"
VERDICTS = {"met", "**missed**"}


def rows_of(script):
    command = [sys.executable, BENCHMARKS / script, "--trials", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    row = r"^(.+?) +[\d.]+ +[\d.]+ +[\d.]+x(?:  (.+): (?:met|MISSED))?$"
    return dict(re.findall(row, done.stdout, re.M))


def test_startup():
    assert rows_of("startup.py") == {
        "store client, group and barrier": "1x",
        "group and barrier": "1x",
    }


def test_split():
    assert rows_of("split.py") == {"split": "5x", "split and a first barrier": "5x"}


def test_recovery():
    pytest.importorskip("torchft")
    assert rows_of("recovery.py") == {
        "SIGKILL to good allreduce, median": "under 20 ms",
        "SIGKILL to good allreduce, p99": "",
        "SIGKILL to earliest error, median": "",
        "configure alone, median": "5x",
        "configure and allreduce, median": "",
    }


@pytest.fixture(scope="module")
def printed():
    """What each of these scripts prints. One interpreter runs them all, which saves seconds."""
    scripts = {
        "footprint": "--mib 1 --ranks 8 --seconds 0.01",
        "limits": "--mib 1 --seconds 0.001",
        "overlap": "--mib 1 --trials 1",
        "growth": "--scale 0.01 --seconds 0.001",
        "backlog": "--count 10",
    }
    if can_make_hosts():
        scripts["network"] = "--links 100,2 --ranks 1 --seconds 0.02"
        scripts["interfaces"] = "--seconds 0.02"
    program = (
        f"import sys\nfor name, flags in {scripts}.items():\n"
        " sys.argv[1:] = flags.split(); __import__(name).main(); print('\\f')"
    )
    command = [sys.executable, "-c", f"import sys; sys.path[0] = {str(BENCHMARKS)!r}\n{program}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return dict(zip(scripts, done.stdout.split("\f"), strict=False))


def can_make_hosts():
    probe = "ip tuntap add t mode tun && tc qdisc add dev t root tbf rate 1mbit burst 9k limit 9k"
    return (
        subprocess.run(f"unshare -n sh -c '{probe}'", shell=True, capture_output=True).returncode
        == 0
    )


def tables(text):
    """Each Markdown table, as a dict for each row."""
    found = []
    for block in re.findall(r"(?:^\|.*\n)+", text, re.M):
        titles, _, *rows = (
            [c.strip() for c in line.split("|")[1:-1]] for line in block.splitlines()
        )
        found.append([dict(zip(titles, row, strict=True)) for row in rows])
    return found


def test_footprint(printed):
    rows = re.findall(r"^(\w+) +(\d+)(?: +[-\d.]+){3}$", printed["footprint"], re.M)
    assert rows == [("auto", "2"), ("auto", "8"), ("tcp", "2"), ("tcp", "8")]


def test_limits(printed):
    narrow, fused, shared = tables(printed["limits"])
    assert [row["80%"] in VERDICTS for row in narrow] == [True] * 2
    assert [row["At most 2×"] in VERDICTS for row in fused] == [True] * 4
    assert [float(row["Ratio"].rstrip("×")) > 0 for row in shared] == [True] * 6


def test_overlap(printed):
    for table, target in zip(tables(printed["overlap"]), ("Always", "Under 1 ms"), strict=True):
        assert [row[target] in VERDICTS for row in table] == [True, True, False]


def test_growth(printed):
    (table,) = tables(printed["growth"])
    assert [row["Transport"] for row in table] == ["auto"] * 3 + ["tcp"] * 3
    assert all({row["Linear"], row["Flat"]} <= VERDICTS for row in table)


def test_backlog(printed):
    (table,) = tables(printed["backlog"])
    assert len(table) == 3 and all(float(row["Growth"].rstrip("×")) > 0 for row in table)


def test_network(printed):
    if "network" not in printed:
        pytest.skip("making hosts needs root, iproute2, tun and tbf")
    (table,) = tables(printed["network"])
    rows = {row["Library"]: row for row in table}
    assert rows["pgsdk"]["90%"] in VERDICTS
    for row in rows["pgsdk"], rows["Gloo"]:
        # However fast the machine, nothing beats the link: 2 ms, then 20 less the bucket's 4.
        assert float(row["1 KiB ms"]) >= 2
        assert float(row["Large ms"]) >= 16
        assert float(row["Sent"].rstrip("×")) >= 1


def test_interfaces(printed):
    if "interfaces" not in printed:
        pytest.skip("making hosts needs root, iproute2, tun and tbf")
    ((row,),) = tables(printed["interfaces"])
    assert row["1.7×"] in VERDICTS and float(row["One link, ms"]) >= 16
