"""The client side of etcd v3's JSON gateway."""

import base64
import http.client
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pgsdk._common.errors import Error
from pgsdk._common.text import host_port, past_limit
from pgsdk.stores._connection import Connection, ProtocolError
from pgsdk.stores._url import Url

MAX_REPLY_BYTES = 64 << 20
# etcd turns these away before it applies anything, so the request can be sent again.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "revision in header is old")
# With these, the cluster has no leader, is behind or ran out of time. It may apply the request.
_UNAVAILABLE = (408, 429, 502, 503, 504)
_NO_GATEWAY = "it has no v3 JSON gateway. etcd needs 3.4 or later, and `enable-grpc-gateway: true`"
_COMMON_NAME = "with authentication on, etcd's gateway takes no certificate that has a Common Name"

Json = dict[str, Any]


def encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


@contextmanager
def parsing() -> Iterator[None]:
    """Reports a reply of the wrong shape as the server's fault."""
    try:
        yield
    except (Error, OSError):
        raise
    except (
        http.client.HTTPException,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ProtocolError(f"the reply is not from etcd's v3 gateway ({error!r})") from None


@dataclass(repr=False)
class Login:
    """The token that a store's connections share, as etcd takes 0.1 s to check a password."""

    url: Url
    token: str = ""


class _Reader(io.RawIOBase):
    """A connection as a file, from which `http.client` parses one response."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._connection.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Wire:
    """The protocol on one HTTP connection. Use it inside `parsing()`."""

    def __init__(self, login: Login, connection: Connection) -> None:
        self._login, self._connection = login, connection

    def ask(self, path: str, body: Json) -> Json:
        if self._login.url.username and not self._login.token:
            self._log_in()
        try:
            return self._exchange(path, body, self._login.token)
        except ProtocolError as error:
            if not self._login.token or not any(text in str(error) for text in _STALE_TOKEN):
                raise
        self._log_in()
        return self._exchange(path, body, self._login.token)

    def await_event(self, key: bytes, revision: int) -> None:
        """Blocks until `key` changes after `revision`. The connection cannot be reused."""
        watch = {"create_request": {"key": encode(key), "start_revision": revision + 1}}
        response = self._post("watch", watch, self._login.token)
        while line := response.readline(MAX_REPLY_BYTES):
            message = json.loads(line)
            if "error" in message:
                raise ConnectionError(f"the watch ended: {message['error']}")
            result = message["result"]
            if result.get("events") or int(result.get("compact_revision", 0)):
                return
            if result.get("canceled"):
                reason = str(result.get("cancel_reason"))
                if any(text in reason for text in _STALE_TOKEN):
                    return
                raise ProtocolError(f"the server refused a watch: {reason}")
        raise ConnectionError("the watch ended")

    def _log_in(self) -> None:
        url = self._login.url
        reply = self._exchange(
            "auth/authenticate", {"name": url.username, "password": url.password}
        )
        token = reply["token"]
        if not (token.isascii() and token.isprintable()):
            raise ProtocolError("the server's token is not plain text")
        self._login.token = token

    def _exchange(self, path: str, body: Json, token: str = "") -> Json:
        response = self._post(path, body, token)
        size = response.length or 0
        if size <= MAX_REPLY_BYTES:
            text = response.read(MAX_REPLY_BYTES + 1 if response.length is None else None)
            size = len(text)
        if size > MAX_REPLY_BYTES:
            raise ProtocolError(past_limit("the server's reply", size, MAX_REPLY_BYTES))
        if response.status != 200:
            reason = text.decode(errors="replace")
            if reason.startswith("{"):
                reason = json.loads(reason).get("message", reason)
            # A full database is a 429 too, and waiting does not help with that.
            if response.status in _UNAVAILABLE and "space exceeded" not in reason:
                raise ConnectionError(f"HTTP {response.status}: {reason}")
            if response.status == 404 and "page not found" in reason:
                reason = _NO_GATEWAY
            elif "CommonName" in reason:
                reason = _COMMON_NAME
            raise ProtocolError(f"the server refused (HTTP {response.status}): {reason}")
        reply: Json = json.loads(text)
        if "header" not in reply:
            raise ProtocolError("the reply is not from etcd's v3 gateway")
        return reply

    def _post(self, path: str, body: Json, token: str) -> http.client.HTTPResponse:
        data = json.dumps(body).encode()
        lines = [
            f"POST /v3/{path} HTTP/1.1",
            f"Host: {host_port(self._login.url.host, self._login.url.port)}",
            "Content-Type: application/json",
            # A member that is cut off from the leader then says so, and keeps no call waiting.
            "Grpc-Metadata-hasleader: true",
            f"Content-Length: {len(data)}",
            *([f"Authorization: {token}"] if token else []),
        ]
        self._connection.sendall("\r\n".join([*lines, "", ""]).encode() + data)
        response = http.client.HTTPResponse(_Reader(self._connection))  # type: ignore[arg-type]
        response.begin()
        return response
