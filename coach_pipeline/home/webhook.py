"""Tells a team's chat or alerting system of a failure, a promotion, a refusal or drift.

Each event waits in the home's `state/webhook/` until the webhook has accepted it.
"""

import json
import re
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from html import escape
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal
from urllib.error import HTTPError

from pydantic import AwareDatetime, Field

from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import FILE_NAME, HomeSettings
from coach_pipeline.home.webhook_formats import WebhookFormat, format_for, formatted
from coach_pipeline.locks import holding, try_lock
from coach_runtime.errors import DamagedFile, ModelError, SettingsError, SetupError
from coach_runtime.storage import flush
from coach_runtime.stored import Stored

FORMAT_VERSION = 1
MAX_EVENTS = 1000
MAX_AGE = timedelta(days=7)
_FIRST_DELAY = timedelta(seconds=10)
_MAX_DELAY = timedelta(minutes=10)
# No request starts after this long, and none may take longer. Sending thus ends within twice this.
_SECONDS: float = 10
_MAX_MESSAGE = 3000
_BAD_BODY = ("400", "413", "422")
_ANY_URL = re.compile(r"https?://\S+")

EventKind = Literal["failed", "promoted", "refused", "drifted", "test"]


class UnsentEvent(Stored):
    """`NUMBER-ID.json`. It never holds the webhook's address, which is a secret."""

    body: dict[str, Any]
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    tries: int = Field(default=0, ge=0)
    next_try: AwareDatetime | None = None
    is_rejected: bool = False  # The webhook is up, and objects to this very body.

    @property
    def is_due(self) -> bool:
        now = datetime.now(UTC)
        # A longer wait than any delay means that the clock was put back.
        return not (self.next_try and now < self.next_try <= now + _MAX_DELAY)

    def postpone(self, is_rejected: bool) -> None:
        """Note a failed try. Each delay is twice the last, up to a limit."""
        self.next_try = datetime.now(UTC) + min(_FIRST_DELAY * 2 ** min(self.tries, 10), _MAX_DELAY)
        self.tries += 1
        self.is_rejected = is_rejected


def notify(home: Home, event: EventKind, message: str, **fields: object) -> str | None:
    """Send an event, after any earlier ones that wait. Return a warning if some still do."""
    try:
        warning = store_event(home, event, message, **fields)
    except OSError as error:
        warning = f"The webhook was not told, and the event cannot be kept: {error}."
    return " ".join(filter(None, [warning, send_waiting(home, at_once=True)])) or None


def store_event(home: Home, event: EventKind, message: str, **fields: object) -> str | None:
    """Keep an event for `send_waiting`, if there may be a webhook. Return any warning.

    `fields` may give its `id`. Raises OSError if it can be neither stored nor sent.
    """
    try:
        settings = home.settings()
    except SettingsError as error:
        # The mistake may be in the address, and then a message about it quotes the address.
        _append(_outbox(home), _body(event, _ANY_URL.sub("...", message), fields))
        return f"No webhook was called. {_ANY_URL.sub('...', str(error))}"
    if not settings.webhook:
        return None
    body = _body(event, message, fields)
    try:
        _append(_outbox(home), body)
    except OSError:
        # A full disk is just what the team must hear of.
        if _post(settings, body):
            raise
    return None


def send_waiting(home: Home, at_once: bool = False) -> str | None:
    """Send the stored events in order. Return a warning if any was dropped or still waits.

    An event that failed before waits for its back-off, unless `at_once` is set.
    """
    outbox = _outbox(home)
    if not _event_files(outbox):
        return None
    deadline = time.monotonic() + _SECONDS
    warnings = list[str]()
    try:
        # Whoever sends, rewrites or removes events holds this. Adding one does not wait for it.
        with (outbox / "sending.lock").open("a+") as lock:
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    return "Another process is calling the webhook, so the event waits."
                time.sleep(0.05)
            warnings += _drop_old_events(outbox)
            settings = home.settings()
            if settings.webhook:
                warnings += _send(outbox, settings, deadline, at_once)
    except SettingsError:
        pass  # Whoever reads the settings next names the mistake.
    except (OSError, ModelError) as error:
        warnings.append(f"The webhook's events cannot be sent: {error}")
    return " ".join(warnings) or None


