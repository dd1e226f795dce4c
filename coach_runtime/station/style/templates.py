"""Templates for printable reports, which escape every value and have the page's style."""

from functools import cache
from pathlib import Path

import jinja2


@cache
def templates_in(folder: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([folder, Path(__file__).parent])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = lambda share: "-" if share is None else f"{share:.1%}"
    environment.filters["count"] = "{:,}".format
    return environment
