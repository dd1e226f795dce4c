"""Dagster's webserver, with the reports on the same port, so that one tunnel serves both."""

from pathlib import Path
from typing import Any

from dagster_webserver import cli
from dagster_webserver.webserver import DagsterWebserver
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from coach_pipeline.defs.metadata import REPORTS
from coach_pipeline.home.layout import Home, is_usable_name
from coach_runtime import files

# A report's script gets no access to the UI that shares its address.
_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads",
    "Cache-Control": "no-store",
}


def find_report(home: Home, name: str, which: str) -> Path | None:
    """`which` is a run's id, or a version's number."""
    if not is_usable_name(name):
        return None
    registry = home.registry(name)
    folders = [
        *map(registry.path, registry.numbers()),
        *(run.folder for run in home.all_runs(name)),
    ]
    reports = (folder / files.REPORT for folder in folders if folder.name == which)
    return next(filter(Path.is_file, reports), None)


def _report(request: Request) -> Response:
    if path := find_report(Home(), request.path_params["name"], request.path_params["which"]):
        return FileResponse(path, headers=_HEADERS)
    return PlainTextResponse("That report is gone. `coach clean` removes old runs.", 404)


def main() -> None:
    dagsters_own = DagsterWebserver.build_routes

    def build_routes(server: Any) -> list[Any]:
        own = Route(REPORTS + "/{name}/{which}", _report)
        return [own, *dagsters_own(server)]  # type: ignore[no-untyped-call]

    DagsterWebserver.build_routes = build_routes  # type: ignore[method-assign]
    cli.main()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
