"""`coach trace`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD


@click.command(cls=Command)
@click.argument("part", metavar="PART_ID_OR_IMAGE")
@click.option(
    "--log", "logs", type=Path, metavar="DIR", multiple=True, help="Default: all in the home."
)
@json_option
def trace(part: str, logs: Sequence[Path], as_json: bool) -> None:
    """Say which model judged a part, from which data and settings, and who put it live."""
    from coach_pipeline.cli.tables import printable
    from coach_pipeline.home import tracing
    from coach_pipeline.home.layout import Home

    found = tracing.trace(Home(), part, logs)
    blocks = (
        "\n".join(f"{title:<10}{printable(text)}" for title, text in _lines(one)) for one in found
    )
    print_result({"ok": True, "inspections": found}, "\n\n".join(blocks), as_json)


def _lines(part: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Part", f"{part['part_id'] or '(no id)'}, at {part['time']}"
    if "views" in part:
        yield "Job", f"{part['job']}, lot {part['lot']}" if part["lot"] else str(part["job"])
    yield "Verdict", f"{part['verdict']}. {part['reason']}"
    if part.get("acknowledged"):
        yield "PLC", f"Acknowledged at {part['acknowledged']}"
    for view in part.get("views", ()):
        yield "View", f"{view['view']}: {view['verdict']}. {view['reason']}"
        yield from _origin(view)
    if part["model"] and not part.get("views"):
        yield from _origin(part)


def _origin(part: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield what was found in a part or in one view of it, and by which model."""
    model = part["model"]
    data = part["data"]
    switch = part["put_live"]
    for number, line in enumerate(_findings(part["result"] or {})):
        yield "" if number else "Found", line
    yield "Image", f"{part['image'] or 'Not kept'}, SHA-256 {part['image_sha256']}"
    version = f"version {part['model_version']} of " if part["model_version"] else ""
    name = data["dataset"] if data else model["name"]
    yield "Model", f"{version}{name}: {model['recipe']}, run {model['run']}, {model['sha256']}"
    yield "Data", f"fingerprint {model['lineage'].get('dataset_fingerprint')}"
    if data and data["file"]:
        counts = ", ".join(f"{count:,} in {split}" for split, count in data["images"].items())
        yield "", f"Images: {counts}. Their hashes and labels are in {data['file']}"
    names = "thresholds", UNKNOWN_THRESHOLD, "rules"
    settings = {name: model[name] for name in names if model.get(name) is not None}
    yield "Settings", json.dumps(settings)
    yield "", json.dumps(model["lineage"].get("params"))
    if not switch:
        yield "Put live", "Not known: this home's registry does not have that version."
        return
    user = switch["user"] or "an unrecorded user"
    why = f": {switch['reason']}" if switch["reason"] else ""
    yield "Put live", f"{switch['action']} by {user} at {switch['time']}{why}"
    if switch["pinned_from"]:
        yield "", f"It is version {switch['pinned_from']}, with a threshold pinned by hand."
    if switch["gate_faults"]:
        yield "", f"The gate would have refused it: {' '.join(switch['gate_faults'])}"


def _findings(result: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each box, or one for the classes' probabilities."""
    for one in (*result.get("regions", ()), *result.get("detections", ())):
        left, top, right, bottom = map(round, one["box"])
        place = f"x {left} to {right}, y {top} to {bottom}"
        yield f"{one['label']} {one['score']:.2f} at {place}, area {one['area']:,} pixels"
    ranked = sorted(result.get("probabilities", {}).items(), key=lambda pair: -pair[1])
    if ranked:
        yield ", ".join(f"{name} {probability:.1%}" for name, probability in ranked)
    if result.get("omitted"):
        yield f"and {result['omitted']:,} more with lower scores, which the log has no room for"
