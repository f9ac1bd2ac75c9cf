"""What the tests of groups share."""

import array
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import pytest
import torch

import pgsdk
from pgsdk._common.deadline import Deadline
from pgsdk.testing import RankError, launch

# Far below the timeout, so that an error within it did not come from a deadline.
PROMPT = 10
TIMEOUT = 60
CLAIM = "pgsdk.claim"
LARGE = 1 << 20  # elements: more than any buffer between two ranks holds


def group(store, rank, size, name="g", timeout=TIMEOUT, **settings):
    return pgsdk.ProcessGroup(store.prefix(name), rank, size, timeout=timeout, **settings)


@contextlib.contextmanager
def fails(kind, *phrases, ranks=None, within=PROMPT):
    start = time.monotonic()
    with pytest.raises(kind) as caught:
        yield caught
    assert time.monotonic() - start < within, f"too late: {caught.value}"
    for phrase in phrases:
        assert phrase in str(caught.value), f"{phrase!r} is not in: {caught.value}"
    if ranks is not None:
        assert caught.value.ranks == tuple(ranks), f"{caught.value.ranks}: {caught.value}"


def assert_works(pg):
    tensor = torch.full((5,), pg.rank() + 1)
    pg.allreduce(tensor).wait()
    assert tensor.tolist() == [pg.size() * (pg.size() + 1) // 2] * 5


def meet(store, name, rank, ranks):
    """A barrier that needs no group. `ranks` is a count, or those who take part."""
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{r}" for r in (range(ranks) if isinstance(ranks, int) else ranks)])


def until(condition, seconds=PROMPT):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.002)
    return value


def running(function):
    """Whether a thread of this process is inside `function`."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is function.__code__ for stack in stacks for frame, _ in stack)


@contextlib.contextmanager
def expiring_only_when(condition, seconds):
    """Holds back this process's rendezvous and store deadlines of `seconds` while `condition` is
    false. A short timeout then runs out at the stage under test, however slow the earlier ones."""
    remaining = Deadline.remaining

    def held(deadline):
        left = remaining(deadline)
        return left or (0.01 if deadline.seconds == seconds and not condition() else 0)

    with mock.patch.multiple(Deadline, remaining=held, expired=lambda deadline: not held(deadline)):
        yield


def background(function, *args, **kwargs):
    future = Future()

    def main():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=main, daemon=True).start()
    return future


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def frozen(pid):
    tasks = Path(f"/proc/{pid}/task")
    try:
        return all(") T " in (task / "stat").read_text() for task in tasks.iterdir())
    except (FileNotFoundError, ProcessLookupError):  # A thread has just ended.
        return False


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: frozen(pid))


def launch_with_deaths(function, size, dead, *args):
    """Like `launch`, but the ranks in `dead` must end by SIGKILL."""
    results = launch(function, size, args=args, check=False, timeout=TIMEOUT)
    errors = [
        str(result)
        for rank, result in enumerate(results)
        if isinstance(result, RankError) and not (rank in dead and "code -9" in str(result))
    ]
    assert not errors, "\n".join(errors)
    assert all(isinstance(results[rank], RankError) for rank in dead)
    return results


def in_child(function):
    """Calls `function` in a forked child. Gives its result, or None if it was killed."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(TIMEOUT)
            os.write(writer, pickle.dumps((function(), None)))
        except BaseException as error:
            os.write(writer, pickle.dumps((None, repr(error))))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        data = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == (0 if data else -signal.SIGKILL), f"the child ended with {status}"
    value, error = pickle.loads(data) if data else (None, None)
    assert error is None, error
    return value


@contextlib.contextmanager
def started(*command, env=None):
    """A process that does not outlive the block, nor do those in its process group."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # A launcher then ends its workers.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PROMPT)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(*command, env=None, timeout=150):
    with started(*command, env=env) as process:
        out, err = process.communicate(timeout=timeout)
    assert process.returncode == 0, out + err
    return out


def python(code, *args):
    return output_of(sys.executable, "-c", code, *args)


def shared_segments():
    """The size of each piece of pgsdk's shared memory that this process has mapped."""
    lines = [x for x in Path("/proc/self/maps").read_text().splitlines() if "memfd:pgsdk " in x]
    spans = [line.split()[0].split("-") for line in lines]
    return [int(end, 16) - int(start, 16) for start, end in spans]


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def descriptors():
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}"))
    return targets


def listeners():
    """The address and port of each TCP socket that this process listens on."""
    own, found = descriptors(), set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path("/proc/thread-self/net", table)
        for row in map(str.split, path.read_text().splitlines() if path.exists() else []):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                address, port = row[1].split(":")
                words = array.array("I", bytes.fromhex(address))
                words.byteswap()
                found.add((socket.inet_ntop(family, words.tobytes()), int(port, 16)))
    return found


def form(stores, ranks=None, **settings):
    """A group whose ranks are threads, each with its own store."""
    size, settings = len(stores), {"timeout": TIMEOUT} | settings
    places = zip(stores, ranks or range(size), strict=True)
    made = [background(pgsdk.ProcessGroup, s, rank, size, **settings) for s, rank in places]
    return [future.result() for future in made]


def use_and_close(groups):
    for future in [background(assert_works, pg) for pg in groups]:
        future.result()
    for future in [background(pg.close) for pg in groups]:
        future.result()


def claim_in(store):
    """Waits for the record that claims `store`'s prefix, and gives its fields."""
    return json.loads(store.get(CLAIM).split(b" ", 2)[2])


@contextlib.contextmanager
def interrupted(when=lambda: True):
    """Presses Ctrl-C shortly after `when` holds, and expects the block to give way."""
    caller = sys._getframe(2)
    opening = caller.f_lineno

    def press():
        until(lambda: caller.f_lineno != opening and when())
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    with fails(KeyboardInterrupt):
        background(press)
        yield
