"""A group's records and hooks, and the thread that runs hooks, logs and saves traces."""

import logging
import os
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from pgsdk._common.atomic import Step
from pgsdk._common.errors import Error, UsageError
from pgsdk._common.limits import explain
from pgsdk._common.text import printable
from pgsdk._group.context import GroupContext
from pgsdk._native import MAX_RECORDS, Observer, Session
from pgsdk._settings import from_environment
from pgsdk._trace.file import Origin, write_trace
from pgsdk._trace.records import Record, Status, read_record, read_status

# Only problems with hooks and traces are logged above INFO, so nothing else shows by default.
_log = logging.getLogger("pgsdk")

_Event = Literal["start", "end", "failure"]


class HookHandle:
    """Removes a hook, with `remove()` or at the end of a `with` block."""

    def __init__(self, instrumentation: "Instrumentation") -> None:
        self._instrumentation = weakref.ref(instrumentation)

    def remove(self) -> None:
        """Lets the hook catch up with what has happened, for 2 s at most, and removes it."""
        if instrumentation := self._instrumentation():
            instrumentation.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Instrumentation:
    """Only the group refers to this strongly. Hooks often refer to the group, so a reference from
    the event thread would keep the group from being collected."""

    def __init__(self, context: GroupContext, lock: threading.RLock) -> None:
        """`lock` is the group's, which is held while it changes its members."""
        self._records = _records_setting()
        self._folder = _trace_folder()
        self._lock = lock
        # Replaced, never changed, so that it can be read with no lock.
        self._hooks: _Hooks = {}
        self._starting = threading.local()
        self._reader = self._reader_of(context)

    def _reader_of(self, context: GroupContext) -> "_EventReader":
        # An observer stays with the communicator that its session has now.
        session = Session(context.communicator, 1, None)
        observer = Observer(session, context.unique_id, self._records)
        origin = Origin(context.name, context.unique_id, observer.rank_and_size()[0])
        logs_operations = _log.isEnabledFor(logging.DEBUG)
        return _EventReader(observer, origin, self._folder, weakref.ref(self), logs_operations)

    def start(self) -> None:
        """Starts the thread, if anything needs it. It is idempotent."""
        self._start_reader(self._reader)

    def prepare(self, context: GroupContext) -> Step:
        """Starts reading the events of `context`, and returns the step that switches to it."""
        self._start_reader(reader := self._reader_of(context))
        return partial(setattr, self, "_reader", reader)

    def _start_reader(self, reader: "_EventReader") -> None:
        if self._hooks or self._folder or _log.isEnabledFor(logging.INFO):
            self._subscribe(reader, self._hooks)
            _log.info(
                "%s: joined %d ranks", _label(reader.origin), reader.observer.rank_and_size()[1]
            )

    def status(self, records: int = MAX_RECORDS) -> Status:
        return read_status(self._reader.observer.status(records))

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"path must name a file or a folder, not {path!r}.")
        reader = self._reader
        return write_trace(path, reader.origin, reader.observer.status(MAX_RECORDS))

    def add(self, event: _Event, hook: Callable[[Any], object]) -> HookHandle:
        if not callable(hook):
            raise UsageError(f"A hook must be callable, not {type(hook).__name__}.")
        handle = HookHandle(self)
        self.status(0)  # This raises in a forked child.
        with self._lock:
            hooks = {**self._hooks, handle: (event, hook)}
            self._subscribe(self._reader, hooks)
            self._hooks = hooks
        return handle

    def remove(self, handle: HookHandle) -> None:
        thread = self._reader.thread
        listening = thread is not None and thread.is_alive()
        try:
            if listening and handle in self._hooks:
                self._reader.observer.flush()
        finally:
            with self._lock:
                self._hooks = {
                    key: value for key, value in self._hooks.items() if key is not handle
                }
                if listening:
                    self._subscribe(self._reader, self._hooks)

    def run(self, event: _Event, argument: Record | Error, caught: type[BaseException]) -> None:
        for handle, (when, hook) in self._hooks.items():
            try:
                if when == event and handle in self._hooks:
                    hook(argument)
            except caught:
                _log.exception("%s: an on_%s hook raised", _label(self._reader.origin), event)

    def starting(self, text: str) -> None:
        # A hook's own operations call no hooks, which would recurse without end.
        if not getattr(self._starting, "busy", False):
            self._starting.busy = True
            try:
                # Ctrl-C goes on to the caller, whose operation is then not issued.
                self.run("start", read_record(text), Exception)
            finally:
                self._starting.busy = False

    def _subscribe(self, reader: "_EventReader", hooks: "_Hooks") -> None:
        instrumentation = weakref.ref(self)

        def starting(text: str) -> None:
            if alive := instrumentation():
                alive.starting(text)

        reader.start()
        events = {event for event, _ in hooks.values()}
        reader.observer.subscribe(
            starting if "start" in events else None, "end" in events or reader.logs_operations
        )


