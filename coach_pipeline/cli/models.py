"""`coach models`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result, say, stop_on_signals
from coach_runtime.errors import SettingsError

if TYPE_CHECKING:
    from coach_pipeline.home.layout import Home

reason_option = click.option(
    "--reason", help="Why. It is kept, with who and when, for `coach trace`."
)


@click.group()
def models() -> None:
    """The registry. models/NAME/current is the version that is live."""


@models.command("list", cls=Command)
@click.argument("name", required=False)
@json_option
def list_versions(name: str | None, as_json: bool) -> None:
    """List the promoted versions, of every dataset or of NAME."""
    from coach_pipeline.cli.tables import table
    from coach_pipeline.home.history import describe_versions
    from coach_pipeline.home.layout import Home

    home = Home()
    registries = [home.registry(name)] if name else home.registries()
    versions = [version for each in registries for version in describe_versions(each)]
    marks = ("current", "rolled_back", "forced", "damaged")
    rows = [
        {key: version[key] or "" for key in ("dataset", "version", "created", "run")}
        | {key: version[key] for key in ("escapes", "false_rejects")}
        | version["metrics"]
        | {"state": ", ".join(mark.replace("_", " ") for mark in marks if version[mark])}
        for version in versions
    ]
    print_result({"models": versions}, table(rows) if rows else "Nothing is promoted.", as_json)


@models.command(cls=Command)
@click.argument("name")
@click.argument("which", metavar="[RUN|VERSION]", required=False)
@click.option("--force", is_flag=True, help="Promote the run even if the gate refuses it.")
@reason_option
@json_option
def promote(name: str, which: str | None, force: bool, reason: str | None, as_json: bool) -> None:
    """Promote a run of NAME (by default the last) if it passes the gate, or a stored version."""
    from coach_pipeline.cli.progress import display
    from coach_pipeline.cli.tables import table
    from coach_pipeline.home.layout import Home
    from coach_pipeline.stages import promotion
    from coach_pipeline.stages.project import Project

    home = Home()
    digits = (which or "").removeprefix("v")
    if digits.isdecimal() and len(digits) < 10:
        home.registry(name).make_current(int(digits), "promote", reason)
        _switched(home, name, int(digits), as_json)
        return
    with home.using(name), display() as show:
        run = home.find_run(which) if which else Project(home, name, {}).find_run()
        if run.folder.parent != home.runs(name).resolve():
            raise SettingsError(f"{run.folder} is not a run of {name}. See `coach runs list`.")
        project = Project(home, name, {}, goals_from=run.manifest())
        project.emit = show
        result = promotion.promote(project.activate(run), project.registry, force, reason)
    scores = result.decision.table()
    outcome = {"ok": result.promoted, "version": result.version, "reasons": result.reasons}
    fields = {**outcome, "message": result.message, "scores": scores}
    print_result(fields, f"{table(scores)}\n\n{result.message}", as_json)
    say(promotion.announce(home, result))
    if result.version is None:
        say("--force promotes it all the same.")
        raise SystemExit(1)
    if not result.was_live:
        _show_in_ui(home, name, result.version, result.message)


@models.command(cls=Command)
@click.argument("name")
@click.option("--to", type=int, metavar="VERSION", help="Default: the one that was current before.")
@reason_option
@json_option
def rollback(name: str, to: int | None, reason: str | None, as_json: bool) -> None:
    """Make an earlier version of NAME current. The gate will not promote this one again."""
    from coach_pipeline.home.layout import Home

    home = Home()
    if to is None:
        to = home.registry(name).roll_back(reason)
    else:
        home.registry(name).make_current(to, "rollback", reason)
    _switched(home, name, to, as_json)


@models.command(cls=Command)
@click.argument("name")
@click.argument("value", type=float)
@click.option("--class", "class_name", help="Default: every class.")
@reason_option
@json_option
def threshold(
    name: str, value: float, class_name: str | None, reason: str | None, as_json: bool
) -> None:
    """Pin the threshold of NAME's current model to VALUE, as a new version that goes live."""
    from coach_pipeline.home.goals import carried_layer
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.settings import Layer, merge_settings
    from coach_pipeline.stages.pinning import pin_threshold

    home = Home()
    registry = home.registry(name)
    layers = home.layers(home.datasets / name)
    carried = carried_layer(registry.live_manifest(), layers, Layer("", {}))
    settings = merge_settings([*layers, carried])
    version, finding = pin_threshold(registry, value, class_name, settings, reason)
    say(finding)
    _switched(home, name, version, as_json)


@models.command(cls=Command)
@click.argument("name")
@click.option("--version", "number", type=int, help="Default: the current one.")
@click.option("--out", type=Path, metavar="DIR", help="Default: NAME-vVERSION, here.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="Only this graph and its weights, for a smaller folder. Default: all.",
)
@json_option
def export(
    name: str, number: int | None, out: Path | None, precision: str | None, as_json: bool
) -> None:
    """Write one folder with all that the production line needs to run NAME's model."""
    from coach_pipeline.home.exported_folder import export_version
    from coach_pipeline.home.layout import Home

    registry = Home().registry(name)
    if number is None:
        number = registry.current_number()
    if number is None:
        raise SettingsError(f"Nothing has been promoted to {registry.folder}. Check the name.")
    out = (out or Path(f"{name}-v{number}")).absolute()
    stop_on_signals()
    names = export_version(registry, number, out, precision)
    say(f"Version {number} of {name}: {', '.join(names)}.")
    print_result({"ok": True, "version": number, "folder": out, "files": names}, out, as_json)


def _switched(home: "Home", name: str, version: int, as_json: bool) -> None:
    from coach_pipeline.home.webhook import notify

    message = f"Version {version} of {name} is now current."
    print_result({"ok": True, "version": version, "message": message}, message, as_json)
    say(notify(home, "promoted", message, dataset=name, version=version))
    _show_in_ui(home, name, version, message)


def _show_in_ui(home: "Home", name: str, version: int, message: str) -> None:
    try:
        from coach_pipeline.defs.launch import report_switch
        from coach_pipeline.home.weights import share_weights

        share_weights(home, name)
        report_switch(home, name, version, message)
    except Exception as error:  # The switch is made, and the exit status must say so.
        say(f"Warning: the UI will not show this. {error!s:.300}")
