"""Who may call a server, and who is calling."""

import base64
import hmac
import ipaddress
import socket
import sys
from collections.abc import Collection
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from coach_runtime.errors import SettingsError, SetupError
from coach_runtime.station.responses import Refused

_BEHIND_A_PROXY = "Behind a proxy, give its public name with --allow-host."
_MAX_USER_NAME = 100
_OPEN = ("/v2/health/live", "/v2/health/ready")  # For probes, which tell nothing.


def bind(host: str, port: int, token: str | None) -> socket.socket:
    """Return a socket that has the port, and does not listen yet."""
    if not (token or _is_loopback(host)):
        raise SettingsError(
            f"Other machines can reach {host}, so it needs a token. Set COACH_TOKEN to a long "
            "random text, which callers send as `Authorization: Bearer TOKEN`."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio turns off Nagle's algorithm, which costs 40 ms a request.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if sys.platform != "win32":  # There it would let two servers have one port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener


class Access:
    """Refuses a request that lacks the token, or that another site's page sends."""

    def __init__(self, app: ASGIApp, token: str | None, public_hosts: Collection[str]) -> None:
        self._app = app
        self._public_hosts = {host.lower().rpartition("://")[2].strip("/") for host in public_hosts}
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and scope["path"] not in _OPEN:
                self._check(Headers(scope=scope))
        except Refused as refusal:
            await refusal.response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        _, secret = _credentials(headers)
        if self._token and not hmac.compare_digest(secret, self._token.encode()):
            raise Refused(401, "Send the header `Authorization: Bearer TOKEN`.")
        host = headers.get("host", "localhost")
        origin = headers.get("origin")
        # Or else any web page that is open on the line's PC could send parts, and read the answers.
        if origin and origin.partition("://")[2] not in (host, *self._public_hosts):
            raise Refused(403, f"Pages of other sites may not call this server. {_BEHIND_A_PROXY}")
        is_public = _host_name(host) in map(_host_name, self._public_hosts)
        if not (self._token or is_public or _is_loopback(_host_name(host))):
            cause = "Call it as localhost or 127.0.0.1, or set COACH_TOKEN."
            raise Refused(403, f"{cause} {_BEHIND_A_PROXY}")


def caller(request: Request) -> str:
    """Return who sent it: the user name that a browser was given, if any, and the address."""
    address = request.client.host if request.client else "unknown"
    name, _ = _credentials(request.headers)
    return f"{name[:_MAX_USER_NAME]} at {address}" if name.isprintable() and name else address


def _credentials(headers: Headers) -> tuple[str, bytes]:
    """Return the user name and the token, which is a bearer's or a browser's password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return "", value.strip().encode("latin-1")
    try:
        pair = base64.b64decode(value) if scheme.lower() == "basic" else b""
    except ValueError:
        pair = b""
    name, _, password = pair.partition(b":")
    return name.decode(errors="replace"), password


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
