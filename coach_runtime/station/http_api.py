"""The station over HTTP: its routes, and how a request is taken in."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from coach_runtime.errors import (
    CoachError,
    InputError,
    TooLarge,
    unknown_name,
)
from coach_runtime.station.access import Access
from coach_runtime.station.deadline import Deadline
from coach_runtime.station.jobs import NO_JOB
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.station.metrics import make_registry
from coach_runtime.station.parts import Answer, IncomingImage, JudgedPart
from coach_runtime.station.responses import Json, Refused
from coach_runtime.station.station import Busy, Station
from coach_runtime.station.uploads import Upload, is_plainly_a_file, read_upload
from coach_runtime.verdicts.results import Outcome

_MAX_PART_ID = 200

_BODY_SECONDS = 30
_SHUTDOWN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 300  # A line's client is often idle for longer than uvicorn's 5.

_STATUS_OF = {Busy: 503, TooLarge: 413}

_BINARY = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "format": "byte"}
_FILE = {
    "application/octet-stream": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
    "application/json": {"schema": {"type": "object", "properties": {"image": _BASE64}}},
}

_REFUSALS = {400: "A bad request", 413: "Past a limit", 503: "The queue is full"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
# The route reads these itself, so that a mistake gets a verdict and a row as any other does.
_PARAMETERS = [
    {"name": "part_id", "in": "query", "schema": {"type": "string"}},
    {"name": "x-part-id", "in": "header", "schema": {"type": "string"}},
    {
        "name": "by_hand",
        "in": "query",
        "schema": {"type": "boolean", "default": False},
        "description": "A person's try, which may repeat another part's frame.",
    },
]
_JOB_PARAMETERS = [
    {"name": "job", "in": "query", "schema": {"type": "integer"}},
    {"name": "lot", "in": "query", "schema": {"type": "string"}},
]


class Result(BaseModel):
    """It also has the task's own result: `detections`, `regions` or `probabilities`."""

    model_config = ConfigDict(extra="allow")

    verdict: Outcome = Field(description="Let a part pass only if this is `ok`.")
    score: float | None = Field(description="From 0 to 1. Higher is more surely faulty.")
    label: str | None = Field(description="The class that decided.")
    reason: str
    model_version: int | None
    model_sha256: str | None
    part_id: str | None
    time: str
    image_sha256: str | None
    milliseconds: float
    logged: bool


