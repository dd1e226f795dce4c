"""The acceptance test as a page to print and sign, and as text."""

from datetime import datetime
from pathlib import Path

from coach_pipeline.acceptance.rates import Rate
from coach_pipeline.acceptance.study import Study
from coach_pipeline.accounts import user_name
from coach_pipeline.reporting.page import jpeg_uri
from coach_pipeline.reporting.summary import NOT_KNOWN
from coach_runtime.images.drawing import shrunk
from coach_runtime.models.image_model import ImageModel
from coach_runtime.station.style.templates import templates_in
from coach_runtime.storage import json_sha256

_MAX_PICTURES, _PICTURE_SIDE = 60, 480


def as_html(study: Study, model: ImageModel, name: str, folder: Path) -> str:
    wrong = [part.wrong_trials[0] for part in study.parts if part.wrong_trials]
    pictures = []
    for trial in wrong[:_MAX_PICTURES]:
        small, _ = shrunk(model.reader.opener(trial.sample)(), _PICTURE_SIDE)
        pictures.append((trial, jpeg_uri(trial.result.draw(small))))
    samples = [trial.sample for part in study.parts for trial in part.trials]
    facts = {
        "Model": f"{name}, version {model.version}" if model.version else name,
        "Model's hash": model.sha256,
        "Trained as": f"{model.folder.manifest.recipe}, in run {model.folder.run}",
        "Ran": f"in {model.precision}, on {model.provider}",
        "Thresholds": dict(model.operating_point.thresholds),
        "Rules": model.folder.manifest.fields.get("rules") or "None",
        "Images": f"{len(samples):,} in {folder.resolve()}",
        "Images' hash": json_sha256(sorted((one.file_name, one.sha256) for one in samples)),
        "Tested": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, by {user_name()}",
    }
    template = templates_in(Path(__file__).parent).get_template("report.html")
    return template.render(
        study=study,
        name=name,
        facts=facts,
        pictures=pictures,
        wrong=wrong,
        confirmation=confirmation,
    )


def as_text(study: Study) -> str:
    lines = ["Not passed." if study.reasons else "Passed.", *study.reasons, ""]
    for name, rate in study.rates.items():
        found = NOT_KNOWN
        if rate.parts:
            share = f"{rate.value:.1%}, and at most {rate.upper_bound:.1%} with 95% confidence"
            found = f"{rate.count:,} of {rate.parts:,} parts: {share}. {confirmation(rate)}"
        lines.append(f"{name:<15}{found}")
    lines.append(f"{'Right':<15}{study.effectiveness:.1%} of {len(study.parts):,} parts")
    same = study.repeatability
    found = f"{same['count']:,} of {same['parts']:,} parts got one verdict in every trial"
    lines.append(f"{'Repeatability':<15}{found if same['parts'] else NOT_KNOWN}")
    return "\n".join(lines)


def confirmation(rate: Rate) -> str:
    goal = f"{100 * rate.goal:g}%"
    if rate.more_parts is None:
        return f"No number of parts can confirm {goal}."
    if not rate.more_parts:
        return f"That confirms {goal}."
    return f"To confirm {goal}, it must judge {rate.more_parts:,} more rightly."
