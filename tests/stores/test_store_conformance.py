"""The public suite, on every store."""

import threading

import pytest
import torch.distributed as dist

from pgsdk.stores import EtcdStore, FileStore, MemoryStore, PrefixStore, RedisStore, Store, TCPStore
from pgsdk.testing._store_suite import StoreConformance


def emptied(store):
    for key in store.list_keys():
        store.delete_key(key)
    return store


class TestMemory(StoreConformance):
    def make_store(self):
        return MemoryStore()


class TestTCP(StoreConformance):
    def make_store(self):
        return TCPStore("127.0.0.1", 0, is_server=True)

    def connect(self, store):
        return TCPStore("127.0.0.1", store.port)


class TestFile(StoreConformance):
    @pytest.fixture(autouse=True)
    def _path(self, tmp_path):
        self.path = tmp_path / "store"

    def make_store(self):
        return FileStore(self.path)

    def connect(self, store):
        return FileStore(self.path)


class TestRedis(StoreConformance):
    @pytest.fixture(autouse=True)
    def _url(self, redis_server):
        self.url = redis_server.url

    def make_store(self):
        return emptied(RedisStore(self.url, timeout=30))

    def connect(self, store):
        return RedisStore(self.url)


class TestEtcd(StoreConformance):
    @pytest.fixture(autouse=True)
    def _url(self, etcd_server):
        self.url = etcd_server.url

    def make_store(self):
        return emptied(EtcdStore(self.url, timeout=30))

    def connect(self, store):
        return EtcdStore(self.url)


class TestPrefixOverOurs(StoreConformance):
    def make_store(self):
        return TCPStore("127.0.0.1", 0, is_server=True).prefix("a/b").prefix("c")


class TestPrefixOverTorch(StoreConformance):
    def make_store(self):
        return PrefixStore("ours", dist.PrefixStore("theirs", dist.HashStore()))


class DictStore(Store):
    """The example in the manual."""

    def __init__(self):
        super().__init__()
        self.data, self.lock = {}, threading.Lock()

    def _read(self, key, call):
        return self.data.get(key)

    def _swap(self, key, old, new, call):
        with self.lock:
            if self.data.get(key) != old:
                return False
            if new is None:
                del self.data[key]
            else:
                self.data[key] = new
            return True

    def _keys(self, call):
        return list(self.data)


class TestUserSubclass(StoreConformance):
    def make_store(self):
        return DictStore()


def test_the_suite_catches_a_swap_that_does_not_compare():
    class Careless(DictStore):
        def _compare_set(self, key, expected, desired, call):
            self.data[key] = desired
            return desired

    suite = StoreConformance()
    suite.make_store = Careless
    suite.setup_method()
    with pytest.raises(AssertionError, match="got b'new', expected b'old'"):
        suite.test_compare_set()
    suite.teardown_method()
