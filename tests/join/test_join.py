"""Join with plain calls and a user's classes, and what it refuses."""

import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from support.harness import assert_works, die, fails, group
from torch.distributed import _functional_collectives as functional

import pgsdk
from pgsdk import Join
from pgsdk.testing import launch, run

COUNTS = (1, 3, 0, 2)


def active_at(step, counts=COUNTS):
    return [rank for rank, count in enumerate(counts) if step < count]


def together(pg, *checks):
    for check in checks:
        check(pg)
        assert_works(pg)


FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
FLOAT8S = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
INTEGERS = torch.int8, torch.int64, torch.uint8, torch.uint32, torch.uint64, torch.bool
REDUCTIONS = {
    **dict.fromkeys(("sum", "product"), (*FLOATS, *FLOAT8S, *INTEGERS, torch.complex64)),
    **dict.fromkeys(("min", "max"), FLOATS + FLOAT8S + INTEGERS),
    **dict.fromkeys(("band", "bor", "bxor"), INTEGERS),
}


def term(rank, dtype):
    if dtype.is_floating_point:
        return torch.tensor(
            [rank + 1, -2, -0.0, 0.5, math.inf, -math.inf][: 4 if dtype in FLOAT8S else 6]
        ).to(dtype)
    return torch.tensor([rank + 1, -1, 0, 6]).to(dtype)


def every_op_gets_its_identity(pg):
    """Bit for bit what a group of just the active ranks gets."""
    subgroups = [pg.subgroup(active_at(step)) for step in range(COUNTS[pg.rank()])]
    with Join(pg) as join:
        for subgroup in subgroups:
            for op, dtypes in REDUCTIONS.items():
                works = [
                    each.allreduce([term(pg.rank(), d) for d in dtypes], op)
                    for each in (pg, subgroup)
                ]
                for got, expected in zip(*(work.result() for work in works), strict=True):
                    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8)), (op, got)
    assert join.last_joiners == (1,)


def avg_divides_by_the_active_ranks(pg):
    with Join([pg]):
        for step in range(COUNTS[pg.rank()]):
            ranks = active_at(step)
            mean = sum(ranks) / len(ranks)
            own = float(pg.rank())
            weight = torch.full((2, 3), own).T.requires_grad_()
            with torch.inference_mode():
                inferred = torch.tensor(own, dtype=torch.float64)
            work = pg.allreduce([weight, inferred], "avg")
            assert work.result()[0] is weight and work.get_future().wait()[1] is inferred
            assert torch.equal(weight, torch.full((3, 2), mean)) and inferred.item() == mean
            large = torch.tensor([60_000.0, own], dtype=torch.float16)
            pg.allreduce(large, "avg").wait()
            assert large.tolist() == pytest.approx([60_000, mean], rel=2**-10)
            sparse = torch.eye(4)[pg.rank()].to_sparse()
            pg.allreduce(sparse, "avg").wait()
            assert torch.equal(sparse.to_dense(), torch.eye(4)[ranks].mean(0))


def torchs_avg_of_integers_rounds_toward_zero(pg):
    with Join(pg):
        for step in range(COUNTS[pg.rank()]):
            ranks = active_at(step)
            tensor = torch.tensor([pg.rank(), -7 * pg.rank(), 2**60 + 1])
            dist.all_reduce(tensor, dist.ReduceOp.AVG, pg)
            mean = sum(ranks) / len(ranks)
            assert tensor.tolist() == [int(mean), int(-7 * mean), 2**60 + 1]
            with fails(pgsdk.UsageError, "int64"):
                pg.allreduce(tensor, "avg")


def every_call_form_is_shadowed(pg):
    with Join(pg):
        for step in range(COUNTS[pg.rank()]):
            count = len(active_at(step))
            ones = [torch.ones(step + n) for n in range(5)]  # The shapes change, and one is empty.
            works = [pg.allreduce(ones[0]), pg.allreduce(ones[1:3]), pg.barrier()]
            works.append(pg.allreduce([ones[3]], dist.AllreduceOptions()))
            dist.all_reduce(ones[4], group=pg)
            with fails(pgsdk.UsageError, "band"):
                pg.allreduce(torch.ones(1), "band")
            ones.append(functional.all_reduce(torch.ones(2), "sum", pg).wait())
            assert functional.all_reduce(torch.ones(1), "avg", pg).item() == 1
            for work in works:
                work.wait()
            assert set(torch.cat(ones).tolist()) == {count}


