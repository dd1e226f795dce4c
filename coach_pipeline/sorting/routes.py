"""The page's routes. They are no public interface, and change with the page."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from coach_pipeline.accounts import user_name
from coach_pipeline.labelling import answers
from coach_pipeline.sorting.clicks import Click
from coach_pipeline.sorting.finishing import describe_plan
from coach_pipeline.sorting.outlining import Outline, outlines_of
from coach_pipeline.sorting.pile import Pile
from coach_pipeline.sorting.review import Labels, Review
from coach_pipeline.sorting.service import Service
from coach_pipeline.sorting.workspace import Workspace
from coach_runtime.errors import CoachError, InputError
from coach_runtime.station.access import Access, caller
from coach_runtime.station.marks import HASH_DIGITS
from coach_runtime.station.page import content
from coach_runtime.station.page.files import files_route
from coach_runtime.station.responses import Json
from coach_runtime.verdicts.frames import Floats
from coach_runtime.verdicts.results import DetectorVerdict, HeatmapVerdict, Verdict

_PAGE = Path(__file__).with_name("page")
_AHEAD, _GROUPS, _LISTED = 6, 12, 48
_MAX_CLICKS, _MAX_OUTLINES = 50, 1000
_NOT_FRAMED = {"Content-Security-Policy": "frame-ancestors 'none'"}
_SANDBOXED = {"Content-Security-Policy": "sandbox allow-scripts allow-downloads"}

router = APIRouter()


def make_app(service: Service, token: str | None, public_hosts: Collection[str] = ()) -> FastAPI:
    app = FastAPI(openapi_url=None, default_response_class=Json)
    app.state.service = service
    app.add_middleware(Access, token=token, public_hosts=public_hosts)
    app.include_router(router)
    app.add_api_route("/page/{name}", files_route(_PAGE))

    @app.exception_handler(CoachError)
    @app.exception_handler(OSError)
    async def failed(request: Request, error: Exception) -> Response:
        status = 400 if isinstance(error, InputError) else 503
        return Json({"reason": str(error)}, 409 if isinstance(error, answers.Conflict) else status)

    return app


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Shared = Annotated[Service, Depends(_service)]


def _workspace(service: Shared, dataset: str) -> Workspace:
    return service.workspace(dataset)


Opened = Annotated[Workspace, Depends(_workspace)]


def _review(workspace: Opened, collection: str) -> Review:
    return Review(workspace, collection)


def _user(request: Request) -> str:
    """Return who is calling. On this machine, with no name given, that is its account."""
    name = caller(request)
    return user_name() if name in ("127.0.0.1", "::1") else name


Current = Annotated[Review, Depends(_review)]
User = Annotated[str, Depends(_user)]
Name = Annotated[str, Field(max_length=1000)]
Pixel = Annotated[int, Field(ge=0)]


class _Chosen(BaseModel):
    id: str
    kind: Name


class _Answer(BaseModel):
    seen: dict[str, str] = Field(min_length=1)  # Each photo's revision, by its SHA-256.
    kind: Name | None
    outlines: list[_Chosen] = Field(default_factory=list, max_length=_MAX_OUTLINES)
    is_outline_rejected: bool = False
    is_in_order: bool = False


class _Clicks(BaseModel):
    clicks: list[tuple[Pixel, Pixel, bool]] = Field(min_length=1, max_length=_MAX_CLICKS)
    zoom: float = Field(default=1, ge=1, le=100)


@router.get("/")
def index() -> Response:
    return Response((_PAGE / "index.html").read_bytes(), 200, _NOT_FRAMED, "text/html")


@router.get("/datasets")
def datasets(service: Shared) -> Response:
    return Json(service.names())


@router.post("/open")
def open_dataset(workspace: Opened) -> Response:
    workspace.refresh()
    return Json(list(workspace.titles().items()))


@router.get("/state")
def state(service: Shared, review: Current) -> Response:
    return Json(_state(service, review))


@router.get("/photos")
def photos(
    review: Current,
    verdict: Literal["faulty", "good", "left-out", "by-model"],
    start: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """List answered photos: a person's from the latest, and the model's from the most unusual."""
    found = [one.sample.sha256 for one in review.answered if review.verdict_of(one) == verdict]
    wanted = set(found)
    found = [s for s in review.order if s in wanted] if verdict == "by-model" else found[::-1]
    listed = found[start : start + _LISTED]
    return Json({"photos": list(map(review.describe, listed)), "total": len(found)})


@router.get("/photo")
def photo(review: Current, sha256: str) -> Response:
    return Json(review.describe(sha256))


@router.get("/groups")
def groups(review: Current) -> Response:
    pile = review.photos
    found = pile.groups(review.waiting, _GROUPS) if isinstance(pile, Pile) else []
    return Json([list(map(review.describe, group)) for group in found])


@router.get("/picture")
def picture(
    workspace: Opened, collection: str, sha256: str, side: Annotated[int, Query(ge=16, le=8192)]
) -> Response:
    sample = workspace.collection(collection).photos.find(sha256).sample
    jpeg, size = content.picture(sample.read(), sample.bit_depth, side)
    headers = {"X-Image-Size": "{} {}".format(*size), "Cache-Control": "private, max-age=3600"}
    return Response(jpeg, media_type="image/jpeg", headers=headers)


@router.get("/suggestion")
def suggestion(service: Shared, review: Current, sha256: str) -> Response:
    """Give the live model's verdict, and the labels that accepting it would save."""
    verdict = _judge(review, sha256)
    if not verdict:
        return Json(None)
    sample = review.photos.find(sha256).sample
    outlines = outlines_of(verdict.detections) if isinstance(verdict, DetectorVerdict) else []
    kind = review.kinds.suggested(verdict, [one.kind for one in outlines])
    regions = verdict.to_dict().get("regions", [])
    return Json(
        {
            "verdict": verdict.verdict,
            "reason": verdict.reason,
            "kind": kind,
            "outlines": [service.outliner.show(sample, one) for one in outlines],
            "boxes": [region["box"] for region in regions],
        }
    )


