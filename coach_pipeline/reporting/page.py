"""Fills the report's templates. Every value is escaped."""

import base64
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from coach_pipeline.reporting.summary import Summary, Value, show

TEMPLATES = Path(__file__).with_name("templates")


def as_data_uri(content: bytes, kind: str | None) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def data_uri(picture: Path) -> str:
    return as_data_uri(picture.read_bytes(), mimetypes.guess_type(picture)[0])


@dataclass(frozen=True)
class Background:
    """What a report says beside the scores."""

    title: str
    split: str = "valid"
    chose_the_model: bool = True  # Whether this split picked the epoch and the thresholds.
    curves: Path | None = None
    speed: Mapping[str, Value] = field(default_factory=dict)
    lineage: Mapping[str, Value] = field(default_factory=dict)


def render(template: Path, background: Background, scores: Summary, **more: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"show": show, "data_uri": data_uri}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(template.name).render(about=background, scores=scores, **more)


def render_scores(background: Background, scores: Summary) -> str:
    """For any recipe."""
    return render(TEMPLATES / "page.html", background, scores)
