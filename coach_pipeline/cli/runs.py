"""`coach runs` and `coach clean`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result

_MAX_SHOWN = 20


@click.group()
def runs() -> None:
    """The home's training runs. A RUN is a folder, an id, or a dataset's name for its last run."""


@runs.command("list", cls=Command)
@click.argument("name", required=False)
@json_option
def list_runs(name: str | None, as_json: bool) -> None:
    """List the runs, of every dataset or of NAME, the oldest first."""
    from coach_pipeline.cli.tables import overall, table
    from coach_pipeline.home.history import describe_run
    from coach_pipeline.home.layout import Home

    found = [describe_run(run) for run in Home().all_runs(name)]
    columns = ("dataset", "run", "model", "status", "seconds")
    rows = [{key: run.get(key) for key in columns} | overall(run["metrics"]) for run in found]
    print_result({"runs": found}, table(rows, "") if rows else "There are no runs.", as_json)


@runs.command(cls=Command)
@click.argument("run")
@json_option
def show(run: str, as_json: bool) -> None:
    """Show how a run ended, its scores and how it was made."""
    from coach_pipeline.cli.tables import scores_text
    from coach_pipeline.home.history import describe_run
    from coach_pipeline.home.layout import Home

    found = describe_run(Home().find_run(run))
    facts = {k: v for k, v in found.items() if v is not None and k not in ("metrics", "params")}
    params = " ".join(f"{name}={_as_text(value)}" for name, value in found["params"].items())
    lines = [f"{name:<20}{value}" for name, value in (facts | {"params": params}).items()]
    print_result(found, "\n".join([*lines, "", scores_text(found["metrics"])]).strip(), as_json)


@runs.command(cls=Command)
@click.argument("chosen", metavar="RUN RUN...", nargs=-1)
@json_option
def compare(chosen: Sequence[str], as_json: bool) -> None:
    """Set runs' scores side by side, with all that differs between them."""
    from coach_pipeline.cli.tables import table
    from coach_pipeline.home.history import data_changes, describe_run
    from coach_pipeline.home.layout import Home

    if len(chosen) < 2:
        raise click.UsageError("Give two runs or more.")
    folders = [Home().find_run(words) for words in chosen]
    found = [describe_run(run) for run in folders]
    scores = _side_by_side([_scores(run) for run in found])
    made = _side_by_side([_provenance(run) for run in found])
    differences = {name: values for name, values in made.items() if len(set(values)) > 1}
    ids = [run["run"] for run in found]
    rows = [{"": n, **dict(zip(ids, v, strict=True))} for n, v in (scores | differences).items()]
    text = table(rows, "")
    if "dataset_fingerprint" in differences:
        text += "\n\nThe data differs, so these scores may not be of the same images."
    data = []
    for before, after in pairwise(folders):
        if changes := data_changes(before, after):
            data.append({"from": before.folder.name, "to": after.folder.name, "images": changes})
    text = "\n\n".join([text, *map(_changes_text, data)])
    fields = {"runs": found, "scores": scores, "differences": differences, "data_changes": data}
    print_result(fields, text, as_json)


@click.command(cls=Command)
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    default=1,
    show_default=True,
    help="Each dataset's newest runs to keep.",
)
@click.option("--cache", is_flag=True, help="Empty the cache too, unless something is running.")
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
@json_option
def clean(keep: int, cache: bool, dry_run: bool, as_json: bool) -> None:
    """Free space. Promoted versions, the current model's run and runs under way always stay."""
    from coach_pipeline.home import cleaning
    from coach_pipeline.home.layout import Home

    home = Home()
    sizes = cleaning.clean(home, keep, cache, dry_run)
    if not dry_run:
        cleaning.remove_containers(home)
    freed = sum(sizes.values())
    lines = [f"{size / 1e6:>9,.1f} MB  {path}" for path, size in sizes.items()]
    lines.append(f"{'Would free' if dry_run else 'Freed'} {freed / 1e6:,.1f} MB.")
    fields = {"removed": list(sizes), "bytes": freed, "dry_run": dry_run}
    print_result(fields, "\n".join(lines), as_json)


def _changes_text(data: dict[str, Any]) -> str:
    from coach_pipeline.cli.tables import table

    def counted(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items())

    images = data["images"]
    kinds = Counter(f"{one['change']} in {one['split']}" for one in images)
    rows = [
        one | {name: counted(one[name]) for name in ("labels_added", "labels_removed")}
        for one in images[:_MAX_SHOWN]
    ]
    lines = [f"Images from {data['from']} to {data['to']}: {counted(kinds)}.", table(rows)]
    if len(images) > _MAX_SHOWN:
        lines.append(f"and {len(images) - _MAX_SHOWN:,} more: see --json.")
    return "\n".join(lines)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _scores(run: dict[str, Any]) -> dict[str, Any]:
    from coach_pipeline.cli.tables import overall

    scores = overall(run["metrics"])
    first = next(iter(scores), "")
    rows = run["metrics"].get("per_class", [])
    return scores | {f"{first} of {row.get('class')}": row.get(first) for row in rows}


def _provenance(run: dict[str, Any]) -> dict[str, str]:
    facts = {name: run.get(name) for name in ("status", "model", "base_weights", "device")}
    hashes = {name: str(run.get(name))[:19] for name in ("dataset_fingerprint", "image_digest")}
    return {name: _as_text(value) for name, value in (facts | hashes | run["params"]).items()}


def _side_by_side(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [other.get(name) for other in columns] for column in columns for name in column}
