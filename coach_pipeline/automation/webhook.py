"""Tells a team's chat or alerting system of a failure, a promotion, a refusal or drift."""

import json
import urllib.request
from html import escape
from http.client import HTTPException
from typing import Any, Literal

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.home.layout import Home
from coach_pipeline.pipeline.promotion import Promotion

FORMAT_VERSION = 1
_SECONDS, _MAX_MESSAGE = 10, 3000


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with an empty GET, and call that a success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def notify(
    home: Home,
    event: Literal["failed", "promoted", "refused", "drifted"],
    message: str,
    **fields: object,
) -> str | None:
    """Returns a warning if it could not be sent. That never holds the address, which is secret."""
    try:
        url = home.settings().webhook
    except SettingsError as error:
        return f"No webhook was called. {error}"
    if not url:
        return None
    if len(message) > _MAX_MESSAGE:
        message = f"{message[:_MAX_MESSAGE]}... (shortened)"
    # Slack and its like show `text`, and would take <!channel> in a folder's name as an order.
    text = escape(message, quote=False)
    body = {"format_version": FORMAT_VERSION, "event": event, "message": message, "text": text}
    data = json.dumps(body | fields, default=str).encode()
    try:
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_SECONDS).close()
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
        return f"The webhook could not be told that this {event} ({cause}). Check its address."
    return None


def announce(home: Home, promotion: Promotion, **more: object) -> str | None:
    if promotion.promoted and promotion.version == promotion.previous:
        return None
    fields = {
        "dataset": promotion.name,
        "run": promotion.run_dir.name,
        "version": promotion.version,
    }
    details = {"reasons": promotion.reasons, "scores": promotion.decision.table(), **more}
    event: Literal["promoted", "refused"] = "promoted" if promotion.promoted else "refused"
    return notify(home, event, promotion.message, **fields, **details)
