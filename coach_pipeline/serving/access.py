"""Who may call the server."""

import base64
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN = ("/v2/health/live", "/v2/health/ready")  # For probes, which tell nothing.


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


def _secret(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _refused(status: int, reason: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"verdict": "error", "reason": reason, "error": reason}, status, headers)
