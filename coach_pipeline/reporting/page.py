"""Fills the report's templates. Every value is escaped."""

import base64
import html
import io
import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markupsafe import Markup
from PIL import Image

from coach_pipeline.reporting.conclusion import Conclusion
from coach_pipeline.reporting.summary import Summary, Value, show, title_of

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
    lineage: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sections:
    """A task's own part of the report: a template that extends page.html, and its values."""

    template: Path
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Card:
    claim: str
    file: str
    pictures: Sequence[str] = ()  # As data URIs: the part, then perhaps a close-up or a plain copy.


@dataclass(frozen=True)
class Gallery:
    title: str
    note: str
    cards: Sequence[Card]
    mistake: str = ""  # `escapes` or `false_rejects`, for a gallery of those.


def render(
    background: Background,
    conclusion: Conclusion,
    scores: Summary,
    sections: Sections | None,
    mistakes: Sequence[Gallery] = (),
) -> str:
    import jinja2

    sections = sections or Sections(_TEMPLATES / "page.html", {})
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([sections.template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"show": show, "data_uri": data_uri, "title_of": title_of}
    environment.filters["prose"] = _with_code_tags
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.get_template(sections.template.name)
    frame = {"about": background, "verdict": conclusion, "scores": scores, "mistakes": mistakes}
    return template.render(frame, **sections.values)


def _with_code_tags(text: str) -> Markup:
    """Escape a message, and set what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)))


def with_status(page: str, status: str) -> str:
    """Return the page with another sentence on whether the model went live."""
    paragraph = f'<p id="status">{_with_code_tags(status)}</p>'
    return re.sub(r'(?s)<p id="status">.*?</p>', lambda _: paragraph, page, count=1)


def with_banner(page: str, warning: str) -> str:
    """Return the page with a warning above all else. An empty one takes it away again."""
    banner = f'<p id="banner" class="verdict bad">{html.escape(warning)}</p>' if warning else ""
    earlier = r'(?s)<body>(<p id="banner".*?</p>)?'
    return re.sub(earlier, lambda _: f"<body>{banner}", page, count=1)


def data_uri(picture: Path) -> str:
    return as_data_uri(picture.read_bytes(), mimetypes.guess_type(picture)[0])


def jpeg_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=72)
    return as_data_uri(content.getvalue(), "image/jpeg")


def as_data_uri(content: bytes, kind: str | None) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
