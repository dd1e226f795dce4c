"""What the numbers on a YOLO line mean. One line seldom tells, so all of a dataset's are asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coach_pipeline.datasets.formats.parts import Box

Line = Sequence[float]  # The numbers after the class.
_NEARLY_ALL = 0.9
_MAX_SHARE = 1.5  # A coordinate may lie a little outside its image.
_KEYPOINT_SLACK = 0.02


class Ambiguous(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Columns:
    """What follows a box or a polygon."""

    keypoints: bool = False
    track: bool = False
    confidence: bool = False  # After a polygon.

    def __str__(self) -> str:
        found = {
            "keypoints": self.keypoints,
            "a confidence": self.confidence,
            "a track id": self.track,
        }
        return " and ".join(name for name, is_there in found.items() if is_there)

    def shape(self, line: Line) -> tuple[Box | None, list[float] | None]:
        """A box or a polygon. Raises ValueError."""
        if len(line) > 5 and self.track:
            line = line[:-1]
        # A fifth number is a confidence, or a track's id.
        if len(line) in (4, 5) or (self.keypoints and len(line) > 4):
            x, y, width, height = line[:4]
            return (x - width / 2, y - height / 2, width, height), None
        if len(line) % 2 and self.confidence and 0 <= line[-1] <= 1:
            line = line[:-1]
        if len(line) >= 6 and len(line) % 2 == 0:
            return None, list(line)
        raise ValueError("this is neither `class x y width height` nor a class and a polygon")


def find_columns(files: Sequence[Sequence[Line]], has_keypoints: bool) -> Columns:
    """Raises Ambiguous."""
    lines = [line for file in files for line in file if len(line) >= 4]
    if sum(max(line[:4]) > _MAX_SHARE for line in lines) > len(lines) / 2:
        raise Ambiguous(
            "boxes-look-like-pixels",
            "The numbers look like pixels or percentages. YOLO's are shares of the image's width "
            "and height, from 0 to 1, and start with the box's centre. Divide them.",
        )
    _refuse_corners([line for line in lines if len(line) in (4, 5)])
    fifths = [line[4] for line in lines if len(line) == 5]
    if not (has_keypoints or all(0 <= v <= 1 or (v > 0 and v.is_integer()) for v in fifths)):
        raise Ambiguous(
            "ambiguous-lines",
            "The number after each box is neither a confidence nor a track id, and may be the "
            "angle of an oriented box. Write such a box as its four corners.",
        )
    long = [line for line in lines if len(line) > 5]
    if has_keypoints or not long:
        return Columns(keypoints=has_keypoints)
    if _has_visibility(long):
        return Columns(keypoints=True)
    ends = [line[-1] for line in long]
    may_be_polygons = len(long) < len(lines) / 2 or any(len(line) > 6 for line in long)
    has_ids = any(end > _MAX_SHARE and end.is_integer() for end in ends)
    track = all(end.is_integer() for end in ends) and (has_ids or not may_be_polygons)
    long = [line[:-1] for line in long] if track else long
    if not (long := [line for line in long if len(line) > 5]):
        return Columns(track=track)
    _refuse_keypoints(long)
    # One odd line among even ones has lost a number.
    by_file = ([len(line) % 2 != track for line in file if len(line) > 5 + track] for file in files)
    odd = [each for each in by_file if any(each)]
    return Columns(track=track, confidence=all(map(all, odd)) and sum(map(len, odd)) > 1)


def _has_visibility(lines: Sequence[Line]) -> bool:
    """Whether each is a box, then the same number of x, y and a flag of 0, 1 or 2."""
    if len({len(line) for line in lines}) > 1 or (len(lines[0]) - 4) % 3:
        return False
    flags = {flag for line in lines for flag in line[6::3]}
    return flags <= {0, 1, 2} and (2 in flags or all(_holds_its_points(line, 3) for line in lines))


def _holds_its_points(line: Line, step: int) -> bool:
    """Whether the first four are a box in the image, with the others inside it or at (0, 0)."""
    x, y, width, height = line[:4]
    reach = width / 2 + _KEYPOINT_SLACK, height / 2 + _KEYPOINT_SLACK
    points = [p for p in zip(line[4::step], line[5::step], strict=False) if any(p)]
    is_in_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _KEYPOINT_SLACK
    return is_in_image and all(abs(p - x) <= reach[0] and abs(q - y) <= reach[1] for p, q in points)


def _refuse_keypoints(lines: Sequence[Line]) -> None:
    length, count = Counter(map(len, lines)).most_common(1)[0]
    if count < len(lines):
        return
    for step in (step for step in (2, 3) if (length - 4) % step <= 1):
        # A small polygon's second corner, taken for a size, gives a box that holds all of it too.
        fits = [line for line in lines if _holds_its_points(line, step)]
        is_polygon = step == 2 and all(map(_is_compact, fits))
        if len(fits) >= _NEARLY_ALL * len(lines) and not is_polygon:
            raise Ambiguous(
                "ambiguous-lines",
                "The lines look like a box and its keypoints, but could be polygons. If they are "
                "poses, add `kpt_shape` to data.yaml, such as `kpt_shape: [17, 3]`.",
            )


def _is_compact(line: Line) -> bool:
    """Whether the second pair lies as near to the first as the other points do, in a polygon."""
    x, y, *rest = line[: len(line) // 2 * 2]
    distances = [abs(p - x) + abs(q - y) for p, q in zip(rest[::2], rest[1::2], strict=True)]
    return distances[0] <= 1.5 * max(distances[1:])


def _refuse_corners(boxes: Sequence[Line]) -> None:
    in_order = sum(x < width <= 1 and y < height <= 1 for x, y, width, height, *_ in boxes)
    outside = sum(
        x < 0.4 * w or x > 1 - 0.4 * w or y < 0.4 * h or y > 1 - 0.4 * h for x, y, w, h, *_ in boxes
    )
    if in_order >= _NEARLY_ALL * len(boxes) and outside >= max(len(boxes) / 10, 2):
        raise Ambiguous(
            "boxes-look-like-corners",
            "The boxes look like two corners. Write each as its centre, its width and its height.",
        )
