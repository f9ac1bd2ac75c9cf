"""inspect, release, timeline and doctor."""

import ctypes
import json
import os
import re
import signal

import pytest
import torch
from support.commands import command, inspect_until
from support.harness import (
    CLAIM,
    background,
    claim_in,
    die,
    expiring_only_when,
    form,
    freeze,
    group,
    launch_with_deaths,
    meet,
    running,
    until,
    use_and_close,
)
from support.networks import ADDRESSES, cut, enter, two_hosts

import pgsdk
from pgsdk._trace.inspector import ask_status


def hasty_release(*words):
    """Only the wait for a rank's answer may run out, and not that for the store."""
    with expiring_only_when(lambda: running(ask_status), 0.2):
        return command("release", *words, "--timeout", 0.2)


def _stuck_job(store, rank, size):
    if rank < 3:
        pg = group(store, rank, 3, "a job")
        pg.barrier().wait()
        pair = pg.subgroup([2, 0]) if rank != 1 else None
        store.set(f"pid{rank}", str(os.getpid()))
        if rank == 2:
            ctypes.PyDLL(None).sleep(100)  # It holds the GIL.
        pg.allreduce(torch.ones(4, 2))
        if pair:
            pair.recv(torch.ones(3), 0, tag=5)
        store.wait(["over"])
        return die()

    url = f"tcp://127.0.0.1:{store.port}"
    pids = [int(store.get(f"pid{r}")) for r in range(3)]
    busy = rf"rank 2 \(pid {pids[2]} on \S+\)"
    inspect_until(
        url,
        'prefix "a job": formed with 3 ranks',
        r"ranks 0, 1: waiting in operation 1, allreduce\(float32\[4, 2\]\), for [0-9.]+ s",
        r"rank 2: idle since operation 0, barrier\(\)",
        rf"=> {busy} has not reached operation 1, allreduce\(float32\[4, 2\]\)",
        r'group "a job\[2,0\]", 2 ranks',
        r"rank 0: waiting in recv\(float32\[3\], src=2, tag=5\)",
    )
    freeze(pids[2])
    inspect_until(url, f"{busy} is frozen", "ranks 0, 1: waiting in operation 1", timeout=1)
    code, text = hasty_release(url, "a job", "--force")
    assert code == 1 and "is frozen" in text and "End those processes first" in text
    os.kill(pids[2], signal.SIGKILL)
    inspect_until(url, f"{busy} is gone", "failed: .*rank 2 died")
    assert command("release", f"{url}/a%20job")[0] == 1
    store.set("over", "")
    inspect_until(url, 'prefix "a job": dead')
    assert command("release", f"{url}/a%20job") == (0, "Released the URL's own prefix.\n")
    assert command("inspect", url) == (0, "No group holds a prefix here.\n")


def test_inspect_names_a_busy_a_frozen_and_a_dead_rank_and_release_waits_for_the_last():
    launch_with_deaths(_stuck_job, 4, [0, 1, 2])


def test_inspect_lists_what_is_under_the_url_and_prints_only_text(tmp_path, monkeypatch):
    url = f"file://{tmp_path}/store"
    assert command("inspect", url)[0] == 2 and not (tmp_path / "store").exists()
    store = pgsdk.open_store(url)
    odd = form([store.prefix("x").prefix('a/b "\x1b[2J')])
    secret = form([store.prefix("y")] * 2, secret="hush")
    forming = background(pgsdk.ProcessGroup, store.prefix("z"), 0, 2)
    claim_in(store.prefix("z"))
    store.prefix("junk").set(CLAIM, "\x1b[2J")

    code, text = command("inspect", url)
    assert code == 0 and "\x1b" not in text
    assert 'prefix "junk": its record cannot be read: it was not written by pgsdk' in text
    assert 'prefix "x/a%2Fb "\\x1b[2J": formed with 1 ranks' in text
    assert 'prefix "y": formed with 2 ranks\n  It has another secret' in text
    assert 'prefix "z": forming' in text and 'group "y"' not in text
    for prefix in ("y", "z"):
        assert command("release", url, prefix, "--force")[0] == 1
    monkeypatch.setenv("PGSDK_SECRET", "hush")
    assert command("inspect", f"{url}?prefix=y")[1].splitlines() == [
        "the URL's own prefix: formed with 2 ranks",
        '  group "y", 2 ranks',
        "    ranks 0, 1: no operation yet",
    ]
    monkeypatch.delenv("PGSDK_SECRET")

    assert "add --force" in command("release", url, "junk")[1]
    assert command("release", url, "junk", "--force")[0] == 0
    assert command("release", url, "junk")[0] == 2
    late = pgsdk.ProcessGroup(store.prefix("z"), 1, 2)
    for groups in (odd, secret, [forming.result(), late]):
        use_and_close(groups)


