"""Who may call the server."""

import base64
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN = ("/v2/health/live", "/v2/health/ready")  # For probes, which tell nothing.
_MAX_NAME = 100


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    """A token comes as a bearer's, or as the password that a browser asks for."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_checked = scope["type"] == "http" and scope["path"] not in _OPEN
        refusal = self._refusal(Headers(scope=scope)) if is_checked else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token and not hmac.compare_digest(_secret(headers), self._token.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="coach"'}
            return _refused(401, "Send the header `Authorization: Bearer TOKEN`.", challenge)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # Or else any web page that is open on the line's PC could send parts, and read the answers.
        if origin and origin.partition("://")[2] != host:
            return _refused(403, "Pages of other sites may not call this server.")
        if not (self._token or is_loopback(_host_name(host))):
            return _refused(403, "Call it as localhost or 127.0.0.1, or set COACH_TOKEN.")
        return None


def caller(request: Request) -> str:
    """Return who sent it: the user name that a browser was given, if any, and the address."""
    address = request.client.host if request.client else "unknown"
    name = _basic_credentials(request.headers)[0].decode(errors="replace")
    return f"{name[:_MAX_NAME]} at {address}" if name.isprintable() and name else address


def _secret(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    return _basic_credentials(headers)[1]


def _basic_credentials(headers: Headers) -> tuple[bytes, bytes]:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    try:
        pair = base64.b64decode(value) if scheme.lower() == "basic" else b""
    except ValueError:
        pair = b""
    name, _, password = pair.partition(b":")
    return name, password


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _refused(status: int, reason: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"verdict": "error", "reason": reason, "error": reason}, status, headers)
