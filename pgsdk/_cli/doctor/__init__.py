"""`python -m pgsdk doctor`."""

import argparse
from collections.abc import Callable

from pgsdk._cli import AddParser, add_command
from pgsdk._cli.doctor import gpus, install, transports
from pgsdk._common.errors import Error


def add_parser(add: AddParser) -> None:
    add_command(add, "doctor", "report on this install, and try it on the CPU and the GPUs", run)


def run(args: argparse.Namespace) -> None:
    _report("pgsdk", install.package)
    _report("python", install.python)
    _report("torch", install.torch_build)
    # A core that is built already needs neither of these two.
    _report("compiler", install.compiler)
    _report("build cache", install.cache)
    if not _report("core", install.core):
        raise Error("the core is missing, so no group can be made.")
    _report("vectors", install.vectors)
    _report("backends", install.backends)
    passed = [
        _report("gloo", install.gloo_switch),
        _report("shm", lambda: transports.check("auto")),
        _report("tcp", lambda: transports.check("tcp")),
        gpus.check_all(_report),
    ]
    if not all(passed):
        raise Error("the self-check failed.")


def _report(label: str, find: Callable[[], str]) -> bool:
    """Prints one line, and returns whether `find` succeeded."""
    try:
        text, passed = find(), True
    except Error as error:
        text, passed = f"FAILED: {error}", False
    print(f"{label:<12}{text}", flush=True)
    return passed
