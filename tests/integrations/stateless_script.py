"""One script for vLLM's stateless groups and for pgsdk's. `module` is all that differs."""

import collections
import importlib
import socket

import torch
import torch.distributed as dist

HOST = "127.0.0.1"


def meeting_place(store, rank, name):
    """Rank 0's bound socket, and its port."""
    listener = socket.create_server((HOST, 0)) if rank == 0 else None
    if listener:
        store.set(name, str(listener.getsockname()[1]))
    return listener, int(store.get(name))


def script(store, rank, size, module):
    utils, seen = importlib.import_module(module), {}
    after, before = (rank + 1) % size, (rank - 1) % size
    listener, port = meeting_place(store, rank, module)
    pg = utils.StatelessProcessGroup.create(
        host=HOST, port=port, rank=rank, world_size=size, store_timeout=60, listen_socket=listener
    )
    seen["place"] = pg.rank, pg.world_size
    seen["broadcast_obj"] = pg.broadcast_obj(collections.OrderedDict(rank=(rank, b"x")), src=1)
    seen["all_gather_obj"] = pg.all_gather_obj({"rank": rank})

    # Every rank sends before it receives, and changes what it has sent.
    large = torch.full((300_000,), float(rank))
    pg.send_obj({"large": large}, dst=after)
    pg.send(large[:3], dst=after)
    pg.broadcast_obj([large], src=rank)
    large.fill_(-1)
    seen["recv_obj"] = pg.recv_obj(src=before)["large"].unique().tolist()
    into = torch.zeros(3, dtype=torch.int64)
    seen["recv"] = pg.recv(into, src=before) is into, into.tolist()
    sources = [(rank + step) % size for step in range(1, size)]
    seen["any order"] = [pg.broadcast_obj(None, src)[0].unique().tolist() for src in sources]

    own = torch.tensor([rank + 1.0, 2.0])
    seen["broadcast"] = pg.broadcast(own, src=0).tolist()
    seen["all_reduce"] = [pg.all_reduce(own).tolist()] + [
        pg.all_reduce(own, op=op).tolist()
        for op in (dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX)
    ]
    seen["out of place"] = own.tolist()
    pg.expire_data()
    pg.barrier(timeout=60)

    listener, port = meeting_place(store, rank, f"{module}/torch")
    name = f"{module}-{rank}"
    group, own_store = utils.stateless_init_torch_distributed_process_group(
        HOST, port, rank, size, "gloo", group_name=name, return_store=True, listen_socket=listener
    )
    own_store.set(f"note/{rank}", str(rank))
    dist.all_reduce(own, op=dist.ReduceOp.MAX, group=group)
    by_name = torch.ops._c10d_functional.all_reduce(own, "sum", name)
    seen["by name"] = torch.ops._c10d_functional.wait_tensor(by_name).tolist()
    seen["torch group"] = group.rank(), group.size(), own.tolist(), own_store.get(f"note/{after}")
    seen["name"] = group.group_name == name
    pg.barrier()
    utils.stateless_destroy_torch_distributed_process_group(group)
    seen["default group"] = dist.is_initialized()
    return seen


def expected(rank):
    """For three ranks."""
    before = (rank - 1) % 3
    return {
        "place": (rank, 3),
        "broadcast_obj": collections.OrderedDict(rank=(1, b"x")),
        "all_gather_obj": [{"rank": 0}, {"rank": 1}, {"rank": 2}],
        "recv_obj": [before],
        "recv": (True, [before] * 3),
        "any order": [[(rank + 1) % 3], [before]],
        "broadcast": [1, 2],
        "all_reduce": [[6, 6], [6, 8], [1, 2], [3, 2]],
        "out of place": [rank + 1, 2],
        "by name": [9, 6],
        "torch group": (rank, 3, [3, 2], str((rank + 1) % 3).encode()),
        "name": True,
        "default group": False,
    }
