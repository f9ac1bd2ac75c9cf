"""The Python stacks of another process, which it sends in the format of `faulthandler`."""

import itertools
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pgsdk._common.text import printable

_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.0-9t]*/|/pgsdk/_|^<frozen ")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    is_local: bool  # Whether `file` names a file on this host.

    @property
    def is_the_programs(self) -> bool:
        """Whether it is in the user's own code, and not in Python's or an installed package's."""
        return not _LIBRARY.search(self.file)

    def with_source(self) -> str:
        readable = self.is_local and self.file.endswith(".py") and os.path.isfile(self.file)
        source = linecache.getline(self.file, self.line).strip() if readable else ""
        return f"{self}: {printable(source)}" if source else str(self)

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}, in {printable(self.function)}"


Stack = list[Frame]  # The most recent call is last.


def parse_stacks(data: bytes, is_local: bool) -> list[Stack]:
    """The threads that run the program's own code, or else all. The oldest thread is first."""
    stacks = []
    # faulthandler starts with the newest thread, and with its most recent call.
    for thread in reversed(data.decode(errors="replace").split("\n\n")):
        frames = reversed(_FRAME.findall(thread))
        stacks.append([Frame(_unescape(f), int(n), _unescape(c), is_local) for f, n, c in frames])
    own = [stack for stack in stacks if any(frame.is_the_programs for frame in stack)]
    return own or [stack for stack in stacks if stack]


def position(stack: Stack) -> Frame:
    """The most recent line of the program's own code, or else of any."""
    return next((frame for frame in reversed(stack) if frame.is_the_programs), stack[-1])


def outline(stack: Stack) -> Iterator[str]:
    """A line for each call, but one for all the calls of libraries that lead to the program's."""
    runs = [list(run) for _, run in itertools.groupby(stack, lambda frame: frame.is_the_programs)]
    for run in runs:
        if run[0].is_the_programs or run is runs[-1] or len(run) == 1:
            yield from map(str, run)
        else:
            yield f"({len(run)} calls in libraries)"


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
