"""`python -m pgsdk inspect` and `python -m pgsdk release`."""

import argparse
import contextlib
from typing import TYPE_CHECKING

from pgsdk._cli import AddParser, add_command
from pgsdk._common.deadline import to_seconds
from pgsdk._common.errors import PrefixInUseError, UsageError
from pgsdk._common.fields import Malformed

if TYPE_CHECKING:
    from pgsdk._trace.inspector import Inspector, Survey

_FORCE_ADVICE = "If you know that its job is dead, add --force."
_HOLDERS_SHOWN = 4
_URL_HELP = "such as tcp://host:29500"


def add_parser(add: AddParser) -> None:
    inspector = add_command(add, "inspect", "show who a stuck job is waiting for", inspect)
    releaser = add_command(add, "release", "free the prefix of a dead job", release)
    job = inspector.add_mutually_exclusive_group(required=True)
    job.add_argument("url", metavar="STORE_URL", nargs="?", help=_URL_HELP)
    job.add_argument("--pid", type=int, help="any process of the job, or its launcher")
    releaser.add_argument("url", metavar="STORE_URL", help=_URL_HELP)
    for parser in (inspector, releaser):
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
    from pgsdk._trace.diagnosis import describe
    from pgsdk._trace.discovery import survey_job
    from pgsdk._trace.inspector import Inspector

    with contextlib.closing(Inspector(to_seconds(args.timeout))) as inspector:
        if args.url is None:
            surveys = survey_job(args.pid, inspector, note=print)
        else:
            surveys = _survey_store(args.url, inspector)
        for line in describe(surveys, inspector):
            print(line, flush=True)


def _survey_store(url: str, inspector: "Inspector") -> list["Survey"]:
    from pgsdk._settings import checked_secret
    from pgsdk._trace.diagnosis import name_prefix
    from pgsdk._trace.inspector import FoundClaim
    from pgsdk._trace.stored_claims import open_claims

    secret, claims = checked_secret(None), []
    with open_claims(url, secret, inspector.timeout) as stored:
        records = stored.records()
    if not records:
        print("No group holds a prefix here.")
    for prefix, record in records.items():
        try:
            claims.append(FoundClaim.decode(prefix, record, secret))
        except Malformed as error:
            print(f"{name_prefix(prefix)}: its record cannot be read: {error}.")
    return inspector.survey(claims)


def release(args: argparse.Namespace) -> None:
    from pgsdk._settings import checked_secret
    from pgsdk._trace.diagnosis import name_prefix
    from pgsdk._trace.inspector import FoundClaim, Health, Inspector
    from pgsdk._trace.stored_claims import open_claims

    prefix, secret = args.prefix.strip().strip("/"), checked_secret(None)
    name = name_prefix(prefix)
    with (
        contextlib.closing(Inspector(to_seconds(args.timeout))) as inspector,
        open_claims(args.url, secret, inspector.timeout) as stored,
    ):
        if not (record := stored.read(prefix)):
            raise UsageError(f"no group holds {name}. `inspect` lists those that are held.")
        try:
            holders = inspector.survey([FoundClaim.decode(prefix, record, secret)])[0].holders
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
            raise PrefixInUseError(f"{name} is still held:\n{shown}{advice}")
        stored.delete(prefix, record, inspector.endpoint.member)
    print(f"Released {name}.")
