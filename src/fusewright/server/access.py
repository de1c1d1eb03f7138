"""Who may call the server: programs on this machine, or anyone who has the key, but never another site's page."""

import ipaddress
import re
import secrets
from http import HTTPStatus

from starlette.types import Scope

from fusewright.server.errors import ApiError
from fusewright.support.errors import OptionError

LOOPBACK = "127.0.0.1"
_LOCAL_HOST = re.compile(rb"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_OWN_SITE = (b"none", b"same-origin")  # "none" is an address that the user typed


def address_to_bind(host: str, api_key: str | None) -> str:
    """Refuses to be reached by others without a key."""
    check_key(api_key)
    if host in (LOOPBACK, "localhost"):
        return LOOPBACK
    if api_key is None:
        raise OptionError(f"--host {host!r} needs --api-key; only {LOOPBACK} is served without one")
    return host


def check_key(api_key: str | None) -> None:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise OptionError("an API key must be printable ASCII without spaces, and not empty")


def check_origin(headers: dict[bytes, bytes]) -> None:
    """Refuses what a browser sends for another site. Other clients send neither of these headers."""
    host = headers.get(b"host", b"")
    is_own_origin = headers.get(b"origin") in (None, b"http://" + host, b"https://" + host)
    if not is_own_origin or headers.get(b"sec-fetch-site", b"none") not in _OWN_SITE:
        raise ApiError(HTTPStatus.FORBIDDEN, "A page of another origin may not call this server.", code="cross_origin")


def check_local(scope: Scope, headers: dict[bytes, bytes]) -> None:
    """Refuses a caller on another machine, and a page whose own name has been made to resolve to this one."""
    client = scope.get("client")  # None on a Unix socket
    if not _LOCAL_HOST.fullmatch(headers.get(b"host", b"")) or (client and not _is_loopback(client[0])):
        message = f"Without an API key, this server answers only its own machine, as {LOOPBACK} or localhost."
        raise ApiError(HTTPStatus.FORBIDDEN, message, code="not_local")


def _is_loopback(address: str) -> bool:
    try:
        return address == LOOPBACK or ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def check_bearer(headers: dict[bytes, bytes], api_key: str) -> None:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not secrets.compare_digest(given.strip(), api_key.encode()):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")
