"""pgsdk.torchft: its contract, and training under torchft's real lighthouse and Manager."""

import contextlib
import functools
import json
import multiprocessing.forkserver
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ROOT

import pgsdk
from pgsdk.testing import RankError, launch

torchft = pytest.importorskip("torchft")

from torchft.checkpointing.pg_transport import PGTransport  # noqa: E402
from torchft.coordination import LighthouseServer  # noqa: E402
from torchft.local_sgd import DiLoCo, LocalSGD  # noqa: E402

from pgsdk.torchft import DistributedDataParallel, ProcessGroup  # noqa: E402

EXAMPLE = ROOT / "examples" / "train_torchft.py"
TIMEOUT = timedelta(seconds=30)


@pytest.fixture
def address():
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.fixture
def pair(address):
    groups = [ProcessGroup(TIMEOUT), ProcessGroup(TIMEOUT)]
    configure(groups, f"{address}/torchft/0/0")
    yield groups
    for pg in groups:
        pg.shutdown()


def configure(groups, store_addr):
    """Calls it as the Manager does: on another thread, with ids that are not unique."""
    size = len(groups)
    with ThreadPoolExecutor(size) as pool:
        calls = [
            pool.submit(pg.configure, store_addr, "0", rank, size, 1, 0, 1, [0] * size)
            for rank, pg in enumerate(groups)
        ]
    for call in calls:
        call.result()


def allreduce(pg, value=1.0):
    return pg.allreduce([torch.tensor([value])], dist.AllreduceOptions())


def sums(groups):
    futures = [allreduce(pg, 10.0**rank).get_future() for rank, pg in enumerate(groups)]
    return [future.then(lambda done: done.value()[0].item()).wait() for future in futures]


def test_configure_changes_the_members_of_one_group(pair, address):
    first, second = pair
    inner = first.parent
    assert isinstance(first, torchft.process_group.ProcessGroup)
    assert first.getBackendName() == "torchft-pgsdk"
    assert sums(pair) == [11, 11]
    configure([second, first], f"{address}/torchft/1/0")
    assert (first.rank(), first.size(), sums([second, first])) == (1, 2, [11, 11])
    configure([first], f"{address}/torchft/2/0")
    assert (first.rank(), first.size(), sums([first])) == (0, 1, [1])
    assert first.parent is inner


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_ipv6_store_addresses(pair, host):
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("no IPv6 loopback")
    with pgsdk.TCPStore("::1", 0, is_server=True, listen_socket=listener) as server:
        configure(pair, f"{host}:{server.port}/torchft/1/0")
        assert sums(pair) == [11, 11]


def test_configure_ends_work_in_flight(pair, address):
    works = [allreduce(pair[0]), pair[1].recv([torch.zeros(1)], 0, tag=3)]
    future = works[0].get_future()
    configure(pair, f"{address}/torchft/1/0")
    for work in works:
        with pytest.raises(pgsdk.AbortedError):
            work.wait()
    with pytest.raises(RuntimeError, match="reconfigure"):
        future.wait()
    assert sums(pair) == [11, 11]


def test_configure_outlives_the_previous_store(pair, address):
    with pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as server:
        configure(pair, f"127.0.0.1:{server.port}/torchft/1/0")
    configure(pair, f"{address}/torchft/2/0")
    assert sums(pair) == [11, 11]


@pytest.mark.parametrize(
    ("store_addr", "rank", "error"),
    [
        ("no-port/prefix", 0, pgsdk.UsageError),
        ("{}/bad-rank", 2, pgsdk.UsageError),
        ("{}/nobody-comes", 0, pgsdk.DeadlineError),
    ],
)
def test_a_failed_configure_fails_the_group(pair, address, store_addr, rank, error):
    pair[0].set_timeout(timedelta(seconds=0.5))
    with pytest.raises(error):
        pair[0].configure(store_addr.format(address), "0", rank, 2)
    assert isinstance(pair[0].errored(), pgsdk.AbortedError)
    pair[0].set_timeout(TIMEOUT)
    configure(pair, f"{address}/torchft/1/0")
    assert sums(pair) == [11, 11]


def test_abort_wakes_the_peer_and_lasts_until_configure(pair, address):
    work = allreduce(pair[1])
    pair[0].abort()
    with pytest.raises(pgsdk.AbortedError):
        work.wait()
    assert all(isinstance(pg.errored(), pgsdk.AbortedError) for pg in pair)
    configure(pair, f"{address}/torchft/1/0")
    assert [pg.errored() for pg in pair] == [None, None]


