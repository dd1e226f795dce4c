"""`report.html`: a run's scores, curves and pictures in one file that opens offline."""

import base64
import mimetypes
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from coach_pipeline.contract.summary import Summary, Value, show

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #ddd }
td + td { overflow-wrap: anywhere }
img { max-width: 100% }
.gallery { display: grid; gap: .5rem; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)) }
"""


def data_uri(picture: Path) -> str:
    kind = mimetypes.guess_type(picture)[0]
    return f"data:{kind};base64,{base64.b64encode(picture.read_bytes()).decode()}"


def render_report(
    title: str,
    scores: Summary,
    curves: Path,
    previews: Sequence[Path],
    lineage: Mapping[str, Value],
) -> str:
    gallery = "".join(f'<img alt="A validation image" src="{data_uri(p)}">' for p in previews)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        "<p>Scores of the exported ONNX model on the validation split. That split also chose the "
        "best epoch, so expect new images to score a little lower.</p>",
        *(_table(rows) for rows in ([scores.values], *scores.tables.values()) if rows),
        f'<h2>Training</h2><img alt="Loss and validation curves" src="{data_uri(curves)}">',
    ]
    if previews:
        parts += [
            "<h2>Predictions</h2>",
            "<p>Thin white boxes are labels; coloured ones are predictions.</p>",
            f'<div class="gallery">{gallery}</div>',
        ]
    rows: list[dict[str, Value]] = [
        {"name": name, "value": value} for name, value in lineage.items()
    ]
    return "\n".join([*parts, "<h2>How it was made</h2>", _table(rows), "</html>\n"])


def _table(rows: Sequence[Mapping[str, Value]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in rows[0])
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(show(value))}</td>' for value in row.values())}</tr>"
        for row in rows
    )
    return f"<table><tr>{head}</tr>{body}</table>"
