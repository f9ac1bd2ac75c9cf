"""Store URLs. No error shows any part of one, since a misplaced password could be anywhere."""

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import unquote

from pgsdk._common.errors import UsageError
from pgsdk._common.text import host_port, printable

_DEFAULT_PORTS = {"tcp": None, "redis": 6379, "rediss": 6379, "etcd": 2379, "etcds": 2379}
_TLS_SCHEMES = ("rediss", "etcds")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_PARTS = re.compile(r"([A-Za-z]+)://([^/?]*)([^?]*)(?:\?(.*))?")
_SERVER = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%25[\w.-]+)?)\]|([\w.-]+))(?::([0-9]{1,5}))?")


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str = ""
    port: int = 0
    username: str = ""
    password: str = field(default="", repr=False)
    database: int = 0
    path: str = ""
    names: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    unprefixed: str = field(default="", repr=False, compare=False)  # password and all

    def __str__(self) -> str:
        database = f"/{self.database}" if self.database else ""
        return f"{self.scheme}://{host_port(self.host, self.port)}{database}"

    def tls(self) -> ssl.SSLContext | None:
        """A context that checks the server's certificate and name, if the scheme asks for TLS."""
        if self.scheme not in _TLS_SCHEMES:
            return None
        authority, certificate, key = map(self.options.get, _TLS_OPTIONS)
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                # An empty passphrase makes an encrypted key fail, rather than prompt.
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            named = ", ".join(self.options)
            raise UsageError(f"Cannot load the URL's {named}: {printable(error)}.") from None
        return context


def parse(url: object) -> Url:
    if not isinstance(url, str):
        raise UsageError(f"A store URL must be a str, not {type(url).__name__}.")
    url = url.strip()
    if not url.isprintable() or "#" in url:
        raise UsageError('A store URL must have control characters and "#" percent-encoded.')
    match = _PARTS.fullmatch(url)
    if match is None or (scheme := match[1].lower()) not in ("file", *_DEFAULT_PORTS):
        raise UsageError(
            "A store URL starts with tcp://, file://, redis://, rediss://, etcd:// or etcds://."
        )
    authority, path, query = match[2], match[3], match[4] or ""
    if scheme == "file":
        if authority not in ("", "localhost") or not path:
            raise UsageError("A file URL has an absolute path, as in file:///shared/job.store.")
        prefix = _options(query, ("prefix",)).get("prefix", "")
        return Url(scheme, path=_decode(path), names=tuple(map(_decode, _split(prefix))))
    if "@" in path + query:
        raise UsageError(
            'The store URL has "@" after its host. In a password write "/" as %2F and "?" as %3F; '
            'elsewhere write "@" as %40.'
        )
    credentials, _, server = authority.rpartition("@")
    username, _, password = credentials.partition(":")
    if credentials and scheme == "tcp":
        raise UsageError("A tcp:// store has no user or password.")
    host, port = _server(server, _DEFAULT_PORTS[scheme])
    parts, database = _split(path.removeprefix("/")), 0
    if scheme.startswith("redis") and parts and re.fullmatch("[0-9]{1,9}", parts[0]):
        database = int(parts.pop(0))
    options = _options(query, _TLS_OPTIONS if scheme in _TLS_SCHEMES else ())
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise UsageError("The store URL has ssl_keyfile but no ssl_certfile.")
    return Url(
        scheme,
        host,
        port,
        _decode(username),
        _decode(password),
        database,
        names=tuple(map(_decode, parts)),
        options={name: _decode(value) for name, value in options.items()},
        unprefixed=f"{scheme}://{authority}/{database or ''}?{query}",
    )


def parse_server(url: str, kind: str) -> Url:
    """The URL that the store class for `kind` was given."""
    parsed = parse(url)
    if not parsed.scheme.startswith(kind):
        raise UsageError(f"This store's URL must start with {kind}:// or {kind}s://.")
    if parsed.names:
        raise UsageError("The URL has a prefix. Pass it to open_store, or call .prefix(name).")
    return parsed


def _server(text: str, default_port: int | None) -> tuple[str, int]:
    match = _SERVER.fullmatch(text)
    if match is None:
        raise UsageError("The store URL needs host:port, with an IPv6 address in square brackets.")
    port = int(match[3]) if match[3] else default_port
    if port is None or port > 65535 or (port == 0 and default_port):
        raise UsageError("The store URL needs a port from 1 to 65535.")
    return (match[1] or match[2]).replace("%25", "%"), port


def _split(prefix: str) -> list[str]:
    parts = prefix.removesuffix("/").split("/") if prefix else []
    if not all(parts):
        raise UsageError("The store URL's prefix has an empty name.")
    return parts


def _options(query: str, allowed: tuple[str, ...]) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in query.split("&") if query else []:
        name, _, value = pair.partition("=")
        if name not in allowed or name in options or not value:
            raise UsageError(
                "The store URL has an unknown, repeated or empty option. "
                f"Its scheme takes: {', '.join(allowed) or 'no options'}."
            )
        options[name] = value
    return options


def _decode(text: str) -> str:
    try:
        decoded = unquote(text, errors="strict")
    except UnicodeDecodeError:
        decoded = None
    if decoded is None or "\0" in decoded:
        raise UsageError("The store URL has a percent escape that is not UTF-8 text.")
    return decoded
