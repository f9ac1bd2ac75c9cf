"""The public names. Each is a promise, so adding or removing one takes a change here too."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch.distributed as dist

import pgsdk

PACKAGE = Path(pgsdk.__file__).parent
STORES = "EtcdStore FileStore MemoryStore PrefixStore RedisStore Store TCPStore open_store"
TOP = f"""
    {STORES}
    AbortedError ClosedError DeadlineError Error MismatchError PeerError PrefixInUseError
    RendezvousError StoreError UnevenInputsError UsageError
    ProcessGroup Work Elastic Step Join JoinHook Joinable HookHandle Record Stats Totals
    Backend BackendContext get_include register_backend register_with_torch
"""
SUBMODULES = {
    "stores": STORES,
    "testing": "BackendConformance RankError StoreConformance launch run",
    "torchft": "DistributedDataParallel ProcessGroup",
    "vllm": """
        StatelessProcessGroup stateless_destroy_torch_distributed_process_group
        stateless_init_torch_distributed_process_group
    """,
}
GROUP = """
    allreduce broadcast reduce allgather reduce_scatter gather scatter alltoall send recv
    barrier agree broadcast_object allgather_object send_object recv_object
    from_env subgroup split grid parent_ranks empty set_timeout
    errored abort shrink reconfigure resync close shutdown
    scope device_mesh group_name
    records stats save_trace on_start on_end on_failure
"""


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_package():
    assert sorted(pgsdk.__all__) == sorted(TOP.split()) == dir(pgsdk)
    assert [name for name in pgsdk.__all__ if not hasattr(pgsdk, name)] == []
    assert public(each.name for each in pkgutil.iter_modules([str(PACKAGE)])) == set(SUBMODULES)


@pytest.mark.parametrize("name", SUBMODULES)
def test_a_submodule(name):
    """Read from the source, as one of them needs an extra."""
    folder = PACKAGE / name
    source = folder / "__init__.py" if folder.is_dir() else folder.with_suffix(".py")
    assignments = (n for n in ast.parse(source.read_text()).body if isinstance(n, ast.Assign))
    (listed,) = (n.value for n in assignments if ast.unparse(n.targets[0]) == "__all__")
    assert sorted(ast.literal_eval(listed)) == sorted(SUBMODULES[name].split())
    assert not public(each.name for each in pkgutil.iter_modules([str(folder)]))


def test_the_group_s_own_members():
    ours = set(pgsdk.ProcessGroup.__mro__) - set(dist.ProcessGroup.__mro__)
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        assert public(name for owner in (pg, *ours) for name in vars(owner)) == set(GROUP.split())


def test_what_the_stores_add_to_torch_s(tmp_path):
    def added(store):
        with store:
            return public(dir(store)) - set(dir(dist.Store))

    common = {"prefix", "close", "closed", "max_value_bytes", "deleteKey", "getNumKeys"}
    assert added(pgsdk.MemoryStore()) == common
    assert added(pgsdk.MemoryStore().prefix("a")) == common | {"underlying_store"}
    assert added(pgsdk.FileStore(tmp_path / "store")) == common | {"path"}
    assert added(pgsdk.TCPStore("127.0.0.1", 0, is_server=True)) == common | {"host", "port"}
