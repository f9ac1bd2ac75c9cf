"""What a release wrote still opens, whole. record.py wrote the samples with that release."""

import gzip
import hmac
import json
import os
import shutil
from pathlib import Path

import pytest
import redis
from record import CLAIM, CONTENTS, HOST, LARGE, SECRET
from support.harness import assert_works, fails
from support.store_servers import Etcd, Redis

import pgsdk
from pgsdk.__main__ import main
from pgsdk._cli.bench.plan import Plan
from pgsdk._cli.bench.report import to_json

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def check_contents(store):
    for names, expected in CONTENTS.items():
        view = store
        for name in names:
            view = view.prefix(name)
        keys = [key for key in view.list_keys() if names or "/" not in key]
        assert dict(zip(keys, view.multi_get(keys), strict=True)) == expected
    assert store.prefix("job").add("count", 4) == 1


def test_a_file_store(release, tmp_path):
    with pgsdk.FileStore(shutil.copy(release / "file.store", tmp_path)) as store:
        check_contents(store)


def test_the_keys_of_a_redis_server(release, tmp_path):
    dump = json.loads((release / "redis.json").read_text())
    with Redis(tmp_path) as server, redis.Redis("127.0.0.1", server.port) as client:
        store = server.start().open()
        client.mset({key: bytes.fromhex(value) for key, value in dump.items()})
        check_contents(store)


def test_the_keys_of_an_etcd_server(release, tmp_path):
    dump = json.loads(gzip.decompress((release / "etcd.json.gz").read_bytes()))
    with Etcd(tmp_path) as server:
        store = server.start().open()
        for key, value in dump.items():
            server.ask("kv/put", key=key, value=value)
        check_contents(store)
        assert store.prefix("large").get("value") == LARGE


@pytest.fixture
def claims(release):
    texts = json.loads((release / "claims.json").read_text())
    return {name: text.encode() for name, text in texts.items()}


@pytest.fixture
def command(capsys):
    """Runs a command of `python -m pgsdk`, and gives its exit code and all that it printed."""
    return lambda *words: (main([str(word) for word in words]), "".join(capsys.readouterr()))


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("forming-plain", "forming"),
        ("forming-secret", "forming"),
        ("formed-plain", "formed with 2 ranks"),
        ("formed-secret", "formed with 2 ranks"),
        ("elastic", "an elastic job of 1 worker"),
    ],
)
def test_a_claim_from_another_host_is_read_respected_and_released(
    claims, name, headline, command, tmp_path, monkeypatch
):
    url = (tmp_path / "store").as_uri()
    store = pgsdk.open_store(url).prefix("job")
    store.set(CLAIM, claims[name])
    assert ("another secret" in command("inspect", url)[1]) == ("secret" in name)
    if "secret" in name:
        monkeypatch.setenv("PGSDK_SECRET", SECRET)
    code, text = command("inspect", url)
    assert code == 0 and f'prefix "job": {headline}' in text and "another secret" not in text
    for member in json.loads(claims[name].split(b" ", 2)[2])["members"]:
        assert f"(pid {member['pid']} on {HOST}) cannot be reached" in text
    if name.startswith("formed"):
        with fails(pgsdk.PrefixInUseError, HOST):
            pgsdk.ProcessGroup(store, 0, 1, timeout=3)
    assert command("release", url, "job")[0] == 1
    assert store.get(CLAIM) == claims[name]
    assert command("release", url, "job", "--force")[0] == 0
    assert not store.check([CLAIM])


def moved_to_this_host(record, secret):
    """The record as its writers, who have exited, would have written it here."""

    def signed(body):
        signature = hmac.new(secret, b"6:record%d:%s" % (len(body), body), "sha256").hexdigest()
        return b"pgsdk/1 %s %s" % (signature.encode(), body)

    body = record.split(b" ", 2)[2]
    assert signed(body) == record
    fields = json.loads(body)
    for member in fields["members"]:
        member["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        member["network"] = os.stat("/proc/self/ns/net").st_ino
    return signed(json.dumps(fields, separators=(",", ":")).encode())


@pytest.mark.parametrize("name", ["forming-plain", "formed-plain", "formed-secret"])
def test_a_new_group_takes_over_the_claim_of_a_dead_job(claims, name):
    secret = SECRET if "secret" in name else None
    store = pgsdk.MemoryStore()
    store.set(CLAIM, moved_to_this_host(claims[name], (secret or "").encode()))
    with pgsdk.ProcessGroup(store, 0, 1, timeout=30, secret=secret) as pg:
        assert_works(pg)
    assert store.list_keys() == []


def test_traces_merge_into_the_same_timeline(release, command, tmp_path):
    code, text = command("timeline", release, "-o", tmp_path / "timeline.json")
    assert code == 0, text
    merged, released = (json.loads((f / "timeline.json").read_text()) for f in (tmp_path, release))
    assert merged == released
    states = {event["args"].get("state") for event in merged["traceEvents"]}
    assert states >= {"done", "failed", "pending"}


def test_the_same_timings_give_the_same_benchmark_json(release):
    """Only the machine, the time and the verdicts, which benchmarks/targets.py adds, may differ."""
    released = json.loads((release / "bench.json").read_text())
    rows = [{k: v for k, v in row.items() if k != "targets"} for row in released["rows"]]
    plan = Plan(2, ["allreduce"], [row["bytes"] for row in rows], cpus=[0], **released["settings"])
    written = json.loads(to_json(plan, rows))
    assert written.keys() >= released.keys()
    assert written["machine"].keys() >= released["machine"].keys()
    assert written["versions"].keys() >= {"pgsdk", "python", "torch", "mpi4py"}
    assert written["format_version"] == released["format_version"]
    assert written["settings"] == released["settings"]
    assert written["rows"] == [row | {"targets": {}} for row in released["rows"]]
    unjudged = {"never_slower": None, "mean_met": None}
    assert written["sweeps"] == [
        sweep | unjudged | {"mean": pytest.approx(sweep["mean"])} for sweep in released["sweeps"]
    ]
