"""The examples in the README and docs/."""

import re
from dataclasses import dataclass

from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# In the order in which a reader meets them, since each may use what an earlier one made.
ON_IMAGES = [
    "text-prompts",
    "report",
    "drift",
    "library",
    "production",
    "verdicts",
    "operating",
    "configuration",
]
ON_PUZZLES = ["trm", "loop"]


@dataclass
class Example:
    page: str
    language: str
    text: str
    excuse: str


def examples(pages=PAGES):
    block = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
    return [
        Example(page.stem, language, text, excuse)
        for page in pages
        for excuse, language, text in block.findall(page.read_text())
    ]


def runnable(page, pages=PAGES):
    found = examples(pages)
    return [e for e in found if e.page == page and e.language in ("sh", "python") and not e.excuse]
