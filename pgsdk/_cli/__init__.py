"""The commands of `python -m pgsdk`. None loads the core until it runs, as that may build it."""

import argparse
from collections.abc import Callable

AddParser = Callable[..., argparse.ArgumentParser]


def add_command(
    add: AddParser, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    parser = add(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run)
    return parser
