"""URLs and open_store."""

import random
import traceback

import pytest

from pgsdk import ClosedError, StoreError, UsageError
from pgsdk.stores import EtcdStore, FileStore, RedisStore, TCPStore, open_store
from pgsdk.stores._url import Url, parse


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (" TCP://h:1/a/b/ ", Url("tcp", "h", 1, names=("a", "b"))),
        ("tcp://[::1]:1/a%2Fb", Url("tcp", "::1", 1, names=("a/b",))),
        ("tcp://[fe80::1%25lo]:1/0", Url("tcp", "fe80::1%lo", 1, names=("0",))),
        ("redis://h/", Url("redis", "h", 6379)),
        ("redis://:p@ss@h:1/2/3", Url("redis", "h", 1, "", "p@ss", 2, names=("3",))),
        ("etcd://u:p%2F@h/job", Url("etcd", "h", 2379, "u", "p/", names=("job",))),
        ("etcds://h?ssl_ca_certs=/a", Url("etcds", "h", 2379, options={"ssl_ca_certs": "/a"})),
        ("file:///a%20b?prefix=x/y", Url("file", path="/a b", names=("x", "y"))),
    ],
)
def test_good_urls(text, url):
    assert parse(text) == url


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "str"),
        ("h:1", "starts with"),
        ("http://h:1", "starts with"),
        ("tcp://h", "port"),
        ("tcp://h:65536", "port"),
        ("tcp://::1:5", "brackets"),
        ("tcp://u:s3cret@h:1", "no user"),
        ("tcp://h:1/a//b", "empty name"),
        ("tcp://h:1/%ff", "UTF-8"),
        ("file://relative/path", "absolute"),
        ("redis://u:s3cret", "host:port"),
        ("redis://u:1/s3cret@h", "%2F"),
        ("redis://u:s3cret#@h", "#"),
        ("redis://h?password=s3cret", "no options"),
        ("rediss://h?s3cret", "ssl_ca_certs"),
        ("rediss://h?ssl_keyfile=k", "ssl_certfile"),
    ],
)
def test_bad_urls(text, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        parse(text)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_store_class_takes_its_own_scheme_and_no_prefix():
    with pytest.raises(UsageError, match="redis://"):
        RedisStore("etcd://127.0.0.1")
    with pytest.raises(UsageError, match="open_store"):
        EtcdStore("etcd://127.0.0.1/job")


def test_the_prefix_is_a_chain_and_closing_frees_the_server():
    with open_store("tcp://127.0.0.1:0/a/b", is_server=True) as store:
        client = TCPStore("127.0.0.1", store.underlying_store.port)
        store.set("k", "v")
        assert client.prefix("a").prefix("b").get("k") == b"v"
    with pytest.raises(ClosedError):
        store.get("k")
    with pytest.raises(StoreError):
        client.get("k")


def test_file_url(tmp_path):
    url = (tmp_path / "a store").as_uri()
    open_store(url + "?prefix=a/b").set("k", "v")
    assert FileStore(tmp_path / "a store").list_keys() == ["a/b/k"]
    with pytest.raises(UsageError, match="tcp://"):
        open_store(url, is_server=True)


def test_fuzz_urls_parse_or_are_refused_and_never_show_the_password():
    rng = random.Random(2)
    junk = [*"/:@?#&=%[]. \n\0\xe9\u0663\udc80", "%00", "%ff", "9" * 30, "::1", "7", "ssl_keyfile="]
    parsed = 0
    for _ in range(5000):
        parts = ["s3cret", "s3cret", "@", "host", ":1", "/0", "/a", "?ssl_ca_certs=f"]
        parts = parts[: rng.randint(4, len(parts))]
        for _ in range(rng.randint(0, 3)):
            parts.insert(rng.randint(0, len(parts)), rng.choice(junk))
        text = rng.choice(["rediss", "redis", "etcd", "etcds", "tcp"]) + "://u:" + "".join(parts)
        try:
            shown = repr(url := parse(text)) + str(url)
            parsed += 1
        except UsageError as error:
            shown = str(error)
        assert "s3cret" not in shown and shown.isprintable(), text
    assert 500 < parsed < 4500
