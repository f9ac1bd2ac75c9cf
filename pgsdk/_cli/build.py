"""`python -m pgsdk build`."""

import argparse

from pgsdk._build import built_extension, copy_into_package
from pgsdk._cli import AddParser, add_command


def add_parser(add: AddParser) -> None:
    parser = add_command(add, "build", "build the core now, and print where it is", run)
    parser.add_argument(
        "--into-package",
        action="store_true",
        help="also copy it into the installed package, for an image or a read-only install",
    )


def run(args: argparse.Namespace) -> None:
    print(copy_into_package() if args.into_package else built_extension())