def make_server(app: FastAPI) -> uvicorn.Server:
    """Return a server that runs until SIGINT or SIGTERM, and then answers what has begun."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def make_app(
    station: Station, intake: "Intake", token: str | None, public_hosts: Collection[str] = ()
) -> FastAPI:
    """`public_hosts` are the names, with any port, under which a proxy offers this server."""
    app = FastAPI(
        title=f"coach: {station.name}",
        version="1",
        redoc_url=None,
        default_response_class=Json,
    )
    app.add_middleware(Access, token=token, public_hosts=public_hosts)
    texts = ("part_id", "job", "lot") if intake.deadline else ("part_id",)
    views = {view for places in station.jobs.places.values() for view in places}

    registry = make_registry(station)

    @app.exception_handler(CoachError)
    @app.exception_handler(OSError)
    async def failed(request: Request, error: Exception) -> Response:
        status = 400 if isinstance(error, InputError) else 503
        return Json({"ok": False, "reason": str(error)}, status)

    @app.exception_handler(Refused)
    async def refused(request: Request, error: Refused) -> Response:
        return error.response

    @app.post(
        "/inspect",
        response_model=Result,
        responses={status: {"model": Result, "description": d} for status, d in _REFUSALS.items()},
        openapi_extra={
            "parameters": _PARAMETERS + (_JOB_PARAMETERS if intake.deadline else []),
            "requestBody": {"required": True, "content": _FILE},
        },
    )
    async def inspect(request: Request) -> Response:
        """The verdict on one part. The body is an image file, as it is, in a form or as base64."""
        query = dict(_read_query(request))
        by_hand = _FLAGS.get(query.get("by_hand", "false").lower())
        part_id = query.get("part_id") or _decode_text(request.headers.get("x-part-id", ""))
        whole = IncomingImage(part_id or None, is_by_hand=bool(by_hand))  # For a refusal's row.
        async with intake.receiving(request, whole) as body:
            upload = await _read_upload(body, request.headers.get("content-type", ""), texts, views)
            whole.content = upload.images[0][1] if len(upload.images) == 1 else b""
            require_known_parameters(request, (*texts, "by_hand"))
            if by_hand is None:
                raise InputError("The parameter by_hand must be true or false.")
            given = _merged(
                {name: query.get(name) for name in texts} | {"part_id": part_id}, upload
            )
            whole.part_id = given.get("part_id")
            return Json(await intake.judge(whole, upload, given.get("job"), given.get("lot")))

    @app.get("/drift")
    def drift() -> dict[str, Any]:
        """Whether the latest 50 parts are still like the training images, in the worst view."""
        models = station.jobs.find(station.jobs.wanted) or {"": station.live.loaded}
        drifts = (one.drift().to_dict() for one in models.values())
        return max(drifts, key=lambda one: one["score"] or 0)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """`can_judge` says whether parts get ok or nok, and `problems` what needs seeing to."""
        problems = station.problems
        model = station.live.loaded.facts
        last_part = station.symptoms.last_part
        return {
            "status": "degraded" if problems else "ok",
            "can_judge": not any(problem.stops_parts for problem in problems),
            "problems": [problem.message for problem in problems],
            "queue": station.waiting,
            "alarms": station.alarms.standing(),
            "last_part": last_part and last_part.isoformat(timespec="seconds"),
            "model_version": model["version"],
            "model_sha256": model["sha256"],
        }

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


class Intake:
    """Takes requests in. An upload has no place in the queue until it is whole."""

    def __init__(self, station: Station, deadline: Deadline | None = None) -> None:
        """A station with jobs has a `deadline`."""
        self.deadline = deadline
        self._station = station
        self._waiters = ThreadPoolExecutor(station.limits.queue)
        self._uploads = OrderedDict[asyncio.Timeout, int]()  # Bytes, the longest silent first.
        self._max_bytes = station.limits.queue * station.limits.megabytes * 1e6

    @asynccontextmanager
    async def receiving(self, request: Request, incoming: IncomingImage) -> AsyncIterator[bytes]:
        """Give the body, and a place in the queue. Log a fault in the block as `incoming`."""
        try:
            body = await self._read_body(request)
            with self._station.queued():
                yield body
        except (Busy, InputError) as error:
            if incoming.part_id:
                incoming.part_id = incoming.part_id[:_MAX_PART_ID]
            answer = await asyncio.to_thread(self._station.refuse, incoming, str(error))
            raise Refused(_STATUS_OF.get(type(error), 400), str(error), answer) from None

    async def judge(
        self, whole: IncomingImage, upload: Upload, job: str | None, lot: str | None
    ) -> Answer:
        """Judge a part by the job that is named, or else by the one that is loaded."""
        jobs = self._station.jobs
        if job and not (job.isascii() and job.isdecimal() and len(job) < 10):
            raise InputError(f"The job {job!r:.40} is no number.")
        number = int(job) if job else jobs.wanted
        if number not in jobs.places:
            raise InputError(jobs.why_not_loaded(number))
        contents = upload.by_view(jobs.places[number])
        images = {view: replace(whole, content=content) for view, content in contents.items()}
        for image in images.values():
            self._station.check_size(image)
        models = jobs.find(number)
        if not models:
            raise Busy(jobs.why_not_loaded(number))
        return await self.judge_images(images, models, number, lot)

    async def judge_images(
        self,
        images: Mapping[str, IncomingImage],
        models: Mapping[str, LoadedModel],
        job: int = NO_JOB,
        lot: str | None = None,
    ) -> Answer:
        view, first = next(iter(images.items()))
        if not self.deadline:
            return await asyncio.wrap_future(self._station.submit(first, models[view]))
        part = JudgedPart(
            first.part_id, first.arrived, job=job, lot=lot, is_by_hand=first.is_by_hand
        )
        takes = {view: partial(images.__getitem__, view) for view in images}
        return await asyncio.wrap_future(
            self._waiters.submit(self.deadline.answer, part, models, takes)
        )

    async def _read_body(self, request: Request) -> bytes:
        headers = request.headers
        self._station.limits.require_bytes(int(headers.get("content-length", 0)))
        chunks = []
        size = 0
        timeout = asyncio.timeout(_BODY_SECONDS)
        try:
            async with timeout:
                self._uploads[timeout] = 0
                async for chunk in request.stream():
                    size += len(chunk)
                    self._station.limits.require_bytes(size)
                    chunks.append(chunk)
                    self._count(timeout, len(chunk))
        except (TimeoutError, ClientDisconnect):
            if timeout not in self._uploads:
                raise Busy("It stalled while other uploads needed room. Send it again.") from None
            cause = f"The body did not arrive whole within {_BODY_SECONDS} seconds."
            raise InputError(cause) from None
        finally:
            self._uploads.pop(timeout, None)
        if headers.get("content-encoding", "identity") != "identity":
            raise InputError("The body is compressed. Send the bytes themselves.")
        return b"".join(chunks)

    def _count(self, upload: asyncio.Timeout, size: int) -> None:
        """Add to an upload. If all of them take too much memory, end the longest silent."""
        if upload not in self._uploads:
            return
        self._uploads[upload] += size
        self._uploads.move_to_end(upload)
        while sum(self._uploads.values()) > self._max_bytes:
            stalled = next(one for one, held in self._uploads.items() if held)
            del self._uploads[stalled]
            if not stalled.expired():
                stalled.reschedule(0)


async def _read_upload(
    body: bytes, content_type: str, texts: Collection[str], views: Collection[str]
) -> Upload:
    """Unpack a body. One that may take long is kept off the loop that answers all requests."""
    if is_plainly_a_file(body, content_type):
        return Upload([("", body)], {})
    return await asyncio.to_thread(read_upload, body, content_type, texts, views)


def _merged(parameters: Mapping[str, str | None], upload: Upload) -> dict[str, str]:
    """Return the texts that the request and its body give."""
    found: dict[str, str] = {}
    for name, value in (*parameters.items(), *upload.texts.items()):
        if value and found.setdefault(name, value) != value:
            raise InputError(f"The body gives another {name} than the request. Give one.")
        require_short(value, "part's id" if name == "part_id" else name)
    return found


def require_known_parameters(request: Request, known: Collection[str]) -> None:
    """Refuse a parameter that would be ignored, as its caller expects it to have an effect."""
    names = [name for name, _ in _read_query(request)]
    for name in names:
        if not known:
            raise InputError(f"Unknown parameter {name[:80]!r}. This route takes none.")
        if name not in known:
            raise InputError(unknown_name("parameter", name[:80], known))
        if names.count(name) > 1:
            raise InputError(f"The parameter {name} is given more than once. Give it once.")


def require_short(text: str | None, what: str = "part's id") -> None:
    if text and len(text) > _MAX_PART_ID:
        raise InputError(f"The {what} is over {_MAX_PART_ID} characters. Shorten it.")


def _read_query(request: Request) -> list[tuple[str, str]]:
    """Return the names and values after the `?`, in order."""
    query = request.scope["query_string"].decode("latin-1")
    pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    return [(_decode_text(name), _decode_text(value)) for name, value in pairs]


def _decode_text(text: str) -> str:
    """Read as UTF-8 what HTTP hands over as Latin-1, unless it is no UTF-8."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text
