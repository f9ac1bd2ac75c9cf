"""A process group for torchft's Manager. It needs the `torchft` extra."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta

import torch
from torch.futures import Future

try:
    import torchft
    from torchft.process_group import ProcessGroupWrapper
except ImportError as error:
    raise ImportError(
        f'pgsdk.torchft needs torchft: run `pip install ".[torchft]"` in a clone. ({error})'
    ) from error

from pgsdk._common.deadline import Timeout, to_seconds
from pgsdk._common.errors import AbortedError, StoreError, UsageError
from pgsdk._torch_compat import process_group
from pgsdk._torch_compat.torch_private.training import GradBucket
from pgsdk.stores import MemoryStore, TCPStore
from pgsdk.stores._store import View

__all__ = ["DistributedDataParallel", "ProcessGroup"]


class ProcessGroup(ProcessGroupWrapper):
    """Use it in place of torchft's `ProcessGroupGloo`. It is alone until the first `configure`.

    `secret` and `options` are those of `pgsdk.ProcessGroup`.
    """

    def __init__(
        self,
        timeout: Timeout = 60,
        *,
        secret: str | bytes | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(timedelta(seconds=to_seconds(timeout)))
        self._secret, self._options = secret, options
        self._start_alone()

    def _start_alone(self) -> None:
        self._pg = self._group = process_group.ProcessGroup(
            MemoryStore(), 0, 1, timeout=self._timeout, secret=self._secret, options=self._options
        )
        self._adapter = self._group._adapter  # Lets a `configure` invalidate torch's own DDP.
        self._client: TCPStore | None = None
        self._is_shut_down = False

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """Forms the group anew at `store_addr`, which is `host:port/prefix`.

        Pending work is aborted. If it raises, the group stays failed until the next `configure`.
        It also opens the group again after `shutdown`.
        """
        if self._is_shut_down:
            self._start_alone()
        self._adapter.check_change(self)
        server, _, prefix = store_addr.partition("/")
        host, _, port = server.rpartition(":")
        try:
            if not (host and port.isascii() and port.isdigit()):
                raise UsageError(f"store_addr must be host:port/prefix, not {store_addr!r}.")
            store = View(self._client_of(host, int(port)), *filter(None, prefix.split("/")))
            self._group.reconfigure(store, rank, world_size)
        except AbortedError:
            raise  # Aborting again would also cut short the configure that overtook this one.
        except BaseException:
            self._group.abort()  # The old ranks must not pass for the new quorum.
            raise

    def _client_of(self, host: str, port: int) -> TCPStore:
        """Most quorums meet where the last did. A replaced client closes once it is unused."""
        client = self._client
        if client is not None and (client.host, client.port) == (host.strip("[]"), port):
            with contextlib.suppress(StoreError):  # Its server may have been restarted.
                client.set_timeout(self._timeout)
                client.check(["pgsdk"])
                return client
        self._client = TCPStore(host, port, timeout=self._timeout)
        return self._client

    def rank(self) -> int:
        return self._group.rank()

    def getBackendName(self) -> str:
        return "torchft-pgsdk"

    def errored(self) -> Exception | None:
        return self._group.errored()

    def set_timeout(self, timeout: Timeout) -> None:
        self._group.set_timeout(timeout)
        super().set_timeout(timedelta(seconds=to_seconds(timeout)))

    def abort(self, errored: bool = True) -> None:
        self._group.abort()

    def shutdown(self) -> None:
        self._group.close()
        if self._client is not None:
            self._client.close()
        self._is_shut_down = True


class DistributedDataParallel(torchft.DistributedDataParallel):
    """torchft's wrapper, except that a failed allreduce only drops the step.

    torchft 0.2's own raises from `backward` then, whatever the process group.
    """

    @staticmethod
    def _comm_hook(state: torchft.Manager, bucket: GradBucket) -> Future[torch.Tensor]:
        gradients = bucket.buffer()
        state.allreduce(gradients).wait()  # The manager keeps any error for `should_commit`.
        done: Future[torch.Tensor] = Future()
        done.set_result(gradients)
        return done
