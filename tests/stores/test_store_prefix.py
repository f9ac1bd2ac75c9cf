"""Prefixes, and what the rendezvous asks about a store."""

import itertools

import pytest
import torch.distributed as dist

from pgsdk import DeadlineError, UsageError
from pgsdk.stores import EtcdStore, FileStore, MemoryStore, PrefixStore, RedisStore
from pgsdk.stores._introspect import in_rendezvous, prefix_name, server_host
from pgsdk.stores._store import CLAIM_KEY


def test_plain_names_give_the_keys_that_torch_gives():
    root = MemoryStore()
    root.prefix("a").prefix("b").set("key", "v")
    assert root.list_keys() == ["a/b/key"]
    assert dist.PrefixStore("b", dist.PrefixStore("a", root)).get("key") == b"v"


def test_no_two_chains_share_a_key():
    words = ["a", "b", "a/b", "/", "%", "%2F", "%25", "a/"]
    chains = [c for length in (1, 2, 3) for c in itertools.product(words, repeat=length)]
    root = MemoryStore()
    for chain in chains:
        view = root
        for name in chain:
            view = view.prefix(name).clone()
        for key in [*words, CLAIM_KEY]:
            assert view.add(key, 1) == 1, (chain, key)
    assert set(words) <= set(root.prefix("%").list_keys())


@pytest.mark.parametrize("name", ["b", "100%"])
def test_torchs_prefix_and_ours_meet_on_the_claim(name):
    root = MemoryStore()
    assert dist.PrefixStore(name, root.prefix("a")).compare_set(CLAIM_KEY, "", "1") == b"1"
    assert root.prefix("a").prefix(name).compare_set(CLAIM_KEY, "", "2") == b"1"
    assert root.prefix("a").prefix(name).delete_key(CLAIM_KEY)
    assert root.list_keys() == []


@pytest.mark.parametrize(
    ("name", "store", "text"),
    [("", MemoryStore(), "empty"), (1, MemoryStore(), "str"), ("a", "tcp://", "Store, not str")],
)
def test_bad_arguments(name, store, text):
    with pytest.raises(UsageError, match=text):
        PrefixStore(name, store)


def test_the_key_limit_counts_the_prefix():
    with pytest.raises(UsageError, match="4,096 bytes"):
        MemoryStore().prefix("p" * 3000).set("k" * 3000, "")


def test_the_outermost_timeout_holds_through_torchs_wrapper():
    view = PrefixStore("b", dist.PrefixStore("a", MemoryStore(timeout=60)))
    view.set_timeout(0.05)
    with pytest.raises(DeadlineError, match=r"within 0\.05 s"):
        view.get("missing")


def test_a_view_goes_through_overridden_methods():
    class Counting(MemoryStore):
        calls = 0

        def compare_set(self, key, expected_value, desired_value):
            self.calls += 1
            return super().compare_set(key, expected_value, desired_value)

    root = Counting()
    root.prefix("a").compare_set("k", "", "v")
    assert root.calls == 1


def test_messages_escape_control_characters():
    with pytest.raises(DeadlineError) as caught:
        MemoryStore(timeout=0.01).prefix("a\x1b[2J").get("b\n")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("method", ["queue_pop", "queue_len"])
def test_queues_are_refused_by_name(method):
    with pytest.raises(UsageError, match=method):
        getattr(MemoryStore(), method)("q")


def wrapped(store):
    return PrefixStore("c", dist.PrefixStore("unknown", PrefixStore("a", store).prefix("b")))


def test_prefix_name():
    assert prefix_name(wrapped(MemoryStore())) == "a/b/c"
    assert prefix_name(MemoryStore().clone()) == prefix_name(dist.HashStore()) == ""


def test_server_host(tcp, tmp_path):
    assert server_host(wrapped(dist.TCPStore("localhost", tcp.port))) == "localhost"
    for store in (tcp, MemoryStore(), dist.HashStore()):
        assert server_host(wrapped(store)) == "127.0.0.1"
    assert server_host(wrapped(FileStore(tmp_path / "store"))) is None


def test_server_host_of_redis_and_etcd(redis_server, etcd_server):
    for store in (RedisStore(redis_server.url), EtcdStore(etcd_server.url)):
        assert server_host(wrapped(store)) == "127.0.0.1"


def test_in_rendezvous_leaves_other_stores_alone():
    store = dist.HashStore()
    with in_rendezvous(wrapped(store)):
        assert store.num_keys() == 0
