"""`coach review`, `coach labels` and `coach prelabel`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from coach_pipeline.cli.common import json_option, model_option
from coach_runtime.console import Command, print_result, say, stop_on_signals
from coach_runtime.errors import InputError

if TYPE_CHECKING:
    from coach_pipeline.labelling.marks import MarkReview, MarkStatus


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
    from coach_pipeline.labelling.marks import adopt_marks
    from coach_pipeline.stages.project import Project

    home = Home()
    name = home.find_name(name)
    project = Project(home, name, {})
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
    quoted = shlex.quote(name)
    say(f"Correct them with `coach sort {quoted}`, or elsewhere for `coach labels add {quoted}`.")
    fields = {"folder": done.folder, "images": batch.reasons, "chosen_from": batch.chosen_from}
    print_result({"ok": True, **fields, "errors": done.errors}, done.folder, as_json)


@click.group()
def labels() -> None:
    """Corrected labels and operators' marks. They are kept in the home, beside the dataset."""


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
    from coach_pipeline.stages.project import Project

    home = Home()
    name = home.find_name(name)
    project = Project(home, name, {})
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
    from coach_pipeline.labelling.marks import added_by

    home = Home()
    stores = sorted(home.folder.glob("labels/[!.]*/"))
    rows = [
        {
            "dataset": each,
            "set": one.number,
            "added": f"{one.added.time:%Y-%m-%dT%H:%M:%SZ}",
            "user": added_by(one),
            "labelled_by": one.labelled_by,
            "marked_by": ", ".join(sorted({marking.by for marking in one.marks.values()})),
            "images": len(one.samples),
            "objects": sum(len(sample.annotations) for sample in one.samples),
            "state": "withdrawn" if one.withdrawn else "in use",
            "source": one.source,
        }
        for each in ([home.find_name(name)] if name else [path.name for path in stores])
        for one in home.labels(each).sets()
        if one.samples
    ]
    print_result(
        {"labels": rows}, table(rows, absent="-") if rows else "There are no corrections.", as_json
    )


@labels.command(cls=Command)
@click.argument("name")
@click.argument("number", metavar="SET", type=int)
@json_option
def withdraw(name: str, number: int, as_json: bool) -> None:
    """Stop training on a set of corrections. It stays on disk."""
    from coach_pipeline.home.layout import Home

    home = Home()
    name = home.find_name(name)
    withdrawn = home.labels(name).withdraw(number)
    text = f"Set {number} of {name} is withdrawn. The next training leaves it out."
    if copies := [str(each) for each in withdrawn if each != number]:
        text += f" So are its copies: {', '.join(copies)}."
    print_result({"ok": True, "number": number, "withdrawn": withdrawn}, text, as_json)


@labels.command("marks", cls=Command)
@click.argument("name", required=False)
@click.option("--all", "with_decided", is_flag=True, help="Those that no longer wait too.")
@json_option
def list_marks(name: str | None, with_decided: bool, as_json: bool) -> None:
    """List the operators' marks that wait for a decision, of every dataset or of NAME."""
    from coach_pipeline.cli.tables import table
    from coach_pipeline.home.layout import Home
    from coach_pipeline.labelling.marks import MarkReview

    home = Home()
    rows = []
    for each in [home.find_name(name)] if name else home.dataset_names():
        marks = MarkReview(home, each)
        for status in marks.statuses():
            if with_decided or status.state == "waiting":
                rows.append(_mark_row(each, status, marks.class_of(status.mark)))
    empty = "There are no marks." if with_decided else "No mark is waiting."
    print_result({"marks": rows}, table(rows, absent="-") if rows else empty, as_json)
    if any(row["state"] == "waiting" for row in rows):
        say("Decide with `coach sort NAME`, or: coach labels accept|reject NAME MARK...")


def _mark_row(dataset: str, status: "MarkStatus", class_name: str | None) -> dict[str, object]:
    mark = status.mark
    return {
        "dataset": dataset,
        "mark": mark.id,
        "verdict": mark.verdict,
        "class": class_name,
        "marked_by": mark.by,
        "marked": f"{mark.time:%Y-%m-%dT%H:%M:%SZ}" if mark.time else None,
        "state": status.state,
        "decided_by": status.decided_by,
        "set": status.set_number,
        "image": str(mark.image),
    }


