"""Where the server listens, and whom it answers."""

import hmac
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from jaxloop.errors import InputError, quote


class Access(NamedTuple):
    key: str | None
    names: frozenset[str]  # of hosts, beside the addresses
    is_loopback: bool

    def allows_host(self, header: str) -> bool:
        """A web page can point a name of its own at this machine, but never an address."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in self.names or ip_address(name).is_loopback or not self.is_loopback
        except ValueError:
            return False

    def allows_key(self, header: str) -> bool:
        scheme, _, key = header.partition(" ")
        is_right = hmac.compare_digest(key.encode(), (self.key or "").encode())
        return self.key is None or (scheme.lower() == "bearer" and is_right)


class Listener(NamedTuple):
    socket: socket.socket
    url: str
    access: Access


@contextmanager
def listen(host: str, port: int, key: str | None, other_names: Sequence[str]) -> Iterator[Listener]:
    """Opened before the weights are read, so that a port in use is found at once."""
    try:
        (family, *_, address), *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"The host {quote(host)} is unknown: {error}.") from None
    is_loopback = ip_address(address[0]).is_loopback
    key = None if key is None else key.strip()
    if key is None and (other_names or not is_loopback):
        raise InputError(
            "Other machines could reach that host, so it needs a key. Set JAXLOOP_API_KEY, or give "
            "--api-key."
        )
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise InputError("The key must be printable ASCII, and not blank.")
    names = {"localhost", host, *other_names, *([] if is_loopback else [socket.gethostname()])}
    access = Access(key, frozenset(name.lower() for name in names), is_loopback)
    try:
        opened = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Try --port.") from None
    with opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
        # The system would otherwise keep megabytes for each client that does not read.
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**18)
        shown = f"[{host}]" if ":" in host else host
        yield Listener(opened, f"http://{shown}:{opened.getsockname()[1]}/v1", access)
