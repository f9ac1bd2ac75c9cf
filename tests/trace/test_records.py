"""Records, statistics, hooks, logging and the profiler, with ranks as threads."""

import gc
import logging
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from support.harness import background, form, until

import pgsdk


def make_groups(size):
    return form([pgsdk.MemoryStore().prefix("job")] * size)


@pytest.fixture
def groups():
    made = []

    def make(size=2):
        made.extend(make_groups(size))
        return made[-size:]

    yield make
    for pg in made:
        pg.abort()
    together(made, lambda pg: pg.close())


def together(groups, call):
    return [future.result() for future in [background(call, pg) for pg in groups]]


def barrier(*groups):
    for work in [pg.barrier() for pg in groups]:
        work.wait()


def test_records_and_totals_tell_each_operation(groups):
    a, b = groups()
    before = time.monotonic()
    works = [pg.allreduce([torch.ones(2, 3), torch.ones(4, dtype=torch.int8)]) for pg in (a, b)]
    works += [pg.allgather(torch.empty(10), torch.ones(5)) for pg in (a, b)]
    deep = torch.ones(1, 2, 1, 2, 1, 2, 3, 5, dtype=torch.bfloat16)
    works += [a.recv(deep.clone(), tag=7), b.send(deep, 0, tag=7)]
    for work in works:
        work.wait()
    unmatched = a.recv(torch.empty(1), 1, tag=9)
    a.barrier()
    records = a.records()
    assert [(str(r), r.sequence, r.bytes, r.state) for r in records] == [
        ("allreduce(float32[2, 3])", 0, 28, "done"),
        ("allgather(float32[5])", 1, 40, "done"),
        ("recv(bfloat16[1, 2, 1, 2, 1, 30], src=1, tag=7)", None, 240, "done"),
        ("recv(float32[1], src=1, tag=9)", None, 4, "pending"),
        ("barrier()", 2, 0, "pending"),
    ]
    assert all(before < r.start < r.end < time.monotonic() for r in records[:3])
    assert a.stats().pending == 2
    b.abort()
    with pytest.raises(pgsdk.AbortedError):
        unmatched.wait()
    a.close()
    assert [(r.state, r.error) for r in a.records()[3:]] == [("failed", "AbortedError")] * 2
    stats = a.stats()
    assert {name: (t.succeeded, t.failed, t.bytes) for name, t in stats.operations.items()} == {
        "allreduce": (1, 0, 28),
        "allgather": (1, 0, 40),
        "recv": (1, 1, 240),
        "barrier": (0, 1, 0),
    }
    took = records[0].end - records[0].start
    assert stats.operations["allreduce"].seconds == pytest.approx(took, abs=1e-6)
    assert stats.pending == 0


def test_records_are_bounded_but_keep_what_is_pending(groups, monkeypatch):
    monkeypatch.setenv("PGSDK_RECORDS", " 8 ")
    a, b = groups()
    early = a.recv(torch.empty(1), 1)
    for _ in range(30):
        barrier(a, b)
    assert [r.sequence for r in a.records()] == [None, *range(22, 30)]
    b.send(torch.ones(1), 0).wait()
    early.wait()
    assert [r.sequence for r in a.records()] == list(range(22, 30))
    assert {n: t.succeeded for n, t in a.stats().operations.items()} == {"recv": 1, "barrier": 30}


