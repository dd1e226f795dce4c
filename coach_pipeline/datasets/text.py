"""Turns a user's files into text, XML and YAML. An encoding is never guessed."""

import json
import unicodedata
from typing import Any

import yaml
from lxml import etree
from lxml.etree import _Element

Element = _Element

_ENCODING_ERRORS = ("ERR_INVALID_ENCODING", "ERR_UNSUPPORTED_ENCODING")
_PLAIN_TAGS = ("!", "str", "int", "float", "bool", "null", "seq", "map", "python/tuple")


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


class _Loader(yaml.BaseLoader):
    """YAML's guesses would make a class named `no` false and `010` eight. No tag is ever run."""

    def construct_scalar(self, node: yaml.Node) -> Any:
        text = super().construct_scalar(node)  # type: ignore[arg-type]
        is_quoted = getattr(node, "style", None)
        return None if text in ("", "~", "null") and not is_quoted else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = self.construct_scalar(key)
            if name in mapping:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is set twice", problem_mark=key.start_mark
                )
            mapping[name] = self.construct_object(value)
        return mapping

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        tag = getattr(event, "tag", None)
        if isinstance(event, yaml.AliasEvent):  # A few of them can expand to gigabytes.
            problem = "aliases are not supported"
        elif tag and tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            problem = f"the tag {tag} is not supported"
        else:
            return super().compose_node(parent, index)
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def parse_yaml(content: bytes | str) -> Any:
    """Parse YAML, or raise ValueError with the line, the cause and the fix."""
    try:
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise ValueError(
            f"{where}{problem}. Write `key: value` lines in UTF-8, indented with spaces."
        ) from error
