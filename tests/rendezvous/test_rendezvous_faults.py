"""A rendezvous that is interrupted, or runs out of something, at any step leaves nothing behind."""

import _thread
import errno
import gc
import itertools
import os
import resource
import sys
import threading
from unittest import mock

import pytest
from support.harness import (
    CLAIM,
    PROMPT,
    TIMEOUT,
    assert_works,
    background,
    claim_in,
    descriptors,
    fails,
    group,
    interrupted,
    meet,
    running,
    until,
)

import pgsdk
from pgsdk import _rendezvous
from pgsdk._common import deadline as deadlines
from pgsdk._common.deadline import Deadline
from pgsdk._rendezvous import join_group, link_setup
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.link_setup import LinkSetup
from pgsdk._settings import Settings
from pgsdk.testing import launch

FOLDER = os.path.dirname(_rendezvous.__file__)


def beside_a_peer(store, leads, attempt):
    """Calls `attempt` with the way to join as rank 0, while rank 1 is a thread that then leaves."""
    settings, over = Settings.check("native", TIMEOUT, None, None), threading.Event()

    def check():
        if over.is_set():
            raise pgsdk.AbortedError("rank 0 has had its turn")

    def peer():
        while leads and not store.check([CLAIM]):
            if over.wait(0.001):
                return
        claim = join_group(store, 1, 2, settings, Deadline(TIMEOUT, check))
        over.wait()
        claim.release()

    other = background(peer)
    if not leads:
        claim_in(store)
    try:
        attempt(lambda: join_group(store, 0, 2, settings, Deadline(TIMEOUT))).release()
    finally:
        over.set()
        assert isinstance(other.exception(PROMPT), pgsdk.Error | None)


def assert_no_trace(store, before, step):
    def clean():
        if len(descriptors()) > before:
            gc.collect()
        return not store.list_keys() and len(descriptors()) <= before

    try:
        until(clean)
    except AssertionError:
        pytest.fail(f"after {step}: {store.list_keys()}, {descriptors()[before:]}")


def at_each_line(_, rank, size, leads):
    deadlines._CHECK_SECONDS = 0.001
    store, seen = pgsdk.MemoryStore(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        if event == "line" and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.append(place)
            raise KeyboardInterrupt
        return trace

    def traced(join):
        sys.settrace(trace)
        try:
            return join()
        finally:
            sys.settrace(None)

    gc.freeze()
    before = len(descriptors())
    while True:
        try:
            beside_a_peer(store, leads, traced)
            return len(seen)
        except KeyboardInterrupt:
            pass
        assert_no_trace(store, before, seen[-1])


@pytest.mark.parametrize("leads", [True, False], ids=["leader", "follower"])
def test_an_interrupt_at_any_line_leaves_no_key_and_no_descriptor(leads):
    assert launch(at_each_line, 1, args=(leads,))[0] > 100


def without_threads(_, rank, size, leads):
    """Each in turn is the first thread that rank 0 cannot start."""
    store, start, main = pgsdk.MemoryStore(), _thread.start_new_thread, threading.get_ident()
    before = len(descriptors())
    for allowed in itertools.count():
        left = iter(range(allowed))

        def limited(*args, left=left):
            if threading.get_ident() == main and next(left, None) is None:
                raise RuntimeError("can't start new thread")
            return start(*args)

        def attempt(join, limited=limited):
            with mock.patch.object(_thread, "start_new_thread", limited):
                return join()

        try:
            beside_a_peer(store, leads, attempt)
            return allowed
        except pgsdk.Error as error:
            assert "ulimit -u" in str(error)
        until(lambda: len(descriptors()) <= before)
        pgsdk.ProcessGroup(store, 0, 1).close()  # It takes over what could not be deleted.
        assert_no_trace(store, before, allowed)


@pytest.mark.parametrize("leads", [True, False], ids=["leader", "follower"])
def test_running_out_of_threads_at_any_step_names_the_limit(leads):
    assert launch(without_threads, 1, args=(leads,))[0] > 0


def without_descriptors(store, rank, size, leads):
    """Rank 0 has ever more to spare. Rank 1 waits for as long as rank 0 is trying."""
    del os.environ["PGSDK_HOST"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    settings = Settings.check("native", TIMEOUT, None, None)
    for spare in itertools.count():
        own, over = store.prefix(f"{spare}"), f"over/{spare}"

        def check(over=over):
            if store.check([over]):
                raise pgsdk.AbortedError("rank 0 has had its turn")

        if rank == 1:
            until(lambda own=own: not leads or own.check([CLAIM]) or store.check([over]))  # noqa: B023
            try:
                claim = join_group(own, 1, 2, settings, Deadline(TIMEOUT, check))
                store.get(over)
                claim.release()
            except pgsdk.Error as error:
                assert "firewall" not in str(error) and "PGSDK_HOST" not in str(error)
        else:
            if not leads:
                claim_in(own)
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare, limits[1]))
            outcome, deadline = "formed", Deadline(PROMPT)
            try:
                join_group(own, 0, 2, settings, Deadline(TIMEOUT)).release()
            except pgsdk.Error as error:
                outcome = str(error)
                assert "ulimit -n" in outcome and "PGSDK_HOST" not in outcome, outcome
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert not deadline.expired()
            store.set(over, outcome)
        meet(store, f"tried {spare}", rank, size)
        until(lambda own=own: not own.check([CLAIM]))
        if store.get(over) == b"formed":
            return spare


