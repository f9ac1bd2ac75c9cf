"""Records what a release offers and what it writes, for the tests beside this file.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/record.py tests/released/NAME

Run it once for each release, with the test, bench and torchft extras, and commit the new folder.
Never change a release's folder afterwards. Only public names are used here, so that it runs on any
release. The host's name and its boot id are replaced by fixed ones while the samples are written.
"""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import redis
import torch
from support.store_servers import Etcd, Redis

import pgsdk

HOST = "sample-host"
BOOT = "00000000-0000-0000-0000-000000000000"
SECRET = "sample secret"
CLAIM = "pgsdk.claim"

# What `fill` leaves in a store, by chain of prefixes.
CONTENTS = {
    (): {"text": b"value"},
    ("job",): {"count": b"-3", "log": b"ab", "empty": b"", "bytes": bytes(range(256))},
    ("job", "a/b%"): {
        "k/\u00e9%": b"new",
        "lookalike": b"<pgsdk large value, read it with pgsdk; ",
    },
}
# More than etcd takes in one request.
LARGE = bytes(range(3)) * 400_000


def fill(store):
    store.set("text", "value")
    job = store.prefix("job")
    job.add("count", 2)
    job.add("count", -5)
    job.append("log", "a")
    job.append("log", "b")
    job.multi_set(["empty", "bytes", "deleted"], [b"", bytes(range(256)), b"x"])
    job.delete_key("deleted")
    inner = job.prefix("a/b%")
    for key, value in CONTENTS["job", "a/b%"].items():
        inner.set(key, "old")
        inner.compare_set(key, "old", value)


def record_stores(folder, scratch):
    with pgsdk.FileStore(folder / "file.store") as store:
        fill(store)
    with Redis(scratch) as server, redis.Redis("127.0.0.1", server.port) as client:
        fill(server.start().open())
        dump = {key.decode(): client.get(key).hex() for key in sorted(client.keys())}
        (folder / "redis.json").write_text(json.dumps(dump, indent=1) + "\n")
    with Etcd(scratch) as server:
        store = server.start().open()
        fill(store)
        store.prefix("large").set("value", LARGE)
        pairs = server.ask("kv/range", key=b"\0", range_end=b"\0")["kvs"]
        dump = {pair["key"]: pair.get("value", "") for pair in pairs}
        (folder / "etcd.json.gz").write_bytes(gzip.compress(json.dumps(dump).encode(), mtime=0))


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def record_claims(folder):
    store, claims = pgsdk.MemoryStore(timeout=60), {}
    for name, secret in (("plain", None), ("secret", SECRET)):
        view = store.prefix(name)
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(pgsdk.ProcessGroup, view, 0, 2, secret=secret)
            claims[f"forming-{name}"] = view.get(CLAIM)
            groups = [pgsdk.ProcessGroup(view, 1, 2, secret=secret), first.result()]
        claims[f"formed-{name}"] = view.get(CLAIM)
        on_each(pgsdk.ProcessGroup.close, groups)
    with pgsdk.Elastic(store.prefix("elastic")) as job:
        for step in job.steps(1):
            with step:
                claims["elastic"] = store.prefix("elastic").get(CLAIM)
    texts = {name: record.decode() for name, record in claims.items()}
    (folder / "claims.json").write_text(json.dumps(texts, indent=1) + "\n")


def record_traces(folder):
    """The traces have operations that succeeded, failed and are pending, in two epochs."""
    store = pgsdk.MemoryStore().prefix("job")

    def work(rank):
        with pgsdk.ProcessGroup(store, rank, 2, timeout=60) as pg:
            pg.allreduce(torch.ones(2, 3, dtype=torch.bfloat16)).wait()
            (pg.send if rank else pg.recv)(torch.ones(4), 1 - rank, tag=7).wait()
            with contextlib.suppress(pgsdk.MismatchError):
                pg.broadcast(torch.ones(1 + rank), 0).wait()
            pg.shrink()
            unmatched = pg.recv(torch.ones(1), 1 - rank, tag=9)
            pg.barrier().wait()
            pg.save_trace(folder / f"rank{rank}.pgsdk.json")
            pg.barrier().wait()
            pg.send(torch.ones(1), 1 - rank, tag=9).wait()
            unmatched.wait()

    on_each(work, [0, 1])


@contextlib.contextmanager
def anonymous_host():
    read_text = Path.read_text

    def read(path, *args, **kwargs):
        return BOOT if path.name == "boot_id" else read_text(path, *args, **kwargs)

    with mock.patch("socket.gethostname", lambda: HOST), mock.patch.object(Path, "read_text", read):
        yield


def python(folder, *words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout


def main(folder):
    folder.mkdir(exist_ok=True)
    os.environ["PGSDK_HOST"] = "127.0.0.1"
    (folder / "surface.json").write_bytes(
        python(folder, Path(__file__).resolve().with_stem("surface"))
    )
    if not (folder / "plugin.cpp").exists():
        shutil.copy(next(folder.parent.glob("*/plugin.cpp")), folder)
        print("Add this release's new C++ declarations to plugin.cpp.")
    with tempfile.TemporaryDirectory() as scratch:
        record_stores(folder, Path(scratch))
    with anonymous_host():
        record_claims(folder)
        record_traces(folder)
    python(folder, "-m", "pgsdk", "timeline", ".", "-o", "timeline.json")
    flags = "--ops allreduce --ranks 2 --sizes 4,16KiB --peers gloo,openmpi --seconds 0.05"
    python(folder, "-m", "pgsdk", "bench", *flags.split(), "--json", "bench.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
