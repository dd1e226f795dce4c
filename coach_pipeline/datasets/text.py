"""Turns a user's files into text and XML. An encoding is never guessed."""

import json
import unicodedata
from typing import Any

from lxml import etree
from lxml.etree import _Element

Element = _Element

_ENCODING_ERRORS = ("ERR_INVALID_ENCODING", "ERR_UNSUPPORTED_ENCODING")


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode any UTF, with a BOM or without, or raise UnicodeError."""
    # No code page is tried: a few class names are too little to tell one from another.
    return content.decode(json.detect_encoding(content), errors)


def class_name(value: Any) -> str:
    """Return a name in its one spelling, or raise ValueError."""
    name = str(value).strip() if type(value) in (str, int, float) else ""
    if not name:
        raise ValueError(f"{value!r:.40} is not a class's name")
    return unicodedata.normalize("NFC", storable(name))


def storable(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{text!a:.80} is not whole Unicode text") from None
    return text


def parse_xml(content: bytes) -> Element:
    """Parse XML in the encoding that it declares, or raise UnicodeError or ValueError."""
    # What scripts, DOS and .NET's StringWriter add, and XML forbids.
    content = content.lstrip().removesuffix(b"\x1a").replace(b' encoding="utf-16"', b"", 1)
    parser = etree.XMLParser(remove_comments=True, remove_pis=True, huge_tree=True)
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        is_encoding = any(entry.type_name in _ENCODING_ERRORS for entry in parser.error_log)
        raise (UnicodeError if is_encoding else ValueError)(error.msg) from None
    dtd = root.getroottree().docinfo.internalDTD
    if dtd and dtd.entities():
        raise ValueError("it declares entities, which coach never expands")
    return root


def text_at(element: Element, path: str) -> str:
    """Return the text at a path such as `size/width`, in any namespace."""
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()
