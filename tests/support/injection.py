"""Raises an exception at one step of a call, as Ctrl-C or a failing allocation can."""

import gc
import itertools
import linecache
import re
import sys
from pathlib import Path

import pgsdk

PACKAGE = str(Path(pgsdk.__file__).parent)
# Calls into these parts count as one step each.
_WHOLE = re.compile(
    r"/(_rendezvous/|stores/|_backends/|_settings.py|_torch_compat/(world|patches).py)"
)


class Injected(BaseException):
    pass


class Step:
    """The `number`-th line of the package that a call runs, or native call that it returns from."""

    def __init__(self, number):
        self._left, self._blocks, self.place = number, set(), None

    def run(self, function, *args, **kwargs):
        """The call's result, or None if the exception came out of it."""
        profile, trace = sys.getprofile(), sys.gettrace()
        gc.disable()  # Python ignores an exception in a finalizer.
        try:
            sys.setprofile(self._see)
            sys.settrace(self._see)
            return function(*args, **kwargs)
        except Injected:
            return None
        finally:
            sys.settrace(trace)
            sys.setprofile(profile)
            gc.enable()

    def _see(self, frame, event, _):
        file = frame.f_code.co_filename
        if self.place or not file.startswith(PACKAGE) or _is_part_of_a_step(frame):
            return None
        if event == "line" and linecache.getline(file, frame.f_lineno).lstrip().startswith("with "):
            # Python reports this line again before `__exit__`, where no signal can be handled.
            self._blocks ^= {block := (id(frame), frame.f_lineno)}
            if block not in self._blocks:
                return self._see
        if event in ("line", "c_return"):
            if (left := self._left) == 0:
                self.place = f"{event} at {file}:{frame.f_lineno}"
                raise Injected
            self._left = left - 1
        return self._see


def _is_part_of_a_step(frame):
    while frame is not None and (file := frame.f_code.co_filename).startswith(PACKAGE):
        if _WHOLE.search(file):
            return True
        frame = frame.f_back
    return False


def at_each_step(trial, stride=1):
    """Calls `trial(step)` for each step in turn, until the call under test runs to its end."""
    for number in itertools.count(0, stride):
        step = Step(number)
        try:
            trial(step)
        except BaseException as error:
            raise AssertionError(f"after a failure at step {number}, a {step.place}") from error
        if step.place is None:
            assert number > 10, "the call ran none of the package's code"
            return
