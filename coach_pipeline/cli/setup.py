"""`coach init`, `coach doctor` and `coach webhook`."""

import shlex
from dataclasses import asdict
from pathlib import Path

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_json, print_result, say

_COLOURS = {"ok": "green", "note": "yellow", "error": "red"}


@click.command(cls=Command)
@click.argument("folder", metavar="[DIR]", type=Path, required=False)
@click.option("--model", help="The recipe for a new home's coach.yaml, such as auto.")
@json_option
def init(folder: Path | None, model: str | None, as_json: bool) -> None:
    """Make a home in DIR, or else at COACH_HOME or ./coach_home. Files that are there stay."""
    from coach_pipeline.defs.fleet.membership import announce, is_announced
    from coach_pipeline.defs.fleet.services import reach_services
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.settings import WORKSPACE, merge_settings
    from coach_runtime.locations import home_folder
    from coach_runtime.storage import write_text

    home = Home(folder.expanduser().absolute()) if folder else Home()
    services = reach_services(home)
    if model:
        home.recipe(model)
    say(home.create(model))
    stored = merge_settings([home.layer()]).model if model else None
    if model and stored != model:
        say(f"Warning: {home.layer().origin} stays as it is. Change its model from {stored} there.")
    workspace = home.folder / "workspace.yaml"
    if not workspace.exists():
        write_text(workspace, WORKSPACE)
    if services:
        from coach_pipeline.defs.instance import dagster_home, open_instance

        dagster_home(home)  # Upgrades dagster.yaml, for those who start Dagster themselves.
        if not is_announced(services):
            open_instance(home).dispose()
            announce(home, services)
    lines = [f"The home is {home.folder}. Next:", "  coach doctor", "  coach demo"]
    if home.folder != home_folder():
        lines.insert(1, f"  export COACH_HOME={shlex.quote(str(home.folder))}")
    print_result({"ok": True, "home": home.folder}, "\n".join(lines), as_json)


@click.command(cls=Command)
@click.option("--gpu", is_flag=True, help="Train, export and run a small model of each recipe.")
@click.option(
    "--station", type=Path, metavar="FILE", help="Try its cameras, jobs and links instead."
)
@json_option
def doctor(gpu: bool, station: Path | None, as_json: bool) -> None:
    """Say what works on this machine, and how to fix the rest."""
    from coach_pipeline.doctor.checks import examine
    from coach_pipeline.home.layout import Home

    if station:
        from coach_pipeline.doctor.station import examine_station

        findings = list(examine_station(station))
    else:
        findings = list(examine(Home()))
    if gpu:
        from coach_pipeline.cli.progress import display
        from coach_pipeline.doctor.rehearsal import check_gpu
        from coach_pipeline.home.settings import merge_settings

        with display() as show:
            findings += check_gpu(merge_settings([Home().layer()]), show)
    ok = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            status = click.style(f"{finding.status:<5}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.name:<15} {' '.join(finding.message.split())}")
    if not ok:
        raise SystemExit(1)


@click.group()
def webhook() -> None:
    """Try the webhook that is told of failures, promotions, refusals and drift."""


@webhook.command("test", cls=Command)
@json_option
def send_test_message(as_json: bool) -> None:
    """Send a test message."""
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.webhook import send_test

    name = send_test(Home())
    # Teams accepts a message before it tries to post it.
    text = f"The webhook accepted a test in the format {name}. Look whether it shows there."
    print_result({"ok": True, "format": name}, text, as_json)