def test_a_wait_times_out_by_itself(pair):
    pair[0].set_timeout(timedelta(seconds=0.1))
    with pytest.raises(pgsdk.DeadlineError, match=r"0\.1 s"):
        allreduce(pair[0]).wait()
    assert isinstance(pair[0].errored(), pgsdk.DeadlineError)


def test_shutdown_spares_the_peers_last_step_and_lasts_until_configure(pair, address):
    assert sums(pair) == [11, 11]
    pair[0].shutdown()
    assert pair[1].errored() is None  # Or the slower replica would not commit.
    with pytest.raises(pgsdk.ClosedError):
        allreduce(pair[0])
    configure(pair, f"{address}/torchft/1/0")
    assert sums(pair) == [11, 11]


def test_without_patches_configure_is_refused_while_torchs_ddp_holds_the_group(
    address, monkeypatch
):
    monkeypatch.setenv("PGSDK_PATCH_TORCH", "0")
    with contextlib.ExitStack() as stack:
        stack.callback((pg := ProcessGroup(TIMEOUT)).shutdown)
        pg.configure(f"{address}/first", "0", 0, 1)
        _ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=pg)
        with pytest.raises(pgsdk.UsageError, match="PGSDK_PATCH_TORCH"):
            pg.configure(f"{address}/second", "0", 0, 1)


def test_exit_is_clean_with_work_in_flight_and_no_shutdown(address):
    script = f"""
import torch
from pgsdk.torchft import ProcessGroup
pg = ProcessGroup()
pg.configure("{address}/exit", "0", 1, 2)
pg.allreduce([torch.ones(1)], torch.distributed.AllreduceOptions()).get_future().then(id)
"""
    with ThreadPoolExecutor(1) as pool:
        pg = ProcessGroup(120)
        pool.submit(pg.configure, f"{address}/exit", "0", 0, 2)
        try:
            done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
        finally:
            pg.shutdown()
    assert (done.returncode, done.stderr) == (0, b"")


