"""XML, as labelling tools write it."""

import json
import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from coach_pipeline.datasets.index.tree import Tree

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def read_xml(tree: Tree, file: str, max_megabytes: int) -> Element | None:
    """Raises ValueError. It is decoded first, so that what is searched is what is parsed."""
    if (content := tree.read_bytes(file, max_megabytes)) is None:
        return None
    encoding: str = json.detect_encoding(content)
    if encoding == "utf-8" and (declared := _DECLARED_ENCODING.match(content)):
        encoding = declared[1].decode()
        encoding = "utf-8" if encoding.lower().startswith("utf") else encoding
    try:
        text = content.decode(encoding)
    except (UnicodeError, LookupError):
        message = f"It is not text in {encoding.upper():.40}, as it should be. Save it as UTF-8."
        tree.error("unreadable-annotations", file, message)
        return None
    if "<!ENTITY" in text:
        raise ValueError("it declares entities, which coach never expands")
    try:
        return ElementTree.fromstring(text.strip().rstrip("\x1a"))
    except ElementTree.ParseError as error:
        raise ValueError(error) from None


def text_at(element: Element, path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()
