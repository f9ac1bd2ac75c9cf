"""Overhears one TCP connection on loopback."""

import contextlib
import select
import socket

from support.harness import PROMPT, background


@contextlib.contextmanager
def relay(port):
    """Gives a port that leads to `port`, and what the client and the server send through it."""
    sent = {"client": bytearray(), "server": bytearray()}

    def forward():
        with (
            listener.accept()[0] as client,
            socket.create_connection(("127.0.0.1", port)) as server,
        ):
            while ready := select.select([client, server], [], [], PROMPT)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                side, other = ("client", server) if ready[0] is client else ("server", client)
                sent[side] += data
                other.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PROMPT)
        forwarding = background(forward)
        yield listener.getsockname()[1], sent
        forwarding.exception(PROMPT)
