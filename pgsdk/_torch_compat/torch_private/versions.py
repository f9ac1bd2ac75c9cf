"""The versions of torch whose private API this package was checked against."""

import torch

from pgsdk._common.errors import UsageError

KNOWN_VERSIONS = ("2.13", "2.14")


def is_known_torch() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in KNOWN_VERSIONS


def require_known_torch(feature: str) -> None:
    if not is_known_torch():
        raise UsageError(
            f"{feature} relies on torch's internals, which pgsdk knows for torch "
            f"{' and '.join(KNOWN_VERSIONS)}, but this is torch {torch.__version__}. "
            "Install one of those, or a newer pgsdk. A group's own methods work without it."
        )