def _on_two_hosts(store, rank, size, hosts, url):
    enter(hosts[rank])
    if rank == 1:
        groups = form([pgsdk.open_store(url).prefix("g")] * 2, options={"host": ADDRESSES[1]})
    meet(store, "formed", rank, size)
    if rank == 0:
        inspect_until(url, "ranks 0, 1: no operation yet")
        assert command("release", url, "g", "--force")[0] == 1
        cut(hosts)
        inspect_until(url, "rank 0 .* cannot be reached from here", timeout=0.3)
        assert "add --force" in hasty_release(url, "g")[1]
        assert hasty_release(url, "g", "--force")[0] == 0
    meet(store, "over", rank, size)
    if rank == 1:
        use_and_close(groups)


def test_a_host_that_cannot_be_reached_is_released_only_by_force(tmp_path):
    with two_hosts() as hosts:
        pgsdk.testing.launch(_on_two_hosts, 2, args=(hosts, f"file://{tmp_path}/store"))


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Two ranks' files: three allreduces, of which rank 0's overlap, and a recv that failed."""
    monkeypatch.setenv("PGSDK_TRACE_DIR", str(tmp_path / "traces"))
    a, b = form([pgsdk.MemoryStore().prefix("../job")] * 2)
    early = [a.allreduce(torch.ones(2)) for _ in range(3)]
    for work in early:
        b.allreduce(torch.ones(2)).wait()
        work.wait()
    a.recv(torch.ones(1), 1)
    assert a.save_trace(tmp_path / "early.json") == tmp_path / "early.json"
    a.abort()
    until(lambda: len(list(tmp_path.glob("traces/*.json"))) == 2)  # A failure saves them.
    a.close()
    b.close()
    return sorted(tmp_path.glob("traces/*"))


def slices(*paths, output):
    """By rank."""
    code, text = command("timeline", *paths, "-o", output)
    assert code == 0, text
    events = json.loads(output.read_text())["traceEvents"]
    ranks = {e["tid"]: int(e["args"]["name"][5]) for e in events if e["name"] == "thread_name"}
    found = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"])
    return [[e for e in found if ranks[e["tid"]] == rank] for rank in range(2)]


def test_traces_merge_into_one_timeline(traces, tmp_path):
    output = tmp_path / "timeline.json"
    first, second = slices(tmp_path / "traces", tmp_path / "early.json", output=output)
    assert [e["name"] for e in first] == ["allreduce"] * 3 + ["recv (failed)"]
    assert [e["args"]["sequence"] for e in second] == [0, 1, 2]
    assert first[0]["ts"] == 0 and first[0]["args"]["call"] == "allreduce(float32[2])"
    assert len({e["tid"] for e in first}) == 3 and len({e["tid"] for e in second}) == 1
    assert slices(tmp_path / "early.json", output=output)[0][-1]["name"] == "recv (pending)"


def test_an_output_that_is_a_link_is_written_through(traces, tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "timeline.json"
    target.write_text("old")
    link.symlink_to(target)
    with target.open() as earlier_reader:
        assert all(slices(*traces, output=link))
        assert earlier_reader.read() == "old", "the file is replaced, and never half written"
    assert link.is_symlink() and "traceEvents" in target.read_text()


@pytest.mark.parametrize("wrong_by", [0, 3600, -3600])
def test_another_hosts_clock_is_brought_into_line(traces, tmp_path, wrong_by):
    output = tmp_path / "timeline.json"
    truth = slices(*traces, output=output)[1]
    trace = json.loads(traces[1].read_text())
    trace["clock"], status = "another", trace["status"]
    status["wall"] += wrong_by * 10**9
    status["now"] += 10**14
    for record in status["records"]:
        record["start"] += 10**14
        record["end"] += 10**14
    traces[1].write_text(json.dumps(trace, indent=1), encoding="utf-8-sig")
    first, second = slices(*traces, output=output)
    for one, other, true in zip(first, second, truth, strict=False):
        assert one["ts"] <= other["ts"] + other["dur"] and other["ts"] <= one["ts"] + one["dur"]
        assert abs(other["ts"] - true["ts"]) <= one["dur"] + other["dur"]


def test_what_is_not_a_trace_is_refused_by_name(traces, tmp_path):
    good, bad = traces[0].read_text(), tmp_path / "bad.json"
    for text, reason in [
        (good[:-20], "not JSON at line 1, column "),
        ('{"traceEvents": []}', "not written by save_trace"),
        (good.replace('"pgsdk_trace":1', '"pgsdk_trace":2'), "version 2, and this pgsdk reads 1"),
        (good.replace('"version":1', '"version":3'), "version 3, and this pgsdk reads 1"),
        ("[]", "it is a list, but must be an object"),
        ("[" * 10**6, "nested too deeply"),
    ]:
        bad.write_text(text)
        code, message = command("timeline", bad, "-o", tmp_path / "out")
        assert code == 2 and "bad.json" in message and reason in message
    os.truncate(bad, (256 << 20) + 1)
    assert "the limit is 268,435,456 bytes" in command("timeline", bad, "-o", tmp_path / "out")[1]
    assert "overwrite" in command("timeline", traces[0], "-o", traces[0])[1]
    assert "holds no file" in command("timeline", tmp_path)[1]
    assert "cannot write" in command("timeline", traces[0], "-o", "/dev/null/out")[1]
    assert traces[0].read_text() == good and not (tmp_path / "out").exists()


def test_a_bad_field_of_a_trace_is_named_with_what_it_must_be(traces, tmp_path):
    bad, missing = tmp_path / "bad.json", object()
    count = "but must be an integer from 0 to 2**64 - 1."
    for path, value, reason in [
        ("status.records[2].bytes", "8", f'is "8", {count}'),
        ("status.records[2].bytes", True, f"is true, {count}"),
        ("status.records[1].start", missing, f"is missing, {count}"),
        ("status.records[1].end", float("nan"), f"is NaN, {count}"),
        ("status.records[0].shape[0]", -1, f"is -1, {count}"),
        ("status.records[0].shape", [1] * 1025, "has 1,025 items, and the limit is 1,024."),
        ("status.records[0].name", {"a": 1}, "is an object, but must be a string."),
        ("status.records[3]", None, "is null, but must be an object."),
        ("status.records", 3, "is 3, but must be a list."),
        ("status.totals[0].time", [], f"is a list, {count}"),
        ("status.rank", 2, "is 2, but must be an integer from 0 to 1."),
        ("status", missing, "is missing, but must be an object."),
        ("clock", 1.5, "is 1.5, but must be a string."),
        ("first_rank", -1, "is -1, but must be an integer from 0 to 1023."),
        ("status.now", "\x1b[2J\n\ud800", rf'is "\x1b[2J\n\ud800", {count}'),
        ("status.now", "x" * 10**6, f'is "{"x" * 200}...", {count}'),
        ("status.now", 10**999, f"is 1{'0' * 199}..., {count}"),
    ]:
        holder = trace = json.loads(traces[0].read_text())
        *steps, last = (int(key) if key.isdigit() else key for key in re.findall(r"\w+", path))
        for step in steps:
            holder = holder[step]
        holder[last] = value
        if value is missing:
            del holder[last]
        bad.write_text(json.dumps(trace))
        code, message = command("timeline", traces[1], bad, "-o", tmp_path / "out")
        assert code == 2 and f"{bad} is not a readable trace: {path} {reason}" in message


def test_doctor_reports_and_checks_both_transports(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    code, text = command("doctor")
    report = {line[:12].strip(): line[12:] for line in text.splitlines()}
    assert code == 0 and "FAILED" not in text, text
    assert report["torch"].startswith(torch.__version__)
    assert report["build cache"].endswith("is built") and report["compiler"]
    assert report["vectors"] in ("baseline", "NEON", "AVX2", "AVX-512")
    assert report["shm"].startswith("usable") and report["tcp"].startswith("usable")
    assert report["gpus"].startswith("none found")
