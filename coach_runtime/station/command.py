"""`coach serve`. An exported folder has it as serve.py, beside its requirements.txt."""

import logging
import os
import sys
from pathlib import Path

import click

from coach_runtime import console
from coach_runtime.errors import InputError

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(cls=console.Command, context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "--host", default="127.0.0.1", envvar="COACH_HOST", help="Any other needs COACH_TOKEN."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, envvar="COACH_PORT")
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
@console.device_option
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "int8"]), default="auto")
def serve(
    model: str,
    host: str,
    port: int,
    watch: Path | None,
    log_dir: Path | None,
    keep_gb: float,
    keep_every: int,
    max_log_gb: float,
    max_megabytes: float,
    max_megapixels: float,
    max_queue: int,
    device: str,
    precision: str,
) -> None:
    """Give a verdict on each part, over HTTP. MODEL is a dataset's name or a model's folder."""
    from coach_runtime.locations import find_model, inspections_folder
    from coach_runtime.station import server
    from coach_runtime.station.hot_folder import HotFolder
    from coach_runtime.station.live_model import LiveModel
    from coach_runtime.station.part_log import PartLog, Retention
    from coach_runtime.station.printer import Printer
    from coach_runtime.station.station import Limits, Station

    name, path = find_model(model)
    log_dir, token = (log_dir or inspections_folder() / name).resolve(), os.getenv("COACH_TOKEN")
    if watch and not watch.is_dir():
        raise InputError(f"{watch} is not a folder. Give --watch the one that the camera fills.")
    if watch and (log_dir / "images").is_relative_to(watch.resolve()):
        raise InputError(f"The log, {log_dir}, is inside {watch}. Give --log another folder.")
    _show_every_message()
    console.stop_on_signals()
    with server.reserve(host, port, token) as listener:
        live = LiveModel(name, path, device, precision)
        retention = Retention(round(max_log_gb * 1e9), round(keep_gb * 1e9), keep_every)
        part_log = PartLog(log_dir, retention)
        station = Station(live, part_log, Limits(max_megabytes, max_megapixels, max_queue))
        chores: list[server.Chore] = [live.follow, part_log.maintain]
        if watch:
            hot_folder = HotFolder(watch.resolve(), station, Printer().print)
            station.sources.append(hot_folder)
            chores += hot_folder.chores
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        ready = (
            f"Serving {path} at http://{address}, with its log in {log_dir}. "
            f"It keeps the latest {max_log_gb:g} GB of rows, and {keep_gb:g} GB of images."
        )
        server.run(station, listener, token, chores, lambda: console.say(ready))


def _show_every_message() -> None:
    """With its time, where other commands show each only once."""
    handler, log = logging.StreamHandler(), logging.getLogger("coach")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)


if __name__ == "__main__":
    serve([str(Path(__file__).absolute().parent), *sys.argv[1:]])
