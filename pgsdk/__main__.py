"""The `python -m pgsdk` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from pgsdk._cli import build, claims, doctor, timeline
from pgsdk._cli.bench import command as bench
from pgsdk._common.errors import Error, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pgsdk")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (claims, timeline, doctor, build, bench):
        command.add_parser(commands.add_parser)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except Error as error:
        print(f"{parser.prog} {args.command}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would otherwise complain as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


if __name__ == "__main__":
    sys.exit(main())
