"""`python -m pgsdk inspect` and `python -m pgsdk release`."""

import argparse

from pgsdk._cli import AddParser, add_command
from pgsdk._common.deadline import to_seconds
from pgsdk._common.errors import PrefixInUseError, UsageError
from pgsdk._common.text import printable

_FORCE_ADVICE = "If you know that its job is dead, add --force."
_HOLDERS_SHOWN = 4


def add_parser(add: AddParser) -> None:
    inspector = add_command(
        add, "inspect", "list a store's groups, and who waits for whom", inspect
    )
    releaser = add_command(add, "release", "free the prefix of a dead job", release)
    for parser in (inspector, releaser):
        parser.add_argument("url", metavar="STORE_URL", help="such as tcp://host:29500")
        parser.add_argument(
            "--timeout",
            type=float,
            default=3,
            help="seconds that the store and each rank get to answer (default: %(default)s)",
        )
    releaser.add_argument(
        "prefix", nargs="?", default="", help="as inspect prints it, if the URL does not end in it"
    )
    releaser.add_argument(
        "--force",
        action="store_true",
        help="assume that unreachable ranks are dead; a rank that is seen alive still blocks it",
    )


def inspect(args: argparse.Namespace) -> None:
    from pgsdk._common.fields import Malformed
    from pgsdk._trace.diagnosis import describe
    from pgsdk._trace.inspector import open_inspector

    with open_inspector(args.url, to_seconds(args.timeout)) as inspector:
        records = inspector.records()
        if not records:
            print("No group holds a prefix here.")
        for prefix, record in records.items():
            try:
                claim, trusted = inspector.decode(record)
            except Malformed as error:
                print(f"{_name(prefix)}: its record cannot be read: {error}.")
                continue
            lines = describe(_name(prefix), claim, trusted, inspector.holders(claim, trusted))
            print(*lines, sep="\n", flush=True)


def release(args: argparse.Namespace) -> None:
    from pgsdk._common.fields import Malformed
    from pgsdk._trace.inspector import Health, open_inspector

    prefix = args.prefix.strip().strip("/")
    with open_inspector(args.url, to_seconds(args.timeout)) as inspector:
        if not (record := inspector.read(prefix)):
            raise UsageError(
                f"no group holds {_name(prefix)}. `inspect` lists those that are held."
            )
        try:
            holders = inspector.holders(*inspector.decode(record))
        except Malformed as error:
            if not args.force:
                raise PrefixInUseError(
                    f"its record cannot be read: {error}. {_FORCE_ADVICE}"
                ) from None
            holders = []
        alive = [h for h in holders if h.health in (Health.ALIVE, Health.FROZEN)]
        unreachable = [h for h in holders if h.health is Health.UNREACHABLE and not args.force]
        if obstacles := alive or unreachable:
            shown = "".join(f"  {h.member} {h.health.value}\n" for h in obstacles[:_HOLDERS_SHOWN])
            advice = "End those processes first." if alive else _FORCE_ADVICE
            raise PrefixInUseError(f"{_name(prefix)} is still held:\n{shown}{advice}")
        inspector.delete(prefix, record)
    print(f"Released {_name(prefix)}.")


def _name(prefix: str) -> str:
    return f'prefix "{printable(prefix)}"' if prefix else "the URL's own prefix"