@router.get("/outlines")
def outlines(service: Shared, review: Current, sha256: str) -> Response:
    """Give the photo's saved outlines, or else the live detector's, or else the heat map's."""
    sample = review.photos.find(sha256).sample
    record = review.records.get(sha256)
    service.outliner.prepare(review.workspace.project.context)
    is_guess = False
    if record and record.has_outlines:
        found = list(map(Outline, record.sample.annotations, record.names))
    else:
        verdict = _judge(review, sha256)
        found = outlines_of(verdict.detections) if isinstance(verdict, DetectorVerdict) else []
        heat = _heat(review, sha256, verdict)
        if not found and heat is not None:
            found = [service.outliner.guess(sample, heat)]
            is_guess = True
    return Json([service.outliner.show(sample, one) | {"is_guess": is_guess} for one in found])


@router.post("/outlines")
def outline_clicks(service: Shared, review: Current, sha256: str, given: _Clicks) -> Response:
    sample = review.photos.find(sha256).sample
    heat = review.photos.heat(sha256)
    if heat is None and service.outliner.note:
        heat = _heat(review, sha256, _judge(review, sha256))
    found = service.outliner.outline(sample, heat, [Click(*c) for c in given.clicks], given.zoom)
    if not found:
        raise InputError("Nothing was found there. Zoom in, and click the middle of the defect.")
    return Json(service.outliner.show(sample, found))


@router.post("/answers")
def answer(service: Shared, review: Current, user: User, given: _Answer) -> Response:
    chosen = [
        (one.kind, service.outliner.recall(review.photos.find(sha256).sample, one.id))
        for one in given.outlines
        for sha256 in given.seen
    ]
    labels = Labels(given.kind, chosen, given.is_outline_rejected)
    change = review.answer(user, given.seen, labels, given.is_in_order)
    return _after(service, review, partial(answers.undo, review.workspace.store, change))


