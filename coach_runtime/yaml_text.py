"""YAML as people write it by hand: every value is text, and nothing in it is run or expanded."""

from collections.abc import Iterable
from typing import Any

import yaml

_PLAIN_TAGS = ("!", "str", "int", "float", "bool", "null", "seq", "map", "python/tuple")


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


def line_of(content: bytes, keys: Iterable[str]) -> int:
    """Return the line that those keys lead to, or that of the last of them that is there."""
    node = yaml.compose(content, _Loader)
    line = 0
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            found = [pair for pair in node.value if pair[0].value == key]
        elif isinstance(node, yaml.SequenceNode):
            found = [(item, item) for place, item in enumerate(node.value) if str(place) == key]
        else:
            found = []
        if not found:
            break
        line, node = found[0][0].start_mark.line, found[0][1]
    return line + 1
