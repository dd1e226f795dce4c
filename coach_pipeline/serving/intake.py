"""What both of the server's protocols do with a request."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from coach_pipeline.contract.errors import InputError, TooLarge
from coach_pipeline.serving.station import Answer, Busy, Part, Station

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


@asynccontextmanager
async def receiving(request: Request, station: Station, part: Part) -> AsyncIterator[bytes]:
    """The body, and a place in the queue. What goes wrong in the block is logged as `part`."""
    try:
        with station.queued():
            yield await _read_body(request, station)
    except (Busy, InputError) as error:
        status = 503 if isinstance(error, Busy) else 413 if isinstance(error, TooLarge) else 400
        part.part_id = part.part_id and part.part_id[:MAX_PART_ID]
        raise Refused(status, await asyncio.to_thread(station.refuse, part, str(error))) from None


def require_short_id(part_id: str | None) -> None:
    if part_id and len(part_id) > MAX_PART_ID:
        raise InputError(f"The part's id is over {MAX_PART_ID} characters. Shorten it.")


async def _read_body(request: Request, station: Station) -> bytes:
    headers, chunks, size = request.headers, [], 0
    station.limits.require_bytes(int(headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                station.limits.require_bytes(size := size + len(chunk))
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise InputError(f"The body did not arrive whole within {_BODY_SECONDS} seconds.") from None
    is_a_form = headers.get("content-type", "").startswith("multipart/")
    if is_a_form or headers.get("content-encoding", "identity") != "identity":
        raise InputError(
            "Send the bytes themselves, not a form and not compressed: curl --data-binary @FILE."
        )
    return b"".join(chunks)
