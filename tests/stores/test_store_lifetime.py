"""Garbage collection, fork and exit."""

import gc
import os
import socket
import subprocess
import sys
import weakref

import pytest
import torch.distributed as dist

from pgsdk import StoreError
from pgsdk.stores import MemoryStore, TCPStore, open_store
from pgsdk.stores._introspect import in_rendezvous


@pytest.fixture
def python():
    """Starts a script with pipes to it. Forking is done there, away from pytest's threads."""
    children = []

    def start(code, *args):
        command = [sys.executable, "-u", "-c", code, *map(str, args)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(subprocess.Popen(command, text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def test_a_dropped_server_frees_its_port_without_the_collector():
    gc.disable()
    try:
        port = TCPStore("127.0.0.1", 0, is_server=True).prefix("a").underlying_store.port
        with socket.create_server(("127.0.0.1", port)) as successor:
            assert successor.getsockname()[1] == port
    finally:
        gc.enable()


def test_a_store_lives_as_long_as_torch_holds_it():
    cycle = [TCPStore("127.0.0.1", 0, is_server=True).prefix("a")]
    cycle.append(cycle)
    server = weakref.ref(cycle[0].underlying_store)
    holder = dist.PrefixStore("b", cycle[0])
    del cycle
    gc.collect()
    MemoryStore()
    assert holder.add("n", 1) == 1
    del holder
    MemoryStore()  # Making any store frees those that torch has let go of.
    assert server() is None


def test_descriptors_stay_flat(tcp, redis_server, etcd_server, tmp_path):
    urls = [redis_server.url, etcd_server.url, (tmp_path / "store").as_uri()]

    def churn():
        for url in urls:
            open_store(url).check(["k"])
        with TCPStore("127.0.0.1", 0, is_server=True) as server:
            TCPStore("127.0.0.1", server.port).check(["k"])
        gc.collect()
        return len(os.listdir("/dev/fd"))

    assert churn() >= max(churn() for _ in range(3))


FORK = """
import os, sys, threading, torch.distributed as dist
from pgsdk import UsageError
from pgsdk.stores import *

memory, server = MemoryStore(), TCPStore("127.0.0.1", 0, is_server=True)
stores = [server, *map(open_store, sys.argv[1:])]
for store in stores:
    threading.Thread(target=store.get, args=["never"], daemon=True).start()
dist.init_process_group("gloo", store=server.prefix("gloo"), rank=0, world_size=1)
dist.destroy_process_group()
for ending in ("exit", "close"):
    pid = os.fork()
    for _ in range(20):
        for store in stores:
            store.add("n", 1)
    if not pid:
        try:
            memory.set("k", "v")
        except UsageError:
            for store in stores * (ending == "close"):
                store.close()
            sys.exit(0)
        sys.exit(1)
    assert os.waitpid(pid, 0)[1] == 0
print([store.add("n", 0) for store in stores])
"""


def test_forked_children_use_close_and_exit(
    python, redis_server, etcd_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    urls = [redis_server.url + "/fork", etcd_server.url + "/fork", (tmp_path / "store").as_uri()]
    child = python(FORK, *urls)
    out, err = child.communicate(timeout=120)
    assert (child.returncode, out.splitlines()[-1:]) == (0, ["[80, 80, 80, 80]"]), err
    assert "Traceback" not in err


ORPHAN = """
import os, sys
from pgsdk.stores import TCPStore

assert "redis" not in sys.modules
server = TCPStore("127.0.0.1", 0, is_server=True)
print(server.port)
server.get("connected")
if not os.fork():
    print("forked")
sys.stdin.read()
"""


def test_what_a_forked_child_leaks_is_never_destroyed(python):
    script = python("""
import functools, gc, os
from pgsdk._common import fork

def server(name):
    return type("Server", (), {"__del__": staticmethod(functools.partial(os.write, 1, name))})()

fork.leak(server(b"leaked"))
kept = server(b"kept")
gc.collect()
""")
    assert script.communicate(timeout=100) == ("kept", "")


def test_a_forked_child_does_not_hide_the_servers_death(python):
    parent = python(ORPHAN)
    port = int(parent.stdout.readline())
    client = TCPStore("127.0.0.1", port, timeout=30)
    client.set("connected", "")
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    parent.wait()
    with pytest.raises(StoreError):
        client.get("k")
    socket.create_server(("127.0.0.1", port)).close()


EXIT = """
import atexit
from pgsdk.stores import TCPStore, _tcp_server

_tcp_server.LINGER_SECONDS = 60
server = TCPStore("127.0.0.1", 0, is_server=True)
print(server.port)
server.get("inside")
atexit.register(print, "exiting")
"""


def test_an_exiting_server_waits_for_clients_in_a_rendezvous(python):
    process = python(EXIT)
    client = TCPStore("127.0.0.1", int(process.stdout.readline()), timeout=30)
    with in_rendezvous(client):
        client.set("inside", "")
        assert process.stdout.readline() == "exiting\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        assert client.add("n", 1) == 1
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


# Python clears the modules that are still alive at exit, the last imported first.
OUTLIVES_ITS_MODULE = """
import json, sys
from pgsdk.stores import TCPStore

json.kept = TCPStore("127.0.0.1", 0, is_server=True).prefix("view")
sys.kept = list(sys.modules.values())
"""


def test_a_store_that_outlives_its_module_ends_quietly(python):
    process = python(OUTLIVES_ITS_MODULE)
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)
