"""The forms of the server's answers."""

import json
from typing import Any

from fastapi.responses import JSONResponse

from coach_runtime.station.parts import Answer

_REFUSAL_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="coach"'}, 503: {"Retry-After": "1"}}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Write ASCII, which a file's name that is not UTF-8 survives."""
        return json.dumps(content).encode()


class Refused(Exception):
    """Ends a request with the verdict `error`."""

    def __init__(self, status: int, reason: str, logged: Answer | None = None) -> None:
        answer = logged or {"verdict": "error", "reason": reason}
        self.response = Json(answer | {"error": reason}, status, _REFUSAL_HEADERS.get(status))