@router.post("/rest-good")
def call_rest_good(service: Shared, review: Current, user: User, count: int) -> Response:
    change = review.call_rest_good(user, count)
    return _after(service, review, partial(answers.undo, review.workspace.store, change))


@router.post("/reject-mark")
def reject_mark(service: Shared, review: Current, user: User, sha256: str) -> Response:
    mark = review.marks.get(sha256[:HASH_DIGITS])
    if not mark:
        raise answers.Conflict("That mark has been decided, or taken back, meanwhile.")
    marks = review.workspace.marks()
    marks.reject([mark.id], user)
    return _after(service, review, partial(marks.undo_rejection, mark.id))


@router.post("/undo")
def undo(service: Shared, review: Current, token: str, sha256: str = "") -> Response:
    """Undo an answer. With `sha256`, also describe that photo as it now is."""
    service.undo(token)
    after = Review(review.workspace, review.collection.key)
    return Json({"state": _state(service, after), "photo": sha256 and after.describe(sha256)})


@router.get("/summary")
def summary(review: Current) -> Response:
    """Give what finishing would train on, and the files that could not be read."""
    workspace = review.workspace
    in_use = workspace.store.in_use()
    sets = [
        {
            "number": one.number,
            "source": one.source,
            "user": one.added.user,
            "labelled_by": one.labelled_by,
            "images": len(one.samples),
        }
        for one in in_use
    ]
    plan = describe_plan(workspace) if in_use else None
    return Json(
        {"sets": sets, "plan": plan, "unreadable": sorted(review.photos.unreadable.items())}
    )


@router.post("/withdraw")
def withdraw(workspace: Opened, user: User, number: int) -> Response:
    return Json(workspace.store.withdraw(number, user))


@router.post("/finish")
def finish(service: Shared, review: Current) -> Response:
    service.finishing[review.workspace.name].finish(review.workspace)
    return Json({"state": _state(service, review)})


@router.get("/report")
def report(service: Shared, workspace: Opened) -> Response:
    path = service.finishing[workspace.name].report
    if not (path and path.is_file()):
        raise InputError("There is no report here. Run `coach report` with the dataset's name.")
    return FileResponse(path, headers=_SANDBOXED)


def _after(service: Service, review: Review, undo: Callable[[], None]) -> Response:
    """Answer a request that has changed something."""
    after = Review(review.workspace, review.collection.key)
    return Json({"state": _state(service, after), "token": service.remember(undo)})


def _state(service: Service, review: Review) -> dict[str, Any]:
    review.teach()
    workspace = review.workspace
    photos = review.photos
    return {
        "version": workspace.project.registry.current_number(),
        "kinds": vars(review.kinds),
        "files": len(photos.files),
        "done": photos.done,
        "is_whole": review.is_whole,
        "is_pile": isinstance(photos, Pile),
        "unreadable": len(photos.unreadable),
        "failure": photos.failure,
        "counts": Counter(map(review.verdict_of, review.answered)),
        "waiting": len(review.waiting),
        "next": list(map(review.describe, review.waiting[:_AHEAD])),
        "to_outline": len(review.to_outline),
        "next_to_outline": list(map(review.describe, review.to_outline[:2])),
        "good_in_a_row": review.good_in_a_row,
        "is_rest_likely_good": review.is_rest_likely_good,
        "outline_note": service.outliner.note,
        "run": service.finishing[workspace.name].state,
    }


def _judge(review: Review, sha256: str) -> Verdict | None:
    model = review.workspace.live_model()
    return model.inspect(review.photos.find(sha256).sample.read()) if model else None


def _heat(review: Review, sha256: str, verdict: Verdict | None) -> Floats | None:
    heat = review.photos.heat(sha256)
    return verdict.patch_map if heat is None and isinstance(verdict, HeatmapVerdict) else heat
