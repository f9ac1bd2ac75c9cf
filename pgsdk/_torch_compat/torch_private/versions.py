"""The versions of torch whose private API this package was checked against."""

import torch

from pgsdk._common.errors import UsageError

KNOWN_VERSIONS = ("2.11", "2.13", "2.14")
KNOWN_IN_WORDS = f"{', '.join(KNOWN_VERSIONS[:-1])} and {KNOWN_VERSIONS[-1]}"


def is_known_torch() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in KNOWN_VERSIONS


def require_known_torch(feature: str) -> None:
    if not is_known_torch():
        raise UsageError(
            f"{feature} relies on torch's internals, which pgsdk knows for torch "
            f"{KNOWN_IN_WORDS}, but this is torch {torch.__version__}. "
            "Install one of those, or a newer pgsdk. A group's own methods work without it."
        )
