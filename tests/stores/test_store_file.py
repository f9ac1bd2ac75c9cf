"""FileStore: its file, its lock and its format."""

import fcntl
import os
import random
import stat
import struct
import zlib

import pytest

from pgsdk import DeadlineError, StoreError, UsageError
from pgsdk.stores import FileStore, _file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def test_keys_outlive_the_store_in_a_private_file(path):
    with FileStore(path) as store:
        store.set("k", "v")
    assert FileStore(str(path)).get("k") == b"v"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_empty_file_is_taken_and_any_other_is_left_alone(path):
    path.touch()
    assert FileStore(path).add("n", 1) == 1
    path.write_text("my thesis " * 10)
    with pytest.raises(StoreError, match="not a pgsdk FileStore"):
        FileStore(path)
    assert path.read_text() == "my thesis " * 10


def test_bad_paths(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name, text in [(".", "directory"), ("a/b", "No such file"), ("fifo", "regular file")]:
        with pytest.raises(StoreError, match=text):
            FileStore(tmp_path / name)
    for bad in ("", None, "a\0"):
        with pytest.raises(UsageError, match="path"):
            FileStore(bad)


def test_a_deleted_file_is_an_error(path):
    store = FileStore(path)
    path.unlink()
    with pytest.raises(StoreError, match="No such file"):
        store.set("k", "v")


def test_a_lock_that_is_never_released_does_not_hold_the_deadline(path):
    store = FileStore(path, timeout=0.1)
    with open(path) as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with pytest.raises(DeadlineError):
            store.set("k", "v")


def test_the_file_stays_small_and_right_under_racing_rewrites(path, threads):
    def work(index):
        with FileStore(path) as store:
            for _ in range(100):
                store.set(f"scratch{index}", bytes(4096))
                store.add("n", 1)

    FileStore(path)
    path.chmod(0o660)
    list(threads.map(work, range(4)))
    assert FileStore(path).get("n") == b"400"
    assert path.stat().st_size < 200_000
    assert (stat.S_IMODE(path.stat().st_mode), os.listdir(path.parent)) == (0o660, ["store"])


def test_a_write_that_waited_for_the_lock_goes_to_the_compacted_file(path, monkeypatch):
    store, lock = FileStore(path), _file._lock

    def lock_after_a_compaction(fd, call):
        monkeypatch.undo()
        while os.path.samestat(os.fstat(fd), path.stat()):
            FileStore(path).set("scratch", bytes(1 << 15))
        lock(fd, call)

    monkeypatch.setattr(_file, "_lock", lock_after_a_compaction)
    store.set("k", "v")
    assert FileStore(path).list_keys() == ["k", "scratch"]


def test_another_format_version_is_named(path):
    FileStore(path)
    data = path.read_bytes()
    path.write_bytes(data[:8] + b"\2" + data[9:])
    with pytest.raises(StoreError, match="format 2"):
        FileStore(path)


def test_a_length_past_the_limit_is_named(path):
    FileStore(path)
    fields = struct.pack("<IIII", 1, 2**31, 0, 0)
    path.write_bytes(path.read_bytes() + fields + struct.pack("<I", zlib.crc32(fields)))
    with pytest.raises(StoreError, match="256 MiB"):
        FileStore(path)


def test_a_writer_killed_at_any_byte_loses_only_its_own_write(path):
    store = FileStore(path)
    store.set("kept", "1")
    before = path.stat().st_size
    store.set("unfinished", "a value that is longer than the whole next write, padding included")
    data = path.read_bytes()
    for length in range(before, len(data)):
        path.write_bytes(data[:length])
        FileStore(path).set("x", "")
        assert FileStore(path).list_keys() == ["kept", "x"]


def test_fuzz_damage_is_never_read_as_data(path):
    rng = random.Random(1)
    contents = {f"key{n}": rng.randbytes(n * 3) for n in range(8)}
    FileStore(path).multi_set(contents, contents.values())
    data = path.read_bytes()
    refused = 0
    for _ in range(500):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(data))] ^= rng.randint(1, 255)
        path.write_bytes(damaged)
        try:
            store = FileStore(path)
            assert {key: store.get(key) for key in store.list_keys()} == contents
        except StoreError:
            refused += 1
    assert refused > 400
