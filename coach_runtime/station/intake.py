"""What both of the server's protocols do with a request."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from coach_runtime.errors import InputError, TooLarge, unknown_name
from coach_runtime.station.station import Answer, Busy, Part, Station

MAX_PART_ID = 200
_BODY_SECONDS = 30


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """In ASCII, which a file's name that is not UTF-8 survives."""
        return json.dumps(content).encode()


class Refused(Exception):
    """With the verdict `error`, as the log has it."""

    def __init__(self, status: int, answer: Answer) -> None:
        headers = {"Retry-After": "1"} if status == 503 else None
        self.response = Json(answer | {"error": answer["reason"]}, status, headers)


class Intake:
    """Takes requests in. An upload has no place in the queue until it is whole."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._uploads = OrderedDict[
            asyncio.Timeout, int
        ]()  # Their bytes, the longest silent first.
        self._max_bytes = station.limits.queue * station.limits.megabytes * 1e6
        self._bytes = 0

    @asynccontextmanager
    async def receiving(self, request: Request, part: Part) -> AsyncIterator[bytes]:
        """Give the body, and a place in the queue. A fault in the block is logged as `part`."""
        try:
            body = await self._read_body(request)
            with self._station.queued():
                yield body
        except (Busy, InputError) as error:
            status = 503 if isinstance(error, Busy) else 413 if isinstance(error, TooLarge) else 400
            part.part_id = part.part_id and part.part_id[:MAX_PART_ID]
            answer = await asyncio.to_thread(self._station.refuse, part, str(error))
            raise Refused(status, answer) from None

    async def _read_body(self, request: Request) -> bytes:
        headers, limits = request.headers, self._station.limits
        limits.require_bytes(int(headers.get("content-length", 0)))
        chunks, size = [], 0
        timeout = asyncio.timeout(_BODY_SECONDS)
        try:
            async with timeout:
                self._uploads[timeout] = 0
                async for chunk in request.stream():
                    size += len(chunk)
                    limits.require_bytes(size)
                    chunks.append(chunk)
                    self._count(timeout, len(chunk))
        except (TimeoutError, ClientDisconnect):
            if timeout not in self._uploads:
                raise Busy("It stalled while other uploads needed room. Send it again.") from None
            cause = f"The body did not arrive whole within {_BODY_SECONDS} seconds."
            raise InputError(cause) from None
        finally:
            self._bytes -= self._uploads.pop(timeout, 0)
        is_a_form = headers.get("content-type", "").startswith("multipart/")
        if is_a_form or headers.get("content-encoding", "identity") != "identity":
            raise InputError(
                "Send the bytes themselves, not a form and not compressed: "
                "curl --data-binary @FILE."
            )
        return b"".join(chunks)

    def _count(self, upload: asyncio.Timeout, size: int) -> None:
        """Add to an upload. If all of them take too much memory, end the longest silent."""
        if upload not in self._uploads:
            return
        self._uploads[upload] += size
        self._uploads.move_to_end(upload)
        self._bytes += size
        while self._bytes > self._max_bytes:
            stalled = next(one for one, held in self._uploads.items() if held)
            self._bytes -= self._uploads.pop(stalled)
            if not stalled.expired():
                stalled.reschedule(0)


def read_query(request: Request) -> list[tuple[str, str]]:
    """The names and values after the `?`, in order."""
    query = request.scope["query_string"].decode("latin-1")
    pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    return [(decode_text(name), decode_text(value)) for name, value in pairs]


def decode_text(text: str) -> str:
    """Read as UTF-8 what HTTP hands over as Latin-1, unless it is no UTF-8."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text


def require_known_parameters(query: list[tuple[str, str]], known: Collection[str]) -> None:
    """Refuse a parameter that would be ignored, as its caller expects it to have an effect."""
    names = [name for name, _ in query]
    for name in names:
        if not known:
            raise InputError(f"Unknown parameter {name[:80]!r}. This route takes none.")
        if name not in known:
            raise InputError(unknown_name("parameter", name[:80], known))
        if names.count(name) > 1:
            raise InputError(f"The parameter {name} is given more than once. Give it once.")


def require_short_id(part_id: str | None) -> None:
    if part_id and len(part_id) > MAX_PART_ID:
        raise InputError(f"The part's id is over {MAX_PART_ID} characters. Shorten it.")
