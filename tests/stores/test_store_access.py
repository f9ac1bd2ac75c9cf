"""Passwords and TLS, against real servers."""

import re
import subprocess
import traceback
from urllib.parse import quote

import pytest
from support import ROOT
from support.store_servers import Etcd, Redis, fake_server, program

from pgsdk import StoreError, UsageError
from pgsdk.stores import open_store

PASSWORD = "s3cret/@:#?x"
MANUAL = (ROOT / "docs/stores.md").read_text()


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
        assert (store.add("k", 1), store.append("k", "2")) == (1, None)
        assert store.compare_set("k", "12", "3") == b"3"
        assert store.list_keys() == ["k"] and store.delete_key("k")
        assert "s3cret" not in repr(store) + repr(vars(store))


def self_signed(folder, subject):
    """A self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj {subject}"
    extra = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([program("openssl"), *words.split(), *extra], check=True, timeout=60)
    return certificate, key


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"), "/CN=test")


def check_tls(url, pem, threads):
    options = "?ssl_ca_certs={0}&ssl_certfile={0}&ssl_keyfile={1}".format(*pem)
    use(url + options, threads)
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(url)
    assert "mismatch" in refusal(url.replace("127.0.0.1", "localhost") + options)
    assert "ssl_ca_certs" in refusal(f"{url}?ssl_ca_certs={pem[0]}.missing", UsageError)


def test_redis_password(tmp_path, threads):
    with Redis(tmp_path) as server:
        rules = re.search(r"ACL SETUSER job on >PASSWORD (.*)", MANUAL)[1].split()
        user = ["--user", "job", "on", f">{PASSWORD}2", *rules]
        server.start("--requirepass", PASSWORD, *user)
        use(with_login(server.url, "", PASSWORD), threads)
        use(with_login(server.url, "job", PASSWORD + "2") + "/2", threads)
        assert "authentication failed" in refusal(with_login(server.url, "job", PASSWORD))
        assert "authentication failed" in refusal(server.url)


def test_redis_tls(tmp_path, pem, threads):
    with Redis(tmp_path) as server:
        files = ["--tls-cert-file", pem[0], "--tls-ca-cert-file", pem[0], "--tls-key-file", pem[1]]
        server.start("--port", 0, "--tls-port", server.port, *files)
        check_tls(server.url.replace("redis", "rediss"), pem, threads)


def require_logins(server):
    """Sets up the manual's user, and gives root's token."""
    folder = re.search(r"grant-permission pgsdk --prefix=true readwrite (.*)/", MANUAL)[1].encode()
    permission = {"permType": "READWRITE", "key": folder + b"/", "range_end": folder + b"0"}
    for user, role in [("root", "root"), ("job", "pgsdk")]:
        server.ask("auth/user/add", name=user, password=PASSWORD)
        server.ask("auth/role/add", name=role)
        server.ask("auth/user/grant", user=user, role=role)
    server.ask("auth/role/grant", name="pgsdk", perm=permission)
    server.ask("auth/enable")
    return server.ask("auth/authenticate", name="root", password=PASSWORD)["token"]


@pytest.mark.parametrize("tokens", ["simple", "jwt"])
def test_etcd_password(tmp_path, pem, threads, tokens):
    if tokens == "jwt":
        tokens += f",priv-key={pem[1]},sign-method=HS256"
    with Etcd(tmp_path) as server:
        server.start("--bcrypt-cost=4", f"--auth-token={tokens}").open()
        token = require_logins(server)
        url = with_login(server.url, "job", PASSWORD)
        use(url, threads)
        assert "authentication failed" in refusal(with_login(server.url, "job", PASSWORD + "2"))
        assert "user name is empty" in refusal(server.url)

        with open_store(url) as store:
            # Setting a password revokes the user's tokens, as their expiry does.
            server.ask("auth/user/changepw", token, name="job", password=PASSWORD)
            assert store.add("n", 1) == 1


def test_etcd_with_a_password_and_a_client_certificate(tmp_path, pem, threads):
    with Etcd(tmp_path) as server:
        server.start("--bcrypt-cost=4").open()
        require_logins(server)
        server.kill()
        nameless = self_signed(tmp_path, "/O=test")
        both = tmp_path / "both.pem"
        both.write_text(pem[0].read_text() + nameless[0].read_text())
        files = [f"--cert-file={nameless[0]}", f"--key-file={nameless[1]}"]
        server.start(*files, f"--trusted-ca-file={both}", "--client-cert-auth", scheme="https")
        url = with_login(server.url.replace("etcd", "etcds"), "job", PASSWORD)
        url += f"?ssl_ca_certs={both}&ssl_certfile={{}}&ssl_keyfile={{}}"
        use(url.format(*nameless), threads)
        assert "no certificate that has a Common Name" in refusal(url.format(*pem))


def test_etcd_without_its_gateway(tmp_path):
    with Etcd(tmp_path) as server:
        server.start("--enable-grpc-gateway=false")
        assert "enable-grpc-gateway: true" in refusal(server.url)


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
