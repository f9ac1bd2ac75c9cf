"""Stalls threads at random lines, as a loaded host would, to expose tests that assume an order.

`make test-races` puts this folder on PYTHONPATH, so each process that a test starts loads it.
"""

import _thread
import collections
import inspect
import os
import random
import sys
import threading
from pathlib import Path
from time import sleep

ROOT = Path(__file__).resolve().parents[3]
# The chance of a stall before a line, by folder. Each thread scales it by one of `PACES`.
CHANCES = {f"{ROOT}/tests/": 0.1, f"{ROOT}/examples/": 0.05, f"{ROOT}/pgsdk/": 0.003}
PACES = (0, 1, 3, 3)
SHORT_SECONDS, LONG_SECONDS, CHANCE_OF_LONG = 0.06, 0.6, 0.08
# Only the first passes through a line may stall, so that loops stay quick, even over new threads.
PASSES_OF_A_THREAD, PASSES_OF_A_PROCESS = 2, 40

dice = random.SystemRandom()  # It has no state for forked ranks to share.


class Thread(threading.local):
    def __init__(self):
        self.start_over()

    def start_over(self):
        self.passes, self.pace = collections.Counter(), dice.choice(PACES)


this, passes = Thread(), collections.Counter()


def start_over():
    this.start_over()
    passes.clear()


def tracer(chance):
    def on_line(frame, event, _):
        if event == "line":
            place = frame.f_code.co_filename, frame.f_lineno
            this.passes[place] += 1
            if this.passes[place] > PASSES_OF_A_THREAD:
                return on_line
            passes[place] += 1
            if passes[place] <= PASSES_OF_A_PROCESS and dice.random() < chance * this.pace:
                long = dice.random() < CHANCE_OF_LONG
                sleep(dice.uniform(0, LONG_SECONDS if long else SHORT_SECONDS))
        return on_line

    return on_line


TRACERS = {folder: tracer(chance) for folder, chance in CHANCES.items()}
FOLDERS = tuple(TRACERS)


# `folders` is bound early, as calls go on while the interpreter shuts down.
def on_call(frame, event, _, folders=FOLDERS):
    code = frame.f_code
    if not code.co_filename.startswith(folders) or not code.co_flags & inspect.CO_OPTIMIZED:
        return None  # Not ours, or the body of a module or class.
    if code.co_name.startswith("test_"):
        start_over()
    return next(TRACERS[folder] for folder in folders if code.co_filename.startswith(folder))


def start_traced(function, *args, start=_thread.start_new_thread):
    """pgsdk starts its own threads this way, which `threading.settrace` does not reach."""

    def main(*args, **kwargs):
        sys.settrace(on_call)
        function(*args, **kwargs)

    return start(main, *args)


_thread.start_new_thread = start_traced
os.register_at_fork(after_in_child=start_over)
threading.settrace(on_call)
sys.settrace(on_call)
