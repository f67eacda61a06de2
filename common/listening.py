"""The API's port."""

import errno
import socket

from common.errors import StartupError
from common.settings import LOOPBACK


def bind(hostname: str, port: int) -> socket.socket:
    """Bound but not yet listening, so that connections are refused until there is something to answer them."""
    listener = socket.socket(socket.AF_INET6 if ":" in hostname else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((hostname, port))
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is taken: stop what is using it, or choose another with --port") from error
        raise StartupError(
            f"cannot listen on {hostname}, port {port} ({error.strerror}): check --hostname and --port"
        ) from error
    return listener


def local_host(hostname: str) -> str:
    """Where a client on this machine finds a server that listens on `hostname`."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(hostname, hostname)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