@pytest.mark.parametrize("leads", [True, False], ids=["leader", "follower"])
def test_running_out_of_descriptors_at_any_step_names_the_limit_at_once(transport, leads):
    assert launch(without_descriptors, 2, args=(leads,))[0] > 3


def slow_to_say_why(store, rank, size):
    """Rank 1 leads. Rank 0 runs out, and says so only once it has refused rank 1's connection."""
    fail = LinkSetup._fail
    LinkSetup._fail = lambda *args: (store.set("refused", ""), fail(*args))[1]
    link_setup._SECONDS_TO_HEAR_WHY = TIMEOUT
    if rank == 0:
        listen = Endpoint.__init__

        def deaf(endpoint, *args):
            listen(endpoint, *args)
            endpoint.close()

        def run_out(*_):
            store.get("refused")
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

        Endpoint.__init__, Endpoint.make_root = deaf, run_out
        claim_in(store.prefix("g"))
    with fails(pgsdk.RendezvousError, "ulimit -n", ranks=[0] * rank):
        group(store, rank, size)


def test_a_peer_that_has_run_out_is_not_taken_for_a_wrong_address():
    launch(slow_to_say_why, 2)


def serving(store, rank, size):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="localhost", MASTER_PORT="0")
    for spare in itertools.count(-3):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare, limits[1]))
        deadline = Deadline(PROMPT)
        try:
            return pgsdk.ProcessGroup.from_env(timeout=TIMEOUT).close() or spare
        except pgsdk.Error as error:
            assert "ulimit -n" in str(error) and not deadline.expired(), error
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_rank_0_names_the_limit_when_it_has_too_few_descriptors_to_serve_the_store():
    assert launch(serving, 1)[0] > 3


class SlowStore(pgsdk.MemoryStore):
    def __init__(self):
        super().__init__()
        self.thawed, self.written = threading.Event(), threading.Event()

    def _swap(self, *args):
        self.thawed.wait(TIMEOUT)
        swapped = super()._swap(*args)
        self.written.set()
        return swapped


def test_a_claim_that_a_slow_store_takes_after_the_deadline_is_deleted():
    store = SlowStore()
    with fails(pgsdk.DeadlineError, "the store did not answer"):
        pgsdk.ProcessGroup(store, 0, 2, timeout=0.05)
    store.thawed.set()
    assert store.written.wait(PROMPT)
    until(lambda: not store.list_keys())
    with pgsdk.ProcessGroup(store, 0, 1) as pg:
        assert_works(pg)


def test_ctrl_c_ends_the_thread_that_waits_for_a_silent_store(monkeypatch):
    class SilentStore(pgsdk.MemoryStore):
        def _swap(self, key, old, new, call):
            while True:
                call.pause()

    monkeypatch.setattr("pgsdk._rendezvous.claims._SETTLE_SECONDS", 0.01)
    monkeypatch.setattr(ClaimKey, "release", lambda *_: True)
    with interrupted(lambda: running(SilentStore._swap)):
        pgsdk.ProcessGroup(SilentStore(), 0, 2, timeout=TIMEOUT)
    until(lambda: not running(SilentStore._swap))


def test_a_store_that_never_keeps_the_claim_does_not_hold_a_rank_past_its_deadline(monkeypatch):
    monkeypatch.setattr(ClaimKey, "_swap", lambda *_: b"")
    attempt = background(pgsdk.ProcessGroup, pgsdk.MemoryStore(), 0, 2, timeout=0.1)
    assert isinstance(attempt.exception(PROMPT), pgsdk.DeadlineError)
