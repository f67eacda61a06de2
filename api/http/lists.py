"""Who may list jobs, files and batches. Without keys, whoever has an id can read what it names."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers

from api.errors import ApiError
from common.errors import ErrorType
from common.settings import ApiSettings

# Proxies and tunnels add these. A name that starts with one counts too, such as X-Forwarded-For.
FORWARDING_HEADERS = (
    "forwarded",
    "x-forwarded",
    "x-original-",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-envoy-",
    "true-client-ip",
    "cf-connecting-ip",
    "fastly-client-ip",
    "cdn-loop",
    "via",
)


async def require_key_or_local_caller(request: Request) -> None:
    """Refuse a list to a caller who has no key and may not be on this machine."""
    settings: ApiSettings = request.app.state.settings
    if settings.needs_key:
        return  # RequireKey has checked it
    if reason := why_not_local(settings, request.headers):
        raise ApiError(
            ErrorType.FORBIDDEN,
            f"Jobs, files and batches are not listed, since {reason}: "
            "start the server with --api-key, and give that key",
        )


def why_not_local(settings: ApiSettings, headers: Headers) -> str | None:
    """Say why a request may come from another machine or another site's page. None if it is local."""
    host = headers.get("host", "")
    origin = headers.get("origin")
    named_origins = set(settings.cors_allow_origin) - {"*"}
    if not _is_loopback(settings.hostname):
        return "the server listens beyond the loopback"
    if settings.behind_tunnel:
        return "a tunnel leads to the server"
    if any(name.startswith(FORWARDING_HEADERS) for name in headers):
        return "the request came through a proxy"
    if not _is_loopback(_without_port(host)):  # a site can point its own name at 127.0.0.1
        return "the request's `Host` is not localhost or a loopback address"
    if origin not in (None, f"http://{host}", *named_origins):
        return "--cors-allow-origin does not name the page that asks"
    return None


def _without_port(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    """Tell by the name alone, since the answer of a DNS look-up is up to the name's owner."""
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