@functools.cache
def isolation():
    """A command prefix that leaves only loopback, as torchft's manager binds every interface."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode == 0:
                return prefix
    return []


def run_isolated(*arguments):
    command = [*isolation(), sys.executable, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=150)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output


def test_the_example_heals_and_ends_with_equal_weights():
    output = run_isolated(EXAMPLE, "--steps", "30")
    assert re.search(r"dropped a step.*SIGKILL.*replica 0 healed to step [1-9]", output, re.S)
    first, second = re.findall(r"finished with weights (\w+)", output)
    assert first == second
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 3.5  # It starts above 4.5.


@pytest.fixture(scope="module")
def reports():
    return json.loads(run_isolated(__file__))


ALGORITHMS = ["ddp", "torchfts_own_ddp", "local_sgd", "diloco"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_killed_replica_heals(reports, algorithm):
    survivor, restarted = reports[algorithm]
    assert survivor["dropped"] >= 1 or algorithm == "torchfts_own_ddp"
    assert restarted["received"][0] > DEATH_STEP
    assert restarted["received"][0] in survivor["sent"]
    assert restarted["step"] == survivor["step"] > restarted["received"][0]
    assert restarted["weights"] == survivor["weights"]
    assert restarted["loss"] < 0.5 * survivor["first_loss"]


def test_a_killed_replica_of_two_ranks_heals(reports):
    survivors, restarted = reports["two_ranks"][:2], reports["two_ranks"][2:]
    for survivor, successor in zip(survivors, restarted, strict=True):
        assert survivor["dropped"] >= 1 and successor["received"][0] > DEATH_STEP
        assert successor["weights"] == survivor["weights"]
        assert successor["step"] == survivors[0]["step"]
    assert survivors[0]["weights"] != survivors[1]["weights"]  # Each rank holds its own shard.


# The rest runs in the isolated process. Its replicas are a victim, a survivor, and the victim's
# successor, which starts once the survivor has taken a step alone.

DEATH_STEP = 3
STEPS_AFTER_HEALING = 5


class RecordingTransport(PGTransport):
    def __init__(self, pg):
        super().__init__(pg, TIMEOUT, torch.device("cpu"))
        self.sent, self.received = [], []

    def send_checkpoint(self, dst_ranks, step, state_dict, timeout):
        super().send_checkpoint(dst_ranks, step, state_dict, timeout)
        self.sent.append(step)

    def recv_checkpoint(self, src_rank, metadata, step, timeout):
        state = super().recv_checkpoint(src_rank, metadata, step, timeout)
        self.received.append(step)
        return state


def train(shared, role, rank, size, algorithm, lighthouse):
    if role == "successor":
        shared.get("alone")
    torch.manual_seed(len(role) + 100 * rank)  # Only healing can make the weights equal.
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

    def loss_of(module):
        inputs = torch.randn(64, 4)
        return (module(inputs) - inputs[:, :1] - 2).square().mean()

    def load(state):
        model.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    def die_if_due():
        # Only joint steps count: the victim may have run alone before the survivor came.
        together = manager.batches_committed() - manager.current_step()
        if role == "victim" and together >= DEATH_STEP and pg.size() == 2:
            shared.set("died", "")
            replica.barrier().wait()  # The ranks of a replica die together.
            os.kill(os.getpid(), signal.SIGKILL)

    # torchft's own wrapper cannot take a failed allreduce, so there the death is between steps.
    between_steps = algorithm == "torchfts_own_ddp"

    class Mortal(ProcessGroup):
        def allreduce(self, tensors, opts):
            if not between_steps:
                die_if_due()
            return super().allreduce(tensors, opts)

    replica = pgsdk.ProcessGroup(shared.prefix(role), rank, size)
    store = pgsdk.TCPStore("127.0.0.1", 0, is_server=True)  # Rank 0's is the replica's.
    port = replica.broadcast_object(store.port, 0).result()
    pg = Mortal(TIMEOUT)
    transport = RecordingTransport(pg)
    manager = torchft.Manager(
        pg,
        load,
        lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        use_async_quorum=algorithm != "diloco",
        checkpoint_transport=transport,
        replica_id="replica1" if role == "survivor" else "replica0",
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=port,
        rank=rank,
        world_size=size,
        timeout=TIMEOUT,
    )
    module, stepper, local_steps, context = model, optimizer, 2, contextlib.nullcontext()
    if algorithm.endswith("ddp"):
        wrapper = torchft.DistributedDataParallel if between_steps else DistributedDataParallel
        # Small buckets, so that more allreduces follow the one that fails.
        module = wrapper(manager, model, bucket_cap_mb=1e-5)
        stepper, local_steps = torchft.Optimizer(manager, optimizer), 1
    elif algorithm == "local_sgd":
        context = LocalSGD(manager, model, optimizer, local_steps)
    else:
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True)
        context = DiLoCo(manager, [model], optimizer, outer, local_steps)

    first_loss, dropped, together, alone = loss_of(model).item(), 0, 0, role == "successor"
    with context:
        while together < STEPS_AFTER_HEALING:
            if between_steps:
                die_if_due()
            step = manager.current_step()
            for _ in range(local_steps):
                stepper.zero_grad()
                loss_of(module).backward()
                stepper.step()
            if manager.current_step() == step:
                dropped += 1
            elif alone:
                together += manager.num_participants() == 2
            elif pg.size() == 1 and shared.check(["died"]):
                alone = True
                shared.set("alone", "")
    replica.barrier().wait()
    manager.shutdown()
    pg.shutdown()
    store.close()
    return {
        "weights": [parameter.tolist() for parameter in model.parameters()],
        "step": manager.current_step(),
        "dropped": dropped,
        "sent": transport.sent,
        "received": transport.received,
        "first_loss": first_loss,
        "loss": loss_of(model).item(),
    }


def play(store, rank, size, algorithm, lighthouse):
    replica, own_rank = divmod(rank, size // 3)
    role = ["victim", "survivor", "successor"][replica]
    return train(store, role, own_rank, size // 3, algorithm, lighthouse)


def kill_and_heal(algorithm, ranks=1):
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, heartbeat_timeout_ms=2000)
    url = "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2]
    results = launch(play, 3 * ranks, args=(algorithm, url), timeout=90, check=False)
    victims, others = results[:ranks], results[ranks:]
    lighthouse.shutdown()
    assert all("exit code -9" in str(victim) for victim in victims), victims
    for result in others:
        assert not isinstance(result, RankError), result
    return others


if __name__ == "__main__":
    # Or each rank would spend seconds on these.
    multiprocessing.set_forkserver_preload(["pgsdk.torchft", "pytest", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()
    each = {algorithm: kill_and_heal(algorithm) for algorithm in ALGORITHMS}
    print(json.dumps(each | {"two_ranks": kill_and_heal("ddp", 2)}))