@pytest.mark.parametrize(
    ("name", "value"),
    [("PGSDK_RECORDS", "0"), ("PGSDK_RECORDS", "1e3"), ("PGSDK_TRACE_DIR", "/dev/null/x")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(pgsdk.UsageError, match=name):
        make_groups(1)


def test_waiting_is_charged_to_the_late_peer_and_follows_a_shrink(groups, transport):
    a, b, c = groups(3)
    barrier(a, b, c)
    base = a.stats().waited
    works = [a.barrier(), b.barrier()]
    until(lambda: a._instrumentation.status(0).awaited == [2])
    prompt = a.stats().waited[1]
    time.sleep(0.2)
    assert a.stats().waited[2] - base[2] >= 0.2, "a wait counts while it lasts"
    for work in [*works, c.barrier()]:
        work.wait()
    waited = a.stats().waited
    assert waited[0] == 0 and waited[1] - prompt < (waited[2] - base[2]) / 2
    time.sleep(0.05)
    assert a.stats().waited == waited, "idle time is nobody's"

    work = a.recv(torch.empty(1), 2)
    time.sleep(0.1)
    c.send(torch.ones(1), 0)
    work.wait()
    late = a.stats().waited[2]
    assert late >= waited[2] + 0.09

    b.close()
    together([a, c], lambda pg: pg.shrink())
    assert a.stats().waited == (0, late)
    barrier(a, c)
    assert [(r.name, r.epoch, r.sequence) for r in a.records()[-2:]] == [
        ("shrink", 0, None),
        ("barrier", 1, 0),
    ]


def test_hooks_see_both_call_forms_until_removed(groups):
    a, b = groups()
    starts, ends = [], []

    def started(record):
        starts.append((str(record), record.sequence, threading.get_ident(), len(a.records())))

    with a.on_start(started), a.on_end(ends.append) as handle:
        for pg in (a, b):
            pg.allreduce(torch.ones(2))
            pg.allreduce([torch.ones(3)], dist.AllreduceOptions())
        barrier(a, b)
    handle.remove()
    barrier(a, b)
    calls = ["allreduce(float32[2])", "allreduce(float32[3])", "barrier()"]
    assert starts == [(call, i, threading.get_ident(), i) for i, call in enumerate(calls)]
    assert ends == a.records()[:3]
    with pytest.raises(pgsdk.UsageError, match="callable"):
        a.on_end(None)


def test_hooks_that_raise_are_logged_and_change_nothing(groups, caplog):
    a, b = groups()
    ends = []

    def interrupt(_):
        raise KeyboardInterrupt

    with a.on_start(lambda _: 1 / 0), a.on_end(interrupt), a.on_end(ends.append):
        works = [pg.allreduce(torch.ones(1)) for pg in (a, b)]
        assert [work.result()[0].item() for work in works] == [2, 2]
    assert len(ends) == 1
    assert [(r.levelname, r.exc_info[0]) for r in caplog.records] == [
        ("ERROR", ZeroDivisionError),
        ("ERROR", KeyboardInterrupt),
    ]
    with a.on_start(interrupt), pytest.raises(KeyboardInterrupt):
        a.allreduce(torch.ones(1))
    barrier(a, b)  # The interrupted call was never issued.


def test_a_hook_that_issues_on_another_backend_is_refused_and_hangs_nothing(caplog):
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, backend="gloo") as pg:
        with pg.on_start(lambda _: pg.allreduce(torch.ones(1))):
            pg.allreduce(torch.ones(2)).wait()
        assert [str(record) for record in pg.records()] == ["allreduce(float32[2])"]
    assert "a hook cannot issue" in caplog.text


def test_a_stuck_hook_holds_up_nothing_and_its_backlog_is_bounded(groups, caplog):
    (pg,) = groups(1)
    stuck, go_on, seen = threading.Event(), threading.Event(), []
    pg.on_end(lambda record: (stuck.set(), go_on.wait(60), seen.append(record.sequence)))
    pg.barrier().wait()
    assert stuck.wait(30)
    for _ in range(16384 + 5):
        pg.barrier()
    pg.barrier().get_future().wait()
    pg.close()
    assert not seen
    go_on.set()
    pg._instrumentation._reader.thread.join(60)
    assert seen == list(range(16385))
    assert "missed 6 operations" in caplog.text


def test_a_failure_hook_hears_of_each_failure_and_may_mend_it(groups):
    a, b = groups()
    errors, mended = [], threading.Semaphore(0)

    def mend(error):
        errors.append((type(error), error.ranks))
        a.reconfigure(pgsdk.MemoryStore(), 0, 1)
        mended.release()

    handle = a.on_failure(mend)
    b.abort()  # `a` is idle.
    assert mended.acquire(timeout=30)
    a.barrier().wait()
    assert [r.name for r in a.records()] == ["barrier"]
    a.abort()
    assert mended.acquire(timeout=30)
    handle.remove()
    assert errors == [(pgsdk.AbortedError, (1,)), (pgsdk.AbortedError, (0,))]


def test_hooks_keep_neither_a_group_nor_a_thread_alive():
    (pg,) = make_groups(1)
    assert pg._instrumentation._reader.thread is None
    for add in (pg.on_start, pg.on_end, pg.on_failure):
        handle = add(lambda _, group=pg: group.rank())
    pg.barrier().wait()
    pg.on_end(id).remove()  # Lets the hooks catch up.
    listener, alive = pg._instrumentation._reader.thread, weakref.ref(pg)
    del pg, add
    gc.collect()
    assert alive() is None
    listener.join(30)
    assert not listener.is_alive()
    handle.remove()


@pytest.mark.parametrize("level", [logging.WARNING, logging.INFO, logging.DEBUG])
def test_logging_is_quiet_until_asked(caplog, level):
    caplog.set_level(level, "pgsdk")
    (pg,) = make_groups(1)
    pg.allreduce(torch.ones(2)).wait()
    pg.abort()
    pg.close()
    expected = [
        (logging.INFO, "joined 1 ranks"),
        (logging.DEBUG, "allreduce(float32[2]) done in "),
        (logging.INFO, 'failed with AbortedError: group "job": rank 0 called abort()'),
        (logging.INFO, "closed"),
    ]
    texts = [f'group "job", rank 0: {text}' for at, text in expected if at >= level]
    assert len(caplog.messages) == len(texts)
    assert all(map(str.startswith, caplog.messages, texts)), caplog.messages


def test_the_profiler_shows_calls_and_waits_in_both_forms(groups):
    a, b = groups()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        a.allreduce(torch.ones(2, 3))
        a.broadcast([torch.ones(4)], dist.BroadcastOptions())
        with pytest.raises(pgsdk.DeadlineError):
            a.recv(torch.empty(1), 1).wait(0.02)
    b.allreduce(torch.ones(2, 3))  # Ends an operation that has outlived the profile.
    events = {e.name: e for e in profile.events() if e.name.startswith("pgsdk::")}
    assert list(events) == ["pgsdk::allreduce", "pgsdk::broadcast", "pgsdk::recv", "pgsdk::wait"]
    assert events["pgsdk::allreduce"].kwinputs == {"tensor": "float32[2, 3]", "bytes": 24}
    assert events["pgsdk::wait"].cpu_time_total >= 20_000
