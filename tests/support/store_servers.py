"""Real and fake servers on loopback, for the store tests."""

import base64
import contextlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection

import pytest

from pgsdk.stores import open_store
from support import ROOT

FETCHED = ROOT / ".servers"


def missing(what):
    reason = f"{what} is not installed; run tests/support/fetch_servers.sh"
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(*names):
    for name in names:
        if found := shutil.which(name) or shutil.which(name, path=FETCHED / name / "bin"):
            return found
    missing(" or ".join(names))


@contextlib.contextmanager
def reserved_port():
    """A port that refuses connections, and that the kernel gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Server(contextlib.ExitStack):
    """A server process that can be frozen and killed. `url` is known before `start()`."""

    def __init__(self, scheme, folder):
        super().__init__()
        self.folder = folder
        self.port = self.enter_context(reserved_port())
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.process = None
        self.callback(self.kill)

    def run(self, *command):
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], cwd=self.folder, stdout=log, stderr=log
            )
        return self

    def open(self, timeout=30):
        return self.enter_context(open_store(self.url, timeout=timeout))

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Redis(Server):
    def __init__(self, folder):
        self.program = program("redis-server", "valkey-server")
        super().__init__("redis", folder)

    def start(self, *extra):
        return self.run(
            self.program, "--bind", "127.0.0.1", "--port", self.port, "--save", "", *extra
        )

    def ask(self, command):
        """The words of the reply to a short command, from outside pgsdk."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            connection.sendall(command.encode() + b"\r\n")
            return connection.recv(1 << 16).decode().split()


class Etcd(Server):
    def __init__(self, folder):
        self.program = program("etcd")
        super().__init__("etcd", folder)
        self.peer = f"http://127.0.0.1:{self.enter_context(reserved_port())}"

    def start(self, *extra, scheme="http", cluster=None):
        members = ",".join(f"{member.port}={member.peer}" for member in cluster or [self])
        client = f"{scheme}://127.0.0.1:{self.port}"
        return self.run(
            self.program,
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={self.peer}",
            f"--initial-advertise-peer-urls={self.peer}",
            f"--name={self.port}",
            f"--initial-cluster={members}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            *extra,
        )

    def ask(self, path, token="", **body):
        """A request to the gateway, from outside pgsdk."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        headers = {"Authorization": token} if token else {}
        text = json.dumps(body, default=lambda data: base64.b64encode(data).decode())
        connection.request("POST", f"/v3/{path}", text, headers)
        with contextlib.closing(connection), connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            return json.load(reply)

    def under(self, folder):
        end = folder.removesuffix(b"/") + b"0"
        return self.ask("kv/range", key=folder, range_end=end, keys_only=True).get("kvs", [])

    def leads(self):
        status = self.ask("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]


class Tcp(Server):
    def __init__(self, folder):
        super().__init__("tcp", folder)

    def start(self):
        code = (
            "import signal, sys; from pgsdk.stores import open_store;"
            "store = open_store(sys.argv[1], is_server=True); signal.pause()"
        )
        return self.run(sys.executable, "-c", code, self.url)


@contextlib.contextmanager
def fake_server(serve):
    """Runs `serve(connection)` for each client in turn, then hangs up. Yields the port."""

    def loop():
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError):
                    connection.settimeout(30)
                    serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join(30)


class Relay(contextlib.ExitStack):
    """Stands between clients and `url`'s server, at its own `url`, and breaks connections."""

    def __init__(self, url):
        super().__init__()
        scheme, _, port = url.split(":")
        self.target = ("127.0.0.1", int(port))
        self.sent = []
        # The next request with these bytes in it ends its connection, once it has been answered.
        self.lose_reply_to = None
        # The next one with these ends its connection at once, and waits in `held` for `deliver`.
        self.hold = None
        self.held = []
        self.resets = 0
        self.connections = set()
        self.url = f"{scheme}://127.0.0.1:{self.enter_context(fake_server(self._accept))}"

    def reset(self):
        """Resets every connection, as a NAT or a load balancer may."""
        doomed = set(self.connections)
        self.resets += 1
        while doomed & self.connections:
            time.sleep(0.005)

    def deliver(self):
        server, data = self.held.pop()
        with server:
            server.sendall(data)
            assert server.recv(1 << 16)

    def _accept(self, client):
        near = client.dup()
        self.connections.add(near)
        threading.Thread(target=self._serve, args=[near, self.resets], daemon=True).start()

    def _serve(self, client, resets):
        # A client that closes with a reply unread resets the connection.
        with client, contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            self._pump(client, server, resets)
        self.connections.discard(client)

    def _pump(self, client, server, resets):
        doomed = False
        while self.resets == resets:
            for source in select.select([client, server], [], [], 0.01)[0]:
                data = source.recv(1 << 16)
                if not data or (doomed and source is server):
                    return
                if source is client:
                    self.sent.append(data)
                    if self.hold and self.hold in data:
                        self.hold = None
                        self.held.append((server.dup(), data))
                        return
                    if self.lose_reply_to and self.lose_reply_to in data:
                        doomed, self.lose_reply_to = True, None
                (server if source is client else client).sendall(data)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
