"""Passwords and TLS, against real servers."""

import json
import subprocess
import traceback
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest
from store_servers import Etcd, Redis, fake_server, program

from pgsdk import StoreError, UsageError
from pgsdk.stores import open_store

PASSWORD = "s3cret/@:#?x"


def with_login(url, user, password):
    return url.replace("://", f"://{user}:{quote(password, safe='')}@")


def refusal(url, kind=StoreError):
    with pytest.raises(kind) as caught:
        open_store(url, timeout=30)
    text = "".join(traceback.format_exception(caught.value))
    assert "s3cret" not in text
    return text


def use(url, threads):
    with open_store(url, timeout=30) as store:
        getting = threads.submit(store.get, "k")
        with pytest.raises(TimeoutError):
            store.wait(["k"], 0.05)
        store.set("k", bytes(2 << 20))
        assert getting.result() == bytes(2 << 20)
        assert store.delete_key("k")
        assert "s3cret" not in repr(store) + repr(vars(store))


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = folder / "cert.pem", folder / "key.pem"
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    extra = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([program("openssl"), *words.split(), *extra], check=True, timeout=60)
    return certificate, key


def check_tls(url, pem, threads):
    options = "?ssl_ca_certs={0}&ssl_certfile={0}&ssl_keyfile={1}".format(*pem)
    use(url + options, threads)
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(url)
    assert "mismatch" in refusal(url.replace("127.0.0.1", "localhost") + options)
    assert "ssl_ca_certs" in refusal(f"{url}?ssl_ca_certs={pem[0]}.missing", UsageError)


def test_redis_password(tmp_path, threads):
    with Redis(tmp_path) as server:
        user = ["--user", "job", "on", f">{PASSWORD}2", "~pgsdk:*", "&pgsdk:*", "+@all"]
        server.start("--requirepass", PASSWORD, *user)
        use(with_login(server.url, "", PASSWORD), threads)
        use(with_login(server.url, "job", PASSWORD + "2"), threads)
        assert "authentication failed" in refusal(with_login(server.url, "job", PASSWORD))
        assert "authentication failed" in refusal(server.url)


def test_redis_tls(tmp_path, pem, threads):
    with Redis(tmp_path) as server:
        files = ["--tls-cert-file", pem[0], "--tls-ca-cert-file", pem[0], "--tls-key-file", pem[1]]
        server.start("--port", 0, "--tls-port", server.port, *files)
        check_tls(server.url.replace("redis", "rediss"), pem, threads)


def test_etcd_password(tmp_path, threads):
    def administer(path, token="", **body):
        connection = HTTPConnection("127.0.0.1", server.port, timeout=30)
        headers = {"Authorization": token} if token else {}
        connection.request("POST", f"/v3/auth/{path}", json.dumps(body), headers)
        with closing(connection), connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            return json.load(reply)

    with Etcd(tmp_path) as server:
        server.start("--bcrypt-cost=4").open()
        administer("user/add", name="root", password=PASSWORD)
        administer("role/add", name="root")
        administer("user/grant", user="root", role="root")
        administer("enable")
        url = with_login(server.url, "root", PASSWORD)
        use(url, threads)
        assert "authentication failed" in refusal(with_login(server.url, "root", PASSWORD + "2"))
        assert "user name is empty" in refusal(server.url)

        with open_store(url) as store:
            # Setting a password revokes the user's tokens, as their expiry does.
            token = administer("authenticate", name="root", password=PASSWORD)["token"]
            administer("user/changepw", token, name="root", password=PASSWORD)
            assert store.add("n", 1) == 1


def test_etcd_tls(tmp_path, pem, threads):
    with Etcd(tmp_path) as server:
        files = [f"--cert-file={pem[0]}", f"--trusted-ca-file={pem[0]}", f"--key-file={pem[1]}"]
        server.start(*files, "--client-cert-auth", scheme="https")
        check_tls(server.url.replace("etcd", "etcds"), pem, threads)


def test_a_server_that_echoes_the_password_does_not_get_it_shown():
    def serve(connection):
        while connection.recv(1 << 16):
            connection.sendall(b"-ERR \x1b[2J no such command: %s\r\n" % PASSWORD.encode())

    with fake_server(serve) as port:
        text = refusal(with_login(f"redis://127.0.0.1:{port}", "", PASSWORD))
    assert r"\x1b[2J no such command: ***" in text
