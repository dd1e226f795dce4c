"""`coach review` and `coach labels`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from coach_pipeline.cli.common import Command, json_option, print_result, say, stop_on_signals


@click.command(cls=Command)
@click.argument("name")
@click.argument("paths", metavar="[IMAGES]...", nargs=-1, type=Path)
@click.option("--count", type=click.IntRange(1, 10_000), default=30, show_default=True)
@click.option("--out", type=Path, metavar="DIR", help="Default: in the home's review/.")
@json_option
def review(name: str, paths: Sequence[Path], count: int, out: Path | None, as_json: bool) -> None:
    """Choose the images most worth labelling, and pre-label them with NAME's current model.

    IMAGES default to the dataset's unlabeled/ folder and the images that the server has kept.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.home.layout import Home
    from coach_pipeline.labelling.batches import make_batch
    from coach_pipeline.labelling.verdicts import adopt_marks
    from coach_pipeline.pipeline.project import Project

    home = Home()
    project = Project(home, name := home.find_name(name), {})
    stop_on_signals()
    adopt_marks(home, name)
    with home.using(name), display() as project.emit:
        done = make_batch(project, count, paths, out)
    for error in done.errors:
        say(f"Warning: left out. {error}")
    batch = done.batch
    reasons = ", ".join(f"{n} {reason}" for reason, n in Counter(batch.reasons.values()).items())
    say(f"Model-labelled {len(batch.reasons)} of {batch.chosen_from} new images: {reasons}.")
    if len(batch.reasons) < min(count, batch.chosen_from):
        say("The others are near-duplicates of these.")
    say(f"Correct them, then run: coach labels add {shlex.quote(name)} EXPORT")
    fields = {"folder": done.folder, "images": batch.reasons, "chosen_from": batch.chosen_from}
    print_result({"ok": True, **fields, "errors": done.errors}, done.folder, as_json)


@click.group()
def labels() -> None:
    """Corrected labels. They are kept in the home, and join the dataset's train split."""


@labels.command(cls=Command)
@click.argument("name")
@click.argument("export", type=Path)
@click.option("--new-class", "new_classes", multiple=True, help="A class that NAME lacks so far.")
@json_option
def add(name: str, export: Path, new_classes: Sequence[str], as_json: bool) -> None:
    """Add the corrections in EXPORT: a folder, zip or label file in any format coach reads."""
    from coach_pipeline.cli.progress import display
    from coach_pipeline.home.layout import Home
    from coach_pipeline.labelling.importing import add_export
    from coach_pipeline.pipeline.project import Project

    home = Home()
    project = Project(home, name := home.find_name(name), {})
    stop_on_signals()
    with home.using(name), display() as project.emit:
        added = add_export(project, export, new_classes)
    for warning in added.warnings:
        say(f"Warning: {warning}")
    text = (
        f"Added set {added.number} to {name}: {added.images} images with {added.objects} labels. "
        "The next training uses it, and `coach ui` starts that by itself."
    )
    print_result({"ok": True, **asdict(added)}, text, as_json)


@labels.command("list", cls=Command)
@click.argument("name", required=False)
@json_option
def list_sets(name: str | None, as_json: bool) -> None:
    """List the sets of corrections, of every dataset or of NAME."""
    from coach_pipeline.cli.tables import table
    from coach_pipeline.home.layout import Home

    home = Home()
    stores = sorted(home.folder.glob("labels/[!.]*/"))
    rows = [
        {
            "dataset": each,
            "set": one.number,
            "added": f"{one.added.time:%Y-%m-%dT%H:%M:%SZ}",
            "user": one.added.user,
            "images": len(one.samples),
            "objects": sum(len(sample.annotations) for sample in one.samples),
            "state": "withdrawn" if one.withdrawn else "in use",
            "source": one.source,
        }
        for each in ([home.find_name(name)] if name else [path.name for path in stores])
        for one in home.labels(each).sets()
    ]
    print_result({"labels": rows}, table(rows) if rows else "There are no corrections.", as_json)


@labels.command(cls=Command)
@click.argument("name")
@click.argument("number", metavar="SET", type=int)
@json_option
def withdraw(name: str, number: int, as_json: bool) -> None:
    """Stop training on a set of corrections. It stays on disk."""
    from coach_pipeline.home.layout import Home

    home = Home()
    home.labels(name := home.find_name(name)).withdraw(number)
    text = f"Set {number} of {name} is withdrawn. The next training leaves it out."
    print_result({"ok": True, "number": number}, text, as_json)