def send_test(home: Home) -> WebhookFormat:
    """Send a test message, which is never stored. Return its format, or raise CoachError."""
    settings = home.settings()
    if not settings.webhook:
        raise SettingsError(
            f"There is no webhook. Set `webhook` in {home.folder / FILE_NAME}, or COACH_WEBHOOK."
        )
    message = "This is a test. coach will tell of failures, promotions, refusals and drift here."
    if failure := _post(settings, _body("test", message, {})):
        raise SetupError(
            f"The webhook did not accept the test ({failure}). Check its address and "
            "`webhook_format`."
        )
    return format_for(settings.webhook, settings.webhook_format)


def _body(event: EventKind, message: str, fields: dict[str, object]) -> dict[str, Any]:
    if len(message) > _MAX_MESSAGE:
        message = f"{message[:_MAX_MESSAGE]}... (shortened)"
    body = {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "event": event,
        "message": message,
        # Slack and its like show `text`, and would take <!channel> in a folder's name as an order.
        "text": escape(message, quote=False),
    }
    text = json.dumps(body | fields, default=str, ensure_ascii=False)
    # A path that is not UTF-8 could not be stored.
    return dict(json.loads(text.encode(errors="replace")))


def _outbox(home: Home) -> Path:
    return home.folder / "state" / "webhook"


def _event_files(outbox: Path) -> list[Path]:
    """Return the events' files, the oldest first."""
    return sorted(filter(_number, outbox.glob("*-*.json")), key=_number)


def _number(path: Path) -> int:
    """Return an event's place in the order, or 0 for a file that is no event."""
    digits = path.name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


def _append(outbox: Path, body: dict[str, Any]) -> None:
    """Store an event behind the others, unless one with its id is there already."""
    ending = f"-{body['id']}.json"
    with holding(outbox / "adding.lock"):
        paths = _event_files(outbox)
        if not any(path.name.endswith(ending) for path in paths):
            number = max(map(_number, paths), default=0) + 1
            UnsentEvent(body=body).write(outbox / f"{number}{ending}")
            flush(outbox)


def _drop_old_events(outbox: Path) -> Iterator[str]:
    """Remove the events that are past the limits or damaged, and say so."""
    paths = _event_files(outbox)
    dropped = paths[:-MAX_EVENTS]
    for path in paths[-MAX_EVENTS:]:
        try:
            event = UnsentEvent.read(path, "The event is dropped.")
            if datetime.now(UTC) - event.created > MAX_AGE:
                dropped.append(path)
        except DamagedFile as error:
            path.unlink()
            yield str(error)
    for path in dropped:
        path.unlink()
    if dropped:
        yield (
            f"{len(dropped)} unsent event(s) were dropped: the newest {MAX_EVENTS:,} are kept for "
            f"the webhook, for {MAX_AGE.days} days."
        )


def _send(outbox: Path, settings: HomeSettings, deadline: float, at_once: bool) -> Iterator[str]:
    """Send until one fails or the time is up, and say what is left."""
    last_failure = None
    for path in _event_files(outbox):
        event = UnsentEvent.read(path)
        if event.is_rejected and not event.is_due:
            continue
        if time.monotonic() > deadline or not (at_once or event.is_due):
            break
        failure = _post(settings, event.body)
        if not failure:
            path.unlink()
            continue
        last_failure = failure
        event.postpone(is_rejected=failure in _BAD_BODY)
        with suppress(OSError):  # On a full disk, it is merely tried sooner.
            event.write(path)
        # One body that the webhook will never take must not hold up an alarm.
        if not event.is_rejected:
            break
    if last_failure:
        yield f"The webhook did not accept an event ({last_failure}). Check its address."
    if count := len(_event_files(outbox)):
        yield f"{count} event(s) wait in {outbox}, and will be sent again."


def _post(settings: HomeSettings, body: dict[str, Any]) -> str | None:
    """Post a body. Return None, or why it failed: a status, or an exception's name.

    An exception's text is left out, since it may hold the address.
    """
    failure: str | None = "TimeoutError"

    def post() -> None:
        nonlocal failure
        url = settings.webhook or ""
        try:
            data = json.dumps(formatted(body, format_for(url, settings.webhook_format))).encode()
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_SECONDS).close()
            failure = None
        except HTTPError as error:
            failure = str(error.code)
        except (OSError, HTTPException, ValueError) as error:
            failure = type(getattr(error, "reason", error)).__name__

    # A socket's timeout covers neither the name's look-up nor an answer that trickles in.
    thread = threading.Thread(target=post, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return failure


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses a redirect, which urllib would follow with an empty GET and call a success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