class Counter(pgsdk.Joinable):
    """Adds up what the ranks pass. A rank that has joined passes `idle`."""

    def __init__(self, pg, name="", log=None, calls=1, hook_calls=1):
        super().__init__()
        self.pg, self.name, self.log = pg, name, [] if log is None else log
        self.calls, self.hook_calls, self.total = calls, hook_calls, 0

    def __call__(self, value):
        notice = Join.notify_join_context(self)
        self.add(value, self.calls)
        return notice and notice.result()[0].item()

    def add(self, value, calls):
        for _ in range(calls):
            self.total += self.pg.allreduce(torch.tensor([float(value)])).result()[0].item()

    @property
    def join_process_group(self):
        return self.pg

    def join_hook(self, idle=0, **_):
        counter = self

        class Hook(pgsdk.JoinHook):
            def main_hook(self):
                counter.log.append(counter.name)
                counter.add(idle, counter.hook_calls)

            def post_hook(self, is_last_joiner):
                counter.log.append((counter.name, is_last_joiner))
                assert_works(counter.pg)

        return Hook()


def hooks_run_in_order_among_plain_calls(pg):
    """The plain calls look just like the counters' own, and come before, between and after."""
    counts, log = (1, 3, 0, 3), []
    first, second = Counter(pg, "first", log), Counter(pg, "second", log)
    join = Join([first, (second, {"idle": 100}), pg], idle=10)

    def plain(step):
        assert pg.allreduce(torch.ones(1)).result()[0].item() == len(active_at(step, counts))

    for _ in range(2):
        first.total = second.total = 0
        log.clear()
        with join:
            for step in range(counts[pg.rank()]):
                plain(step)
                assert first(1) == len(active_at(step, counts))
                plain(step)
                assert second(2) is None
                plain(step)
        last = counts[pg.rank()] == 3
        shadowed = ["first", "second"] * (3 - counts[pg.rank()])
        assert log == [*shadowed, ("first", last), ("second", last)]
        assert (first.total, second.total) == (7 * 1 + 5 * 10, 7 * 2 + 5 * 100)
        assert join.last_joiners == (1, 3)
    assert first(1) is None


def a_block_may_be_in_a_joinables_method(pg):
    class Trainer(Counter):
        def fit(self):
            with Join(self):
                for step in range(COUNTS[pg.rank()]):
                    self(1)
                    assert pg.allreduce(torch.ones(1)).result()[0] == len(active_at(step))
            return self.total

    assert Trainer(pg).fit() == sum(COUNTS)


def disabled_it_does_nothing(pg):
    counter, before = Counter(pg), pg._get_sequence_number_for_group()
    with Join([counter], enable=False, throw_on_early_termination=True):
        assert counter(1) is None
    assert (counter.total, counter.log) == (4, [])
    assert pg._get_sequence_number_for_group() == before + 1


def even_inputs_allow_any_collective(pg):
    with Join(pg, throw_on_early_termination=True) as join:
        assert pg.allgather_object(pg.rank()).result() == [0, 1, 2, 3]
        assert pg.broadcast(torch.tensor(pg.rank()), 2).result()[0] == 2
        assert pg.agree(True).result()
        assert pg.allreduce(torch.tensor(float(pg.rank())), "avg").result()[0] == 1.5
    assert join.last_joiners == (0, 1, 2, 3)


def all_ranks_throw_on_early_termination(pg):
    for step in (Counter(pg), lambda _: pg.allreduce(torch.ones(1))):
        done = 0
        with (
            fails(pgsdk.UnevenInputsError, "ranks 0, 3 ran out of inputs", ranks=[0, 3]),
            Join(step if isinstance(step, Counter) else pg, throw_on_early_termination=True),
        ):
            for _ in range((2, 5, 3, 2)[pg.rank()]):
                step(1)
                done += 1
        assert done == 2


def what_cannot_be_shadowed_is_refused_on_all_ranks(pg):
    calls = {
        "broadcast": lambda: pg.broadcast(torch.ones(1), 1),
        "allgather": lambda: dist.all_gather_single(torch.ones(4), torch.ones(1), group=pg),
        "alltoall": lambda: pg.alltoall(torch.ones(4), torch.ones(4)),
        "agree": lambda: pg.agree(True),
    }
    for name, call in calls.items():
        with fails(pgsdk.UsageError, f"called {name} after rank 2 had joined"), Join(pg):
            if pg.rank() != 2:
                with fails(pgsdk.UsageError, name):  # Catching it does not revive the Join.
                    call()


def test_uneven_ranks_finish_together():
    checks = (
        every_op_gets_its_identity,
        avg_divides_by_the_active_ranks,
        torchs_avg_of_integers_rounds_toward_zero,
        every_call_form_is_shadowed,
        hooks_run_in_order_among_plain_calls,
        a_block_may_be_in_a_joinables_method,
        disabled_it_does_nothing,
        even_inputs_allow_any_collective,
        all_ranks_throw_on_early_termination,
        what_cannot_be_shadowed_is_refused_on_all_ranks,
    )
    run(together, 4, args=checks)


