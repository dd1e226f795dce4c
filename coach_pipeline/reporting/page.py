"""Fills the report's templates. Every value is escaped."""

import base64
import html
import io
import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from coach_pipeline.reporting.summary import Summary, Value, show

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Background:
    """What a report says beside the scores."""

    title: str
    split: str = "valid"
    chose_the_model: bool = True  # Whether this split picked the epoch and the thresholds.
    status: str = ""  # Whether the model is live.
    curves: Path | None = None
    speed: Mapping[str, Value] = field(default_factory=dict)
    lineage: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Sections:
    """A task's own part of the report: a template that extends page.html, and its values."""

    template: Path
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Conclusion:
    tone: Literal["good", "unsure", "bad"]
    sentences: Sequence[str]  # The first is the headline.


def render(
    background: Background, verdict: Conclusion, scores: Summary, sections: Sections | None
) -> str:
    import jinja2

    sections = sections or Sections(_TEMPLATES / "page.html", {})
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([sections.template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"show": show, "data_uri": data_uri}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.get_template(sections.template.name)
    return template.render(about=background, verdict=verdict, scores=scores, **sections.values)


def with_status(page: str, status: str) -> str:
    """Return the page with another sentence on whether the model went live."""
    paragraph = f'<p id="status">{html.escape(status)}</p>'
    return re.sub(r'<p id="status">[^<]*</p>', lambda _: paragraph, page, count=1)


def data_uri(picture: Path) -> str:
    return as_data_uri(picture.read_bytes(), mimetypes.guess_type(picture)[0])


def jpeg_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=72)
    return as_data_uri(content.getvalue(), "image/jpeg")


def as_data_uri(content: bytes, kind: str | None) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
