"""`coach serve`. An exported folder has it as serve.py, beside its requirements.txt."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from coach_runtime import console
from coach_runtime.errors import InputError

_POSITIVE = click.FloatRange(0, min_open=True)
allow_host_option = click.option(
    "--allow-host",
    "public_hosts",
    multiple=True,
    envvar="COACH_ALLOW_HOST",
    metavar="NAME[:PORT]",
    help="A proxy's public name, as browsers show it.",
)


@click.command(cls=console.Command, context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option(
    "--station", "station_path", type=Path, metavar="FILE", help="Cameras, jobs and a PLC's link."
)
@click.option(
    "--host", default="127.0.0.1", envvar="COACH_HOST", help="Any other needs COACH_TOKEN."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, envvar="COACH_PORT")
@allow_host_option
@click.option("--name", help="The model's name in routes and the log. Default: its dataset's.")
@click.option("--watch", type=Path, metavar="DIR", help="Also judge each image that appears there.")
@click.option(
    "--log", "log_dir", type=Path, metavar="DIR", help="Default: inspections/NAME in the home."
)
@click.option(
    "--keep-gb", type=click.FloatRange(0, 1e6), default=5.0, help="The cap on kept images."
)
@click.option(
    "--keep-every",
    type=click.IntRange(0),
    default=20,
    help="One ok image in so many outlasts the others. 0: keep no ok image.",
)
@click.option(
    "--max-log-gb",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=20.0,
    help="The cap on the log's rows. Past it, the oldest go.",
)
@click.option("--max-megabytes", type=_POSITIVE, default=64.0, help="Of a request or a file.")
@click.option("--max-megapixels", type=_POSITIVE, default=64.0, help="Of an image.")
@click.option("--max-queue", type=click.IntRange(1), default=32, help="Whole requests under way.")
@click.option(
    "--max-silence", type=_POSITIVE, metavar="SECONDS", help="Report so long a time with no part."
)
@click.option(
    "--shadow", metavar="MODEL", help="A candidate, to judge the same parts for the record."
)
@click.option("--shifts", metavar="TIMES", help="When each starts. Default: 06:00,14:00,22:00.")
@click.option("--timezone", metavar="ZONE", help="The plant's. Default: this machine's.")
@console.device_option
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "int8"]), default="auto")
def serve(
    model: str | None,
    station_path: Path | None,
    host: str,
    port: int,
    public_hosts: tuple[str, ...],
    name: str | None,
    watch: Path | None,
    log_dir: Path | None,
    keep_gb: float,
    keep_every: int,
    max_log_gb: float,
    max_megabytes: float,
    max_megapixels: float,
    max_queue: int,
    max_silence: float | None,
    shadow: str | None,
    shifts: str | None,
    timezone: str | None,
    device: str,
    precision: str,
) -> None:
    """Give a verdict on each part, over HTTP. MODEL is a dataset's name or a model's folder."""
    from coach_runtime.locations import exported_name, find_model, inspections_folder
    from coach_runtime.station import access, http_api, open_inference
    from coach_runtime.station.golden_folders import announce_golden_folders
    from coach_runtime.station.jobs import NO_JOB, Jobs
    from coach_runtime.station.live_model import Place
    from coach_runtime.station.log.database import Retention
    from coach_runtime.station.log.records import Record
    from coach_runtime.station.log.writer import PartLog
    from coach_runtime.station.page.routes import Page
    from coach_runtime.station.shadow import add_shadow
    from coach_runtime.station.shifts.plan import ShiftPlan
    from coach_runtime.station.station import Limits, Station
    from coach_runtime.station.watched_folder import Printer, WatchedFolder

    if bool(model) == bool(station_path) or (station_path and (watch or shadow)):
        raise click.UsageError(
            "Give either MODEL, or --station with no MODEL, --watch or --shadow."
        )
    file = folder_name = None
    if station_path:
        from coach_runtime.station import wiring
        from coach_runtime.station.station_file import read_station_file

        file = read_station_file(station_path)
        name, path, places = name or file.name, station_path, file.jobs
    else:
        folder_name, path = find_model(model or "")
        name = name or exported_name(path) or folder_name
        candidate = find_model(shadow)[1] if shadow else None
        places = {NO_JOB: {"": Place(name, path, shadow=candidate)}}
    plan = ShiftPlan.choose({"timezone": timezone, "shifts": shifts}, dict(file or {}))
    if Path(name).name != name or name == "..":
        raise InputError(f"{name!r:.80} cannot be a model's name. Give --name one with no slash.")
    is_in_home = not log_dir
    log_dir = (log_dir or inspections_folder() / name).resolve()
    token = os.getenv("COACH_TOKEN")
    if watch and not watch.is_dir():
        raise InputError(f"{watch} is not a folder. Give --watch the one that the camera fills.")
    if watch and (log_dir / "images").is_relative_to(watch.resolve()):
        raise InputError(f"The log, {log_dir}, is inside {watch}. Give --log another folder.")
    _show_every_message()
    console.stop_on_signals()
    with access.bind(host, port, token) as listener:  # First, so that a mistake shows at once.
        jobs = Jobs(places, device, precision)
        retention = Retention(round(max_log_gb * 1e9), round(keep_gb * 1e9), keep_every)
        limits = Limits(max_megabytes, max_megapixels, max_queue, max_silence)
        station = Station(name, jobs, PartLog(log_dir, retention), limits)
        station.log.add(Record(settings=plan.as_settings()))
        add_shadow(station)
        if file:
            announce_golden_folders(name, places)
        if watch:
            station.sources.append(WatchedFolder(watch.resolve(), station, Printer().print))
        if file and is_in_home:  # Where `coach labels marks` looks for each dataset's.
            station.marks_folder = lambda dataset: inspections_folder() / Path(dataset).name
        deadline = wiring.wire(station, file) if file else None
        intake = http_api.Intake(station, deadline)
        app = http_api.make_app(station, intake, token, public_hosts)
        app.include_router(open_inference.make_router(station, intake, folder_name))
        app.include_router(Page(station, plan).router())
        server = http_api.make_server(app)

        def stop_server() -> None:  # A server that no longer watches must not look well.
            server.should_exit = True

        with station.running(stop_server), suppress(KeyboardInterrupt):
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            console.say(
                f"Serving {path} at http://{address}:{listener.getsockname()[1]}, with its log in "
                f"{log_dir}. It keeps the latest {max_log_gb:g} GB of rows, and {keep_gb:g} GB of "
                "images."
            )
            server.run([listener])


def _show_every_message() -> None:
    """Print every message with its time, where other commands show each only once."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log = logging.getLogger("coach")
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)


if __name__ == "__main__":
    has_station = any(word.partition("=")[0] == "--station" for word in sys.argv)
    serve([*([] if has_station else [str(Path(__file__).absolute().parent)]), *sys.argv[1:]])