def on_gloo(store, rank, size):
    with group(store, rank, size, backend="gloo") as pg, Join(counter := Counter(pg)):
        for step in range(rank + 1):
            counter(1)
            mean = pg.allreduce(torch.tensor([float(rank)]), "avg").result()[0].item()
            assert mean == (0.5, 1)[step]
    with (
        group(store, rank, size, "h", backend="gloo") as pg,
        fails(pgsdk.UsageError, "called broadcast"),
        Join(pg),
    ):
        if rank:
            pg.broadcast(torch.ones(1), 1)
    return counter.total


def test_on_another_backend(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert launch(on_gloo, 2) == [3, 3]


def miscounting(pg, calls, hook_calls):
    counter = Counter(pg, calls=calls, hook_calls=hook_calls)
    with Join(counter):
        for _ in range(2 * pg.rank()):
            counter(1)


def raising(pg):
    with Join(pg):
        if pg.rank() == 1:
            raise KeyError("a bug")


def throwing_on_one_rank(pg):
    with Join(pg, throw_on_early_termination=pg.rank() == 0):
        pass


@pytest.mark.parametrize(
    ("function", "args", "kinds", "phrase"),
    [
        (miscounting, (2, 1), (pgsdk.MismatchError, pgsdk.AbortedError), "that no hook did"),
        (miscounting, (1, 2), (pgsdk.MismatchError, pgsdk.AbortedError), "hook called allreduce"),
        (raising, (), (pgsdk.AbortedError, KeyError), "raised KeyError in a Join"),
    ],
)
def test_a_fault_on_one_rank_reaches_the_other(function, args, kinds, phrase):
    def main(store, rank, size):
        with group(store, rank, size) as pg:
            phrases = [] if kinds[rank] is KeyError else [phrase]
            with fails(kinds[rank], *phrases):
                function(pg, *args)
            assert pg.shrink() == [0, 1]
            with Join(pg):
                assert_works(pg)

    launch(main, 2, threads=True)


def test_a_joined_rank_refuses_to_shadow_calls_that_differ():
    def main(pg):
        kind = pgsdk.MismatchError if pg.rank() == 2 else pgsdk.AbortedError
        with fails(kind, "active ranks 0 and 1 made different calls"), Join(pg):
            if pg.rank() < 2:
                pg.allreduce(torch.ones(2), ["min", "max"][pg.rank()]).wait()

    run(main, 3, threads=True)


def test_ranks_must_agree_on_throwing():
    def main(pg):
        with fails((pgsdk.MismatchError, pgsdk.AbortedError), "differ in throw_on_early"):
            throwing_on_one_rank(pg)

    run(main, 2, threads=True)


def dying(pg):
    with fails(pgsdk.PeerError, ranks=[1]), Join(pg):
        if pg.rank() == 1:
            die()
        if pg.rank() == 2:
            pg.allreduce(torch.ones(1), "avg").wait()


def test_a_death_reaches_joined_and_active_ranks():
    joined, dead, active = run(dying, 3, check=False)
    assert (joined, active) == (None, None) and "died" in str(dead)


def test_bad_arguments():
    class Uninitialized(Counter):
        def __init__(self, pg):
            self.pg = pg

    with group(pgsdk.MemoryStore(), 0, 1, "a") as a, group(pgsdk.MemoryStore(), 0, 1, "b") as b:
        counter = Counter(a)
        for parts, phrase in [
            ([counter, Counter(b)], 'Counter is on <pgsdk.ProcessGroup "b"'),
            ([b, counter], "must be on one group"),
            ([], "Join(pg)"),
            ([counter, counter], "the same Counter twice"),
            ([a, torch.nn.Linear(1, 1)], "not Linear"),
            (None, "not NoneType"),
            (Uninitialized(a), "must call Joinable.__init__"),
            (Counter(dist.ProcessGroup(0, 1)), "use torch's Join"),
        ]:
            with fails(pgsdk.UsageError, phrase):
                Join(parts)
        with Join(a), Join(b):
            with fails(pgsdk.UsageError, "in a Join already"), Join(counter):
                pass
            assert_works(a)


def test_a_join_leaves_nothing_behind():
    def block():
        pg = group(pgsdk.MemoryStore(), 0, 1)
        tensor = torch.ones(1)
        with pg, Join(pg):
            pg.allreduce(tensor).wait()
        return weakref.ref(pg), weakref.ref(tensor)

    gc.disable()
    try:
        assert [reference() for reference in block()] == [None, None]
    finally:
        gc.enable()
