"""Makes a validation split for a dataset that has none."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from coach_pipeline.contract.labels import Sample
from coach_pipeline.datasets.checks.leaks import source_of
from coach_pipeline.datasets.checks.similarity import PerceptualHashes, find_near_duplicates
from coach_pipeline.datasets.options import DatasetOptions

_MAX_GROUP = 0.25  # Of the dataset.


def choose_valid(
    samples: Sequence[Sample], hashes: PerceptualHashes, options: DatasetOptions
) -> tuple[set[int], bool]:
    """The rows to hold out, and whether look-alikes could be kept together.

    Each group draws a draw from its own content, so new images move no other. Only where chance
    gives a class far from its share are the nearest draws moved across.
    """
    groups = _groups(samples, hashes)
    # Under a fixed camera, every picture is like the next.
    if not (kept_together := max(map(len, groups)) <= max(_MAX_GROUP * len(samples), 3)):
        groups = _groups(samples, hashes[:0])
    classes = [{a.label for row in group for a in samples[row].annotations} for group in groups]
    draws = [_draw([samples[row] for row in group], options.split_seed) for group in groups]
    having: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(groups)), key=draws.__getitem__):
        for label in classes[number] or [-1]:  # Background counts as a class.
            having[label].append(number)

    share = options.valid_share
    held = {number for number, draw in enumerate(draws) if draw < share}
    settled: set[int] = set()
    for _, members in sorted(having.items(), key=lambda item: (len(item[1]), item[0])):
        total, count = len(members), len(held.intersection(members))
        least = min(math.ceil(total * share / 2), total - 1)
        most = max(math.floor(total * share * 1.5), least)
        free = [number for number in members if number not in settled]
        held.update([n for n in free if n not in held][: max(least - count, 0)])
        held.difference_update([n for n in reversed(free) if n in held][: max(count - most, 0)])
        # A rarer class keeps the least that it needs on each side.
        settled.update([n for n in members if n in held][:least])
        settled.update([n for n in members if n not in held][-1:])
    return {row for number in held for row in groups[number]}, kept_together


def _draw(group: Sequence[Sample], seed: int) -> float:
    key = min(source_of(sample) or sample.sha256 for sample in group)
    return int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8]) / 2**64


def _groups(samples: Sequence[Sample], hashes: PerceptualHashes) -> list[list[int]]:
    """Copies, Roboflow's augmentations of one picture, and look-alikes."""
    leaders = list(range(len(samples)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    first: dict[str, int] = {}
    sources = Counter(map(source_of, samples))
    for row, sample in enumerate(samples):
        source = source_of(sample)
        # More than Roboflow ever makes of one picture: these were merely named alike.
        for key in (sample.sha256, *([source] if source and sources[source] <= 50 else [])):
            leaders[leader(row)] = leader(first.setdefault(key, row))
    for row, other, _ in find_near_duplicates(hashes, hashes):
        leaders[leader(row)] = leader(other)
    groups = defaultdict(list)
    for row in range(len(samples)):
        groups[leader(row)].append(row)
    return list(groups.values())
