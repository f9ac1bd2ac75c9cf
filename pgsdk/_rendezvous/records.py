"""What ranks tell each other about themselves, and the record that claims a prefix."""

import hmac
import re
import socket
from dataclasses import dataclass
from typing import Any

from pgsdk._common.fields import Fields, Malformed, checked, dump_json, load_json
from pgsdk._common.text import host_port, printable
from pgsdk._native import MAX_RANKS, MAX_STREAMS
from pgsdk._rendezvous.addresses import MAX_ADDRESSES, family_of

# The newest format of the record, and of the messages of a rendezvous. Format 2 changes only how
# the leader of a forming claim is reached, so all other claims are still written as format 1.
FORMAT_VERSION = 2
MAX_RECORD_BYTES = 2 << 20
NO_NUMA_NODE = -1

FORMING, LIVE, RELEASING = "forming", "live", "releasing"
# The states of an elastic job, before and after it first has enough workers.
GATHERING, RUNNING = "gathering", "running"

_BACKEND = re.compile(r"[ -~]{1,200}")
_NONCE = re.compile(r"[0-9a-f]{32}")
_BOOT = re.compile(r"[0-9a-f-]{0,36}")
_CPUS = re.compile(r"[0-9a-f]{1,1024}")
_STATE = re.compile(f"{FORMING}|{LIVE}|{RELEASING}|{GATHERING}|{RUNNING}")


def sign(key: bytes, *parts: bytes) -> bytes:
    # `hmac.digest` takes OpenSSL's locks without the GIL, so a forked child could inherit them.
    return hmac.new(key, b"".join([b"%d:%s" % (len(p), p) for p in parts]), "sha256").digest()


@dataclass(frozen=True)
class Member:
    """A process that is in a group, or asks to be. Its fields are stored, so their names stay."""

    rank: int | None  # None asks for any free rank.
    size: int
    backend: str
    protocol: int
    nonce: str  # Random. It also names the process's Unix socket.
    address: str
    port: int
    shares_memory: bool
    hostname: str
    pid: int
    boot: str  # The id of the running kernel.
    network: int  # The id of the network namespace.
    cpus: str  # The mask of the CPUs that it may run on, in hexadecimal.
    others: tuple[str, ...] = ()  # More addresses to try, where the right one is in doubt.
    parallel: tuple[str, ...] = ()  # The addresses of more interfaces, which TCP links also use.
    streams: int = 1  # How many a TCP link has to each interface.
    numa_node: int = NO_NUMA_NODE

    @classmethod
    def parse(cls, values: Any, path: str = "member") -> "Member":
        fields = Fields(values, path)
        get = fields.get
        size = get("size", int, range(1, MAX_RANKS + 1))
        others = fields.items("others", MAX_ADDRESSES - 1) if "others" in fields else ()
        parallel = fields.items("parallel", MAX_STREAMS - 1) if "parallel" in fields else ()
        addresses = tuple(_checked_address(*each) for each in parallel)
        most_streams = MAX_STREAMS // (1 + len(addresses))
        return cls(
            rank=get("rank", int, range(size)) if fields.has_value("rank") else None,
            size=size,
            backend=get("backend", str, _BACKEND),
            protocol=get("protocol", int, range(1 << 31)),
            nonce=get("nonce", str, _NONCE),
            address=_checked_address(f"{path}.address", get("address", str)),
            port=get("port", int, range(1, 65536)),
            shares_memory=get("shares_memory", bool),
            hostname=printable(get("hostname", str)[:80]),
            pid=get("pid", int, range(1 << 31)),
            boot=get("boot", str, _BOOT),
            network=get("network", int, range(1 << 64)),
            cpus=get("cpus", str, _CPUS),
            others=tuple(_checked_address(*other) for other in others),
            parallel=addresses,
            streams=get("streams", int, range(1, most_streams + 1)) if "streams" in fields else 1,
            numa_node=(
                get("numa_node", int, range(1 << 16)) if "numa_node" in fields else NO_NUMA_NODE
            ),
        )

    def fields(self) -> dict[str, Any]:
        # Records are compared as bytes, so one that was read without a field is written without.
        return {name: v for name, v in vars(self).items() if v != getattr(Member, name, ...)}

    @property
    def addresses(self) -> tuple[str, ...]:
        return self.address, *self.others

    @property
    def ranks(self) -> list[int]:
        """Its rank, if it has one, as errors list the ranks at fault."""
        return [] if self.rank is None else [self.rank]

    @property
    def memory_domain(self) -> object:
        """Equal for members that try to share memory, which needs each other's Unix sockets."""
        return (self.boot, self.network) if self.shares_memory else self.nonce

    @property
    def where(self) -> str:
        return " or ".join(host_port(address, self.port) for address in self.addresses)

    @property
    def process(self) -> str:
        return f"pid {self.pid} on {self.hostname}"

    def __str__(self) -> str:
        rank = "any rank" if self.rank is None else f"rank {self.rank}"
        return f"{rank} of {self.size} ({self.process})"


@dataclass(frozen=True)
class Claim:
    """The one record that a group keeps in the store."""

    state: str
    nonce: str  # New for each attempt to form a group, so that no two ever mix.
    members: tuple[Member, ...]  # While forming or releasing, only the writer.
    # In a forming claim of format 1, the leader's separate port for the rendezvous.
    lobby_port: int = 0

    def encode(self, secret: bytes) -> bytes:
        body = dump_json({**vars(self), "members": [member.fields() for member in self.members]})
        version = 2 if self.state == FORMING and not self.lobby_port else 1
        return b"pgsdk/%d %s %s" % (version, _signature(secret, body), body)

    @classmethod
    def decode(cls, record: bytes, secret: bytes) -> tuple["Claim", bool]:
        """The claim, and whether it was written with this secret."""
        if len(record) > MAX_RECORD_BYTES:
            raise Malformed(f"it is over the limit of {MAX_RECORD_BYTES} bytes")
        match = re.fullmatch(rb"pgsdk/([0-9]{1,9}) (.*)", record, re.DOTALL)
        if not match:
            raise Malformed("it was not written by pgsdk")
        if not 1 <= int(match[1]) <= FORMAT_VERSION:
            raise Malformed(
                f"it has format version {int(match[1])}, and this pgsdk reads 1 to {FORMAT_VERSION}"
            )
        signature, _, body = match[2].partition(b" ")
        fields = Fields(load_json(body))
        get = fields.get
        claim = cls(
            state=get("state", str, _STATE),
            nonce=get("nonce", str, _NONCE),
            members=tuple(Member.parse(value, path) for path, value in fields.items("members")),
            lobby_port=get("lobby_port", int, range(65536)),
        )
        if not claim.members:
            raise Malformed("it names no holder")
        return claim, hmac.compare_digest(signature, _signature(secret, body))

    def key(self, secret: bytes) -> bytes:
        """The key that members prove that they know, in each handshake."""
        return sign(secret, b"group", self.nonce.encode())


def _checked_address(path: str, field: object) -> str:
    address: str = checked(field, str, name=path)
    try:
        socket.inet_pton(family_of(address), address)
    except (OSError, ValueError):
        raise Malformed(f'{path} is "{printable(address)}", but must be an IP address') from None
    return address


def _signature(secret: bytes, body: bytes) -> bytes:
    return sign(secret, b"record", body).hex().encode()
