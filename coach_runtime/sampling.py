"""Takes an even sample of a sequence."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return at most so many items, evenly spaced."""
    count = min(len(items), most)
    return [items[n * len(items) // count] for n in range(count)]