_Hooks = dict[HookHandle, tuple[_Event, Callable[[Any], object]]]


@dataclass
class _EventReader:
    """The thread that handles the events of one context, until that is closed."""

    observer: Observer
    origin: Origin
    folder: Path | None
    instrumentation: Callable[[], Instrumentation | None]
    logs_operations: bool
    thread: threading.Thread | None = None
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def start(self) -> None:
        if self.thread is None:
            self.observer.subscribe(None, False)  # Events are kept from here on.
            thread = threading.Thread(target=self._read_events, name="pgsdk-hooks", daemon=True)
            try:
                thread.start()
            except (RuntimeError, MemoryError) as error:
                raise Error(explain(error)) from error
            self.thread = self.thread or thread

    def _read_events(self) -> None:
        if not self._reading.acquire(blocking=False):
            return  # An interrupted `start` had started a thread after all.
        self.thread = threading.current_thread()
        while "closed" not in [self._handle(*event) for event in self.observer.take_events()]:
            self.observer.finish()
        self.observer.subscribe(None, False)
        self.observer.finish()

    def _handle(self, kind: str, detail: Any, missed: int) -> str:
        label = _label(self.origin)
        if missed:
            _log.warning("%s: hooks fell behind, and missed %d operations", label, missed)
        if kind == "ended":
            record = read_record(detail)
            micros = ((record.end or record.start) - record.start) * 1e6
            _log.debug("%s: %s %s in %.1f us", label, record, record.state, micros)
            self._run_hooks("end", record)
        elif kind == "failed":
            self._save_trace()
            _log.info("%s: failed with %s: %s", label, type(detail).__name__, detail)
            self._run_hooks("failure", detail)
        elif kind == "shrunk":
            status = read_status(self.observer.status(0))
            _log.info("%s: is now rank %d of %d", label, status.rank, status.size)
        else:
            self._save_trace()
            _log.info("%s: closed", label)
        return kind

    def _run_hooks(self, event: _Event, argument: Record | Error) -> None:
        if instrumentation := self.instrumentation():
            instrumentation.run(event, argument, BaseException)

    def _save_trace(self) -> None:
        try:
            if self.folder is not None and read_status(self.observer.status(1)).records:
                write_trace(f"{self.folder}/", self.origin, self.observer.status(MAX_RECORDS))
        except Error as error:
            _log.error("%s: %s", _label(self.origin), error)


def _label(origin: Origin) -> str:
    return f'group "{origin.group}", rank {origin.first_rank}'


def _records_setting() -> int | None:
    text = from_environment("PGSDK_RECORDS")
    if text is None:
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_RECORDS:
        raise UsageError(f"PGSDK_RECORDS must be from 1 to {MAX_RECORDS}, not {text!r}.")
    return int(text)


def _trace_folder() -> Path | None:
    text = from_environment("PGSDK_TRACE_DIR")
    if text is None:
        return None
    folder = Path(os.path.expanduser(text)).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"PGSDK_TRACE_DIR cannot be made: {printable(error)}.") from None
    return folder
