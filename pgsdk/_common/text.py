"""Pieces of messages: foreign text made safe, addresses, limits and ranks."""

from collections.abc import Iterable

_MAX_SHOWN = 200


def printable(text: object, secrets: Iterable[str] = ()) -> str:
    """`text` on one short line, with control characters escaped and `secrets` hidden."""
    whole = str(text)
    for secret in secrets:
        if secret:
            whole = whole.replace(secret, "***")
    shown = whole[:_MAX_SHOWN]
    if not shown.isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown + "..." if len(whole) > _MAX_SHOWN else shown


def host_port(host: str, port: int) -> str:
    return printable(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def past_limit(what: str, size: int, limit: int) -> str:
    return f"{what} is {size:,} bytes, and the limit is {limit:,} bytes ({limit / 2**20:g} MiB)."


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:20]))
    more = f" and {len(ranks) - 20} more" if len(ranks) > 20 else ""
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}{more}"
