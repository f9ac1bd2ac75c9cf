"""Real and fake servers on loopback, for the store tests."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pgsdk.stores import open_store

FETCHED = Path(__file__).parents[2] / ".servers"


def missing(what):
    reason = f"{what} is not installed; run tests/fetch_servers.sh"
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


class Etcd(Server):
    def __init__(self, folder):
        self.program = program("etcd")
        super().__init__("etcd", folder)
        self.peer = f"http://127.0.0.1:{self.enter_context(reserved_port())}"

    def start(self, *extra, scheme="http"):
        client = f"{scheme}://127.0.0.1:{self.port}"
        return self.run(
            self.program,
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={self.peer}",
            f"--initial-advertise-peer-urls={self.peer}",
            f"--initial-cluster=default={self.peer}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            *extra,
        )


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