@labels.command(cls=Command)
@click.argument("name")
@click.argument("ids", metavar="[MARK]...", nargs=-1)
@click.option("--all", "is_all", is_flag=True, help="Every waiting mark that has a class.")
@json_option
def accept(name: str, ids: Sequence[str], is_all: bool, as_json: bool) -> None:
    """Accept operators' marks, as one set of corrections."""
    name, marks = _open_marks(name, ids, is_all)
    if is_all:
        waiting = marks.waiting()
        # If none has a class, the error for the first says why.
        ids = [mark.id for mark in waiting if marks.class_of(mark)] or [waiting[0].id]
    added = marks.accept(ids)
    accepted = [marking.id for marking in added.marks.values()]
    text = (
        f"Accepted {len(accepted)} mark(s), as set {added.number} of {name}. The next training "
        "uses it, and `coach ui` starts that by itself."
    )
    print_result({"ok": True, "number": added.number, "marks": accepted}, text, as_json)
    if count := len(marks.waiting()):
        say(f"{count} more wait. See `coach labels marks {shlex.quote(name)}`.")


@labels.command(cls=Command)
@click.argument("name")
@click.argument("ids", metavar="[MARK]...", nargs=-1)
@click.option("--all", "is_all", is_flag=True, help="Every waiting mark.")
@json_option
def reject(name: str, ids: Sequence[str], is_all: bool, as_json: bool) -> None:
    """Reject operators' marks, so that they never become labels."""
    name, marks = _open_marks(name, ids, is_all)
    if is_all:
        ids = [mark.id for mark in marks.waiting()]
    rejected = [mark.id for mark in marks.reject(ids)]
    text = f"Rejected {len(rejected)} mark(s) of {name}."
    print_result({"ok": True, "marks": rejected}, text, as_json)


def _open_marks(name: str, ids: Sequence[str], is_all: bool) -> tuple[str, "MarkReview"]:
    """Check the choice of marks, and return the dataset's name and its marks."""
    from coach_pipeline.home.layout import Home
    from coach_pipeline.labelling.marks import MarkReview

    if bool(ids) == is_all:
        raise click.UsageError("Give either marks from `coach labels marks`, or --all.")
    home = Home()
    name = home.find_name(name)
    marks = MarkReview(home, name)
    if is_all and not marks.waiting():
        raise InputError(f"No mark of {name} is waiting. Nothing has changed.")
    return name, marks


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--prompt", "prompts", multiple=True, help="Find this with the untuned model.")
@click.option("--model-dir", type=Path, help="The model, in place of DIR's current one.")
@model_option
@click.option("--min-confidence", type=click.FloatRange(0, 1), help="Default: the model's own.")
@click.option("--out", type=Path, metavar="FILE", help="Default: in the home's prelabels/.")
@json_option
def prelabel(
    folder: Path,
    prompts: Sequence[str],
    model_dir: Path | None,
    model: str | None,
    min_confidence: float | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Label the images in DIR/unlabeled, as a COCO file to correct in CVAT or Label Studio.

    With --prompt or --model-dir, DIR may also be a plain folder of images.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.home.layout import Home
    from coach_pipeline.stages import prelabelling
    from coach_pipeline.stages.project import Project

    home = Home()
    say(home.create())
    if not folder.exists() and str(folder) in home.dataset_names():
        folder = home.source(str(folder))
    overrides = {"model": model} if model else {}
    if folder.is_file():
        project = Project(home, home.link(folder), overrides)
    else:
        project = Project(home, home.name_for(folder), overrides, folder)
    images = prelabelling.unlabelled_folder(project.folder)
    if not (images or prompts or model_dir):
        raise InputError(f"{folder} has no images in an unlabeled/ folder. Put new ones there.")
    with home.using(project.name), display() as project.emit:
        done = prelabelling.prelabel(
            project,
            images or project.folder,
            prompts=prompts,
            model_dir=model_dir,
            min_confidence=min_confidence,
            out=out,
        )
    for error in done.errors:
        say(f"Error: {error}")
    say(f"Model-labelled {done.objects} objects in {done.images} images, least confident first.")
    counts = {"images": done.images, "objects": done.objects, "errors": done.errors}
    print_result({"ok": not done.errors, "out": done.path, **counts}, done.path, as_json)
    if done.errors:
        raise SystemExit(1)
