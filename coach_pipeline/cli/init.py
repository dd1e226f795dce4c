"""`coach init`."""

import shlex
from pathlib import Path

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result, say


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
