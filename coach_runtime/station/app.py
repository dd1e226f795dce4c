"""The server's own routes."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field

from coach_runtime.errors import CoachError, InputError
from coach_runtime.station.access import Access, caller
from coach_runtime.station.intake import (
    Intake,
    Json,
    Refused,
    decode_text,
    read_query,
    require_known_parameters,
    require_short_id,
)
from coach_runtime.station.marks import TrueVerdict
from coach_runtime.station.open_inference import open_inference_routes
from coach_runtime.station.station import Part, Station
from coach_runtime.verdicts.results import Outcome

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_SHA256 = Query(pattern="^[0-9a-f]{64}$", description="From the part's answer.")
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


class Result(BaseModel):
    """It also has the task's own result: `detections`, `regions` or `probabilities`."""

    model_config = ConfigDict(extra="allow")

    verdict: Outcome = Field(description="Let a part pass only if this is `ok`.")
    score: float | None = Field(description="From 0 to 1. Higher is more surely faulty.")
    label: str | None = Field(description="The class that decided.")
    reason: str
    model_version: int | None
    model_sha256: str
    part_id: str | None
    time: str
    image_sha256: str | None
    milliseconds: float
    logged: bool


def make_app(station: Station, token: str | None) -> FastAPI:
    app = FastAPI(
        title=f"coach: {station.live.name}",
        version="1",
        redoc_url=None,
        default_response_class=Json,
    )
    app.add_middleware(Access, token=token)
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    intake = Intake(station)

    @app.exception_handler(Refused)
    async def refused(request: Request, error: Refused) -> Response:
        return error.response

    @app.post(
        "/inspect",
        response_model=Result,
        responses={status: {"model": Result, "description": d} for status, d in _REFUSALS.items()},
        openapi_extra={
            "parameters": _PARAMETERS,
            "requestBody": {"required": True, "content": _FILE},
        },
    )
    async def inspect(request: Request) -> Response:
        """The verdict on one part. The body is an image file's bytes."""
        query = read_query(request)
        given = dict(query)
        by_hand = _FLAGS.get(given.get("by_hand", "false").lower())
        part_id = given.get("part_id") or decode_text(request.headers.get("x-part-id", ""))
        part = Part(part_id or None, is_by_hand=bool(by_hand))
        async with intake.receiving(request, part) as part.content:
            require_known_parameters(query, ("part_id", "by_hand"))
            if by_hand is None:
                raise InputError("The parameter by_hand must be true or false.")
            require_short_id(part.part_id)
            station.admit(part)
            work = station.workers.submit(lambda: station.inspect(part, station.live.loaded))
            return Json(await asyncio.wrap_future(work))

    @app.post("/marks", responses={404: {"description": "The image is no longer held"}})
    def mark(
        request: Request, image_sha256: Annotated[str, _SHA256], verdict: TrueVerdict
    ) -> Response:
        """Says what a part really is. Its image is kept, to be labelled or trained on."""
        try:
            is_held = station.mark(image_sha256, verdict, caller(request))
        except (OSError, CoachError) as error:
            return Json({"ok": False, "reason": f"The mark was not saved. {error}"}, 503)
        gone = {"ok": False, "reason": "That image was not kept. Send it again, then mark it."}
        return Json({"ok": True}) if is_held else Json(gone, 404)

    @app.get("/drift")
    def drift() -> dict[str, Any]:
        """Whether the latest 50 parts are still like the training images."""
        return station.live.loaded.drift.now().to_dict()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """`can_judge` says whether parts get ok or nok, and `problems` what needs seeing to."""
        problems, model = station.problems, station.live.loaded.facts
        return {
            "status": "degraded" if problems else "ok",
            "can_judge": not any(problem.stops_parts for problem in problems),
            "problems": [problem.message for problem in problems],
            "queue": station.waiting,
            "model_version": model["version"],
            "model_sha256": model["sha256"],
        }

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.generate_latest(station.monitor.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def show_page() -> Response:
        return HTMLResponse(page)

    @app.get("/status", include_in_schema=False)
    async def status() -> Response:
        problems = [problem.message for problem in station.problems]
        about: dict[str, Any] = {"model": station.live.loaded.facts, "problems": problems}
        about["drift"] = drift()
        return Json(about | station.monitor.status())

    @app.get("/pictures/{number}", include_in_schema=False)
    def picture(number: int) -> Response:
        content, headers = station.monitor.picture(number), {"Cache-Control": "no-store"}
        return Response(content, 200 if content else 404, headers, "image/jpeg")

    app.include_router(open_inference_routes(station, intake))
    return app
