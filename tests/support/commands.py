"""Runs `python -m pgsdk` in this process."""

import contextlib
import io
import re
import time

from pgsdk.__main__ import main


def command(*words):
    """The exit code, and all that it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return main([str(word) for word in words]), out.getvalue()


def inspect_until(job, *patterns, timeout=3, patience=30):
    """`job` is a store's URL or a pid. Gives the first report that has all of `patterns`."""
    words = ["--pid", job] if isinstance(job, int) else [job]
    end = time.monotonic() + patience
    while True:
        code, text = command("inspect", *words, "--timeout", timeout)
        if code == 0 and all(re.search(pattern, text) for pattern in patterns):
            return text
        assert time.monotonic() < end, text
        time.sleep(0.1)


def verdicts(report):
    return [line for line in report.splitlines() if line.startswith("=> ")]


def line_of(path, marker):
    """`path:number` of the line that ends in the comment `marker`."""
    with open(path) as file:
        (number,) = (n for n, line in enumerate(file, 1) if line.endswith(f"# {marker}\n"))
    return f"{path}:{number}"
