"""Runs Dagster as it is meant to be deployed: a code server, a daemon and a webserver.

Beside them runs the page of `coach sort`, which the assets link to.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from coach_pipeline.defs.instance import dagster_home
from coach_pipeline.defs.metadata import REPORTS, SHIFT_REPORTS
from coach_pipeline.defs.processes import Service, Supervisor
from coach_pipeline.defs.runs import any_alive
from coach_pipeline.home.layout import Home, is_usable_name
from coach_pipeline.labelling.links import URL_VARIABLE, bind_page, url_of
from coach_runtime import files
from coach_runtime.console import say
from coach_runtime.errors import SetupError

_LOCATION = "coach_pipeline.definitions"  # Dagster keeps the sensors' state under this name.
_PYTHON = [sys.executable, "-P", "-m"]
_STYLE = Path(__file__).with_name("metadata.css")
_QUIET = "--log-level=warning"
# A report's script gets no access to the UI that shares its address.
_REPORT_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads",
    "Cache-Control": "no-store",
}


def serve(home: Home, host: str, port: int) -> None:
    """Serve until KeyboardInterrupt. Runs are the code server's children, and can outlive it."""
    folder = dagster_home(home)
    environment = os.environ | {"COACH_HOME": str(home.folder), "DAGSTER_HOME": str(folder)}
    token = os.getenv("COACH_TOKEN")
    page_host = host if token else "127.0.0.1"  # Unlike Dagster's UI, it is never open to all.
    page = bind_page(page_host, None, token)
    environment.setdefault(URL_VARIABLE, url_of(page_host, page))
    sort = [*_PYTHON, "coach_pipeline", "sort", f"--host={page_host}", "--no-browser"]
    sort += [f"--socket-fd={page.fileno()}"]
    # Elsewhere, Dagster would warn of a clone's dagster.yaml.
    options = {"cwd": folder, "env": environment}
    # Only this user can reach a socket in there.
    with page, TemporaryDirectory(prefix="coach-") as private, Supervisor() as supervisor:
        address = Path(private, "code")
        workspace = Path(private, "workspace.yaml")
        server = {"socket": str(address), "location_name": _LOCATION}
        workspace.write_text(json.dumps({"load_from": [{"grpc_server": server}]}))
        code = [*_PYTHON, "dagster", "code-server", "start", f"--socket={address}", _QUIET]
        code += [f"--module-name={_LOCATION}", f"--location-name={_LOCATION}"]
        daemon = [*_PYTHON, "dagster._daemon", "run", f"--workspace={workspace}", _QUIET]
        web = [*_PYTHON, __name__, f"--workspace={workspace}", f"--host={host}", f"--port={port}"]
        web += ["--dagster-log-level=warning", _QUIET]
        with suppress(KeyboardInterrupt):
            # SIGINT has each run save a checkpoint.
            has_runs = partial(any_alive, home)
            supervisor.add(
                Service("Dagster's code server", code, options, signal.SIGINT, is_at_work=has_runs)
            )
            supervisor.wait_until(partial(_require_listening, address))
            supervisor.add(Service("Dagster's webserver", web, options))
            supervisor.add(Service("Dagster's daemon", daemon, options, signal.SIGINT))
            supervisor.add(Service("`coach sort`", sort, options | {"pass_fds": [page.fileno()]}))
            supervisor.keep_running()
        say("Stopping. A run that is cut short goes on at the next start.")


def _require_listening(address: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(address)):
            raise SetupError("Dagster's code server did not start. Run `coach doctor`.")


def _run_webserver() -> None:
    """Run Dagster's webserver with the reports on the same port, so that one tunnel serves both."""
    from dagster_webserver import cli
    from dagster_webserver.webserver import DagsterWebserver

    dagsters_routes: Any = DagsterWebserver.build_routes
    dagsters_page: Any = DagsterWebserver.index_html_endpoint

    def build_routes(server: Any) -> list[Any]:
        reports = Route(REPORTS + "/{name}/{which}", _report)
        shift_reports = Route(SHIFT_REPORTS + "/{name}/{file}", _shift_report)
        return [reports, shift_reports, *dagsters_routes(server)]

    def index_html_endpoint(server: Any, request: Request) -> Response:
        page = dagsters_page(server, request)
        style = f"<style>{_STYLE.read_text()}</style></head>".encode()
        del page.headers["Content-Length"]
        return Response(page.body.replace(b"</head>", style, 1), headers=page.headers)

    DagsterWebserver.build_routes = build_routes  # type: ignore[method-assign]
    DagsterWebserver.index_html_endpoint = index_html_endpoint  # type: ignore[method-assign,assignment]
    cli.main()  # type: ignore[no-untyped-call]


def _report(request: Request) -> Response:
    """Answer with a dataset's report. `which` is a version's number, or a run's id."""
    home = Home()
    name = request.path_params["name"]
    if is_usable_name(name):
        registry = home.registry(name)
        folders = [registry.path(number) for number in registry.numbers()]
        folders += [run.folder for run in home.all_runs(name)]
        for folder in folders:
            if folder.name == request.path_params["which"] and (folder / files.REPORT).is_file():
                return FileResponse(folder / files.REPORT, headers=_REPORT_HEADERS)
    return PlainTextResponse("That report is gone. `coach clean` removes old runs.", 404)


def _shift_report(request: Request) -> Response:
    wanted = request.path_params["name"], request.path_params["file"]
    for path in Home().shift_reports.glob("*/[!.]*"):
        if (path.parent.name, path.name) == wanted:
            return FileResponse(path, headers=_REPORT_HEADERS)
    return PlainTextResponse("That report is gone. Materialise its day again.", 404)


if __name__ == "__main__":
    _run_webserver()
