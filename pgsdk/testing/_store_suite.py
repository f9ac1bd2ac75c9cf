"""What every store must do, as tests that pytest collects from a subclass."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pgsdk._backends.torch_private import make_gloo
from pgsdk._common.errors import ClosedError, DeadlineError, StoreError, UsageError
from pgsdk.stores import Store
from pgsdk.testing._asserts import equal, raises

T = TypeVar("T")

# This is far longer than a healthy call takes, even on a busy machine.
_TIMEOUT = 30.0


class StoreConformance:
    """Subclass this as `Test...` in a pytest file, and write `make_store`."""

    #: The size of the large value that is stored and read back.
    large_value_bytes = 9 << 20

    def make_store(self) -> Store:
        """A new store with no keys. The suite closes it."""
        raise NotImplementedError(f"{type(self).__name__} must define make_store.")

    def connect(self, store: Store) -> Store:
        """Another client of `store`'s keys. Override it to make a real second connection."""
        return store.clone()

    def setup_method(self) -> None:
        self._cleanup = ExitStack()
        self._threads = self._cleanup.enter_context(ThreadPoolExecutor(4))

    def teardown_method(self) -> None:
        self._cleanup.close()

    def _open(self, peer: Store | None = None) -> Store:
        store = self._cleanup.enter_context(self.make_store() if not peer else self.connect(peer))
        store.set_timeout(_TIMEOUT)
        return store

    def _blocked(self, call: Callable[..., T], *args: object) -> Future[T]:
        future = self._threads.submit(call, *args)
        assert not wait([future], timeout=0.03).done, f"did not block: {future.result()!r}"
        return future

    def _race(self, store: Store, work: Callable[[Store, int], T]) -> list[T]:
        clients = [store, store, self._open(store), self._open(store)]
        return list(self._threads.map(work, clients, range(len(clients))))

    def test_values_come_back_unchanged(self) -> None:
        store = self._open()
        other = self._open(store)
        for value in (b"plain", b"", bytes(range(256)), b"\r\n"):
            store.set("key", value)
            equal(other.get("key"), value)
        store.set("key", "h\xe9")
        equal(other.get("key"), b"h\xc3\xa9")

    def test_any_text_is_a_key_of_its_own(self) -> None:
        store = self._open()
        keys = ["", "a", "A", "a/b", "/a", "a%2Fb", "a b", "a\n", "a\0b", "*", "\u952e", "k" * 999]
        store.multi_set(keys, [str(index) for index in range(len(keys))])
        equal(store.multi_get(keys), [b"%d" % index for index in range(len(keys))])
        equal(store.list_keys(), sorted(keys))
        equal(store.num_keys(), len(keys))

    def test_check_and_delete(self) -> None:
        store = self._open()
        store.multi_set(["a", "empty"], ["1", ""])
        equal(store.check(["a", "empty", "a"]), True)
        equal(store.check(["a", "missing"]), False)
        equal(store.multi_get(["empty", "a"]), [b"", b"1"])
        equal([store.delete_key(k) for k in ("a", "a", "empty")], [True, False, True])
        equal(store.check(["a"]), False)
        equal(store.list_keys(), [])

    def test_empty_lists(self) -> None:
        store = self._open()
        store.wait([])
        store.multi_set([], [])
        equal((store.check([]), store.multi_get([])), (True, []))

    def test_add(self) -> None:
        store = self._open()
        equal([store.add("n", amount) for amount in (0, 5, -7)], [0, 5, -2])
        equal(store.get("n"), b"-2")
        store.set("n", str(2**62))
        equal(store.add("n", 1), 2**62 + 1)

    def test_add_refuses_text(self) -> None:
        store = self._open()
        store.set("n", "text")
        with raises(StoreError):
            store.add("n", 1)
        equal(store.get("n"), b"text")

    def test_compare_set(self) -> None:
        store = self._open()
        equal(store.compare_set("k", "old", "new"), b"old")
        equal(store.check(["k"]), False)
        equal(store.compare_set("k", "", "first"), b"first")
        equal(store.compare_set("k", "", "second"), b"first")
        equal(store.compare_set("k", "wrong", "second"), b"first")
        equal(store.compare_set("k", "first", ""), b"")
        equal(store.compare_set("k", "wrong", "third"), b"")
        equal(store.compare_set("k", "", b"\xff\0"), b"\xff\0")
        equal(store.get("k"), b"\xff\0")

    def test_append(self) -> None:
        store = self._open()
        for part in ("a", "", b"\0b"):
            store.append("k", part)
        equal(store.get("k"), b"a\0b")

    def test_add_and_append_are_atomic(self) -> None:
        def work(client: Store, index: int) -> list[int]:
            for _ in range(10):
                client.append("log", str(index))
            return [client.add("n", 1) for _ in range(10)]

        store = self._open()
        equal(sorted(n for seen in self._race(store, work) for n in seen), list(range(1, 41)))
        equal(sorted(store.get("log")), sorted(b"0123" * 10))

    def test_compare_set_has_one_winner(self) -> None:
        def work(client: Store, index: int) -> list[bytes]:
            return [client.compare_set(f"k{turn}", "", str(index)) for turn in range(10)]

        store = self._open()
        seen = self._race(store, work)
        equal(seen, [store.multi_get([f"k{turn}" for turn in range(10)])] * len(seen))

    def test_every_write_wakes_a_get_on_the_same_object(self) -> None:
        store = self._open()
        writes: dict[str, Callable[[str], object]] = {
            "set": lambda key: store.set(key, "1"),
            "add": lambda key: store.add(key, 1),
            "append": lambda key: store.append(key, "1"),
            "compare_set": lambda key: store.compare_set(key, "", "1"),
            "multi_set": lambda key: store.multi_set([key], ["1"]),
        }
        for key, write in writes.items():
            getting = self._blocked(store.get, key)
            write(key)
            equal(getting.result(), b"1")

    def test_wait_needs_every_key(self) -> None:
        store = self._open()
        other = self._open(store)
        waiting: Future[Any] = self._blocked(store.wait, ["a", "b"])
        getting: Future[Any] = self._blocked(store.multi_get, ["b", "a"])
        other.set("a", "1")
        other.compare_set("b", "not held", "2")
        assert not wait([waiting, getting], timeout=0.05).done, "returned with a key missing"
        other.set("b", "2")
        equal((waiting.result(), getting.result()), (None, [b"2", b"1"]))

    def test_waits_keep_their_deadline(self) -> None:
        store = self._open()
        start = time.monotonic()
        with raises(DeadlineError, "missing"):
            store.wait(["missing"], timedelta(seconds=0.05))
        store.set_timeout(0.1)
        equal(store.timeout, timedelta(seconds=0.1))
        with raises(DeadlineError, "missing"):
            store.get("missing")
        assert 0.15 <= time.monotonic() - start < _TIMEOUT / 3
        store.set_timeout(_TIMEOUT)
        store.set("missing", "late")
        equal(store.get("missing"), b"late")

    def test_ctrl_c_ends_a_wait(self) -> None:
        store = self._open()
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        self._cleanup.callback(signal.signal, signal.SIGINT, previous)
        timer = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        self._cleanup.callback(timer.cancel)
        start = time.monotonic()
        with raises(KeyboardInterrupt):
            timer.start()
            store.get("key")
        assert time.monotonic() - start < _TIMEOUT / 3
        store.set("key", "value")
        equal(store.get("key"), b"value")

    def test_large_value(self) -> None:
        store = self._open()
        value = os.urandom(min(self.large_value_bytes, store.max_value_bytes))
        store.set("key", value)
        assert self._open(store).get("key") == value
        equal(store.list_keys(), ["key"])
        equal(store.delete_key("key"), True)

    def test_torchs_other_argument_forms(self) -> None:
        store: Any = self._open()
        equal(store.compare_set(b"key", "", "v"), b"v")
        equal(store.multi_get(["key", b"key"]), [b"v", b"v"])
        store.set_timeout(timedelta(0))
        getting = self._blocked(store.get, "later")
        store.set("later", "v")
        equal(getting.result(), b"v")

    def test_bad_arguments_change_nothing(self) -> None:
        store: Any = self._open()
        cases: list[tuple[Any, ...]] = [
            ("limit", store.set, "k", bytes(store.max_value_bytes + 1)),
            ("limit", store.set, "k" * 5000, "v"),
            ("str", store.set, 1, "v"),
            ("Unicode", store.set, b"\xff", "v"),
            ("str or bytes", store.set, "k", 1),
            ("integer", store.add, "k", 1.5),
            ("64 bits", store.add, "k", 2**63),
            ("list", store.wait, "k"),
            ("timeout", store.wait, ["k"], -1),
            ("values", store.multi_set, ["a", "b"], ["1"]),
        ]
        for text, method, *args in cases:
            with raises(UsageError, text):
                method(*args)
        equal(store.list_keys(), [])

    def test_close_ends_waits_and_later_calls(self) -> None:
        store = self._open()
        view = store.prefix("view")
        getting = self._blocked(store.get, "key")
        store.close()
        store.close()
        for call in (getting.result, store.num_keys, store.clone, lambda: view.set("k", "v")):
            with raises(ClosedError):
                call()

    def test_clone_shares_keys_only(self) -> None:
        store = self._open()
        with store.clone() as clone:
            clone.set("key", "value")
            clone.set_timeout(1)
        equal((store.get("key"), store.timeout), (b"value", timedelta(seconds=_TIMEOUT)))

    def test_prefixes_are_apart(self) -> None:
        store = self._open()
        places = [
            (store.prefix("a"), "b/k"),
            (store.prefix("a/b"), "k"),
            (store.prefix("a%2Fb"), "k"),
            (store.prefix("a").prefix("b"), "k"),
        ]
        for index, (view, key) in enumerate(places):
            view.set(key, str(index))
        for index, (view, key) in enumerate(places):
            equal((view.get(key), view.list_keys()), (b"%d" % index, [key]))

    def test_calls_from_torch(self) -> None:
        store = self._open()
        outer: Any = dist.PrefixStore("outer", store.prefix("inner"))
        outer = outer.clone()
        gc.collect()  # Only torch's C++ refers to the views now.
        outer.set("a", b"\xff")
        outer.append("a", "1")
        outer.multi_set(["b"], [""])
        outer.wait(["a", "b"])
        equal(outer.multi_get(["a", "b"]), [b"\xff1", b""])
        equal((outer.add("n", 2), outer.compare_set("n", "2", "x")), (2, b"x"))
        equal((outer.delete_key("n"), outer.check(["n"]), outer.num_keys()), (True, False, 2))
        outer.set_timeout(timedelta(seconds=0.05))
        with raises(DeadlineError):
            outer.get("missing")

    def test_gloo_meets_through_it(self) -> None:
        def rank_main(client: Store, rank: int) -> float:
            timeout = timedelta(seconds=_TIMEOUT)
            group = make_gloo(client.prefix("gloo"), rank, 4, timeout, "127.0.0.1")
            tensor = torch.ones(1)
            group.allreduce([tensor]).wait()
            groups.append(group)  # No rank may hang up while another is still reading.
            return tensor.item()

        groups: list[object] = []
        equal(self._race(self._open(), rank_main), [4.0] * 4)
