"""The routes of the operator's page. Whatever reads the log runs in a background process."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response

from coach_runtime.errors import InputError
from coach_runtime.images.decoding import read_header
from coach_runtime.station.access import caller
from coach_runtime.station.background import Background
from coach_runtime.station.jobs import NO_JOB
from coach_runtime.station.log.history import find_image
from coach_runtime.station.log.search import MIN_PIECE, PAGE_SIZE, Selection, search
from coach_runtime.station.marks import Marks, TrueVerdict
from coach_runtime.station.page import content
from coach_runtime.station.page.files import files_route
from coach_runtime.station.page.latest import HeldImage, LatestParts
from coach_runtime.station.parts import suffix_of
from coach_runtime.station.responses import Json
from coach_runtime.station.samples import MAX_SAMPLES
from coach_runtime.station.shifts.plan import ShiftPlan
from coach_runtime.station.station import Station
from coach_runtime.verdicts.results import ANOMALY, Outcome

T = TypeVar("T")
Sha256 = Annotated[str, Query(pattern="^[0-9a-f]{64}$", description="From the part's answer.")]
Text = Annotated[str, Query(max_length=200, pattern="^[^\0]*$")]
RowId = Annotated[int, Query(ge=0, lt=2**62)]
Samples = Annotated[int, Query(ge=1, le=MAX_SAMPLES)]

_HERE = Path(__file__).parent
_MAX_SIDE = 8192
_NOT_KEPT = "That image was not kept. Send it again, then mark it."


class Page:
    def __init__(self, station: Station, plan: ShiftPlan) -> None:
        self._station = station
        self._plan = plan
        self._folder = station.log.folder
        self._latest = LatestParts()
        self._background = Background(2)  # So that a long report holds up nothing else.
        self._background.submit(content.logged_part, self._folder, None)  # To start the first.
        station.on_record.append(self._latest.add)
        station.on_close.append(self._background.close)

    def router(self) -> APIRouter:
        router = APIRouter()
        wanted = [Depends(self._read_selection)]
        router.get("/report", dependencies=wanted)(self.report)
        router.get("/parts", dependencies=wanted, include_in_schema=False)(self._find_parts)
        router.post("/marks", responses={404: {"description": _NOT_KEPT}})(self.mark)
        router.get("/marks")(self.find_mark)
        router.delete("/marks")(self.unmark)
        router.get("/check")(self.check)
        router.post("/check")(self.begin_check)
        router.delete("/check")(self.cancel_check)
        router.post("/acknowledge")(self.acknowledge)
        for path, route in {
            "/": self._index,
            "/page/{name}": files_route(),
            "/status": self._status,
            "/shift": self._shift,
            "/part": self._part,
            "/picture": self._picture,
        }.items():
            router.add_api_route(path, route, include_in_schema=False)  # type: ignore[arg-type]
        return router

    async def report(self, request: Request, format: Literal["html", "csv"] = "html") -> Response:
        """The report of a period, a job or a lot. By default, of this shift."""
        wanted = request.state.wanted
        about = self._folder, self._station.name, self._plan
        text = await self._run(content.report_as, format, *about, wanted)
        saved = {"Content-Disposition": 'attachment; filename="shift-report.csv"'}
        return Response(text, media_type=f"text/{format}", headers=saved if format == "csv" else {})

    def mark(self, request: Request, image_sha256: Sha256, verdict: TrueVerdict) -> Response:
        """Says what a part really is. Its image is kept, to be labelled or trained on."""
        try:
            image = self._find_image(image_sha256)
            format_, _ = read_header(image.content if image else b"")
        except InputError:
            return Json({"ok": False, "reason": _NOT_KEPT}, 404)
        assert image
        self._marks(image.model["name"]).add(
            image.content, suffix_of(format_), verdict, caller(request)
        )
        return Json({"ok": True})

    def find_mark(self, image_sha256: Sha256) -> dict[str, str | None]:
        """The `verdict` that an image is marked with, if any, and `by` whom."""
        marks = filter(None, (one.find(image_sha256) for one in self._all_marks()))
        mark = next(marks, None)
        return {"verdict": mark.verdict if mark else None, "by": mark.by if mark else None}

    def unmark(self, image_sha256: Sha256) -> dict[str, bool]:
        """Takes a mark back. One that was accepted stays a label until its set is withdrawn."""
        for marks in self._all_marks():
            marks.remove(image_sha256)
        return {"ok": True}

    async def check(self) -> dict[str, Any]:
        """Which sample is `next`, if a check is under way, and how the `last` one ended."""
        return self._station.samples.state()

    async def begin_check(self, request: Request, good: Samples = 1, faulty: Samples = 1) -> Any:
        """Takes the next parts for samples: so many good ones, and then so many faulty ones."""
        self._station.samples.begin(good, faulty, caller(request))
        return await self.check()

    async def cancel_check(self) -> dict[str, Any]:
        """Ends a check that is under way. The outcome of the one before it stands."""
        self._station.samples.cancel()
        return await self.check()

    def acknowledge(self, request: Request, key: Text) -> dict[str, bool]:
        """Notes that someone has seen the alarm with that `key`, from /health."""
        return {"ok": self._station.alarms.acknowledge(key, caller(request))}

    def _index(self) -> Response:
        return Response((_HERE / "index.html").read_bytes(), media_type="text/html")

    async def _status(self) -> Response:
        """Answer from memory alone, so that an alarm shows whatever the log's state."""
        station = self._station
        job = station.jobs.wanted
        models = station.jobs.find(job) or {}
        last = self._latest.last()
        return Json(
            {
                "name": station.name,
                "job": None if job == NO_JOB else job,
                "versions": [(one.facts["name"], one.facts["version"]) for one in models.values()],
                "timezone": self._plan.timezone,
                "alarms": station.alarms.standing(),
                "check": station.samples.state(),
                "last": last and content.describe_part(last),
            }
        )

    async def _shift(self) -> Response:
        about = self._folder, self._station.name, self._plan
        return Json(await self._run(content.this_shift, *about))

    async def _read_selection(
        self,
        request: Request,
        start: Annotated[Text, Query(alias="from")] = "",
        end: Annotated[Text, Query(alias="to")] = "",
        job: Annotated[int | None, Query(ge=0, le=65535)] = None,
        lot: Text = "",
    ) -> None:
        times = self._plan.parse_time(start), self._plan.parse_time(end, is_end=True)
        request.state.wanted = Selection(*times, job, lot or None)

    async def _find_parts(
        self,
        request: Request,
        part_id: Text = "",
        verdict: Outcome | None = None,
        label: Text = "",
        disagreements: bool = False,
        before: RowId = 0,
    ) -> Response:
        kind = {"verdict": verdict, "label": label.strip() or None}
        if kind["label"] == ANOMALY:  # Such a reject has no class in the log.
            kind = {"verdict": verdict or "nok", "label": ""}
        wanted = Selection(**vars(request.state.wanted) | kind)
        text = part_id.strip()
        parts = await self._run(search, self._folder, wanted, text, disagreements, before)
        is_whole = 0 < len(text) < MIN_PIECE
        note = f"Under {MIN_PIECE} characters find only a whole serial number." if is_whole else ""
        return Json({"parts": parts, "has_more": len(parts) == PAGE_SIZE, "note": note})

    async def _part(self, id: RowId = 0) -> Response:
        """Describe a logged part, by default the last one."""
        part = await self._run(content.logged_part, self._folder, id)
        return Json(part) if part else Json({"reason": "The log does not have that part."}, 404)

    async def _picture(
        self, image_sha256: Sha256, side: Annotated[int, Query(ge=16, le=_MAX_SIDE)] = _MAX_SIDE
    ) -> Response:
        found: tuple[bytes | Path, dict[str, Any]] | None = self._latest.image(image_sha256)
        found = found or await self._run(find_image, self._folder, image_sha256)
        if not found:
            return Json({"reason": "The image was not kept."}, 404)
        source, model = found
        depth = (self._station.live.loaded.facts | model)["bit_depth"]  # Earlier logs have none.
        jpeg, size = await self._run(content.picture, source, depth, side)
        headers = {"X-Image-Size": "{} {}".format(*size), "Cache-Control": "private, max-age=3600"}
        return Response(jpeg, media_type="image/jpeg", headers=headers)

    def _find_image(self, sha256: str) -> HeldImage | None:
        if held := self._latest.image(sha256):
            return held
        kept = find_image(self._folder, sha256)
        return kept and HeldImage(kept[0].read_bytes(), kept[1])

    def _marks(self, model: str) -> Marks:
        return Marks(self._station.marks_folder(model))

    def _all_marks(self) -> set[Marks]:
        jobs = self._station.jobs.places.values()
        return {self._marks(place.name) for places in jobs for place in places.values()}

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._background.submit(work, *arguments))
