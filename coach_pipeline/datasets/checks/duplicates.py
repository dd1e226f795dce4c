"""Finds copies and look-alikes, and makes a validation split that keeps them together."""

import base64
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.contract.labels import Sample

PerceptualHashes = NDArray[np.int8]  # (images, 16, 16): each picture's coarsest frequencies.

MIN_SIMILARITY = 0.95
_ROBOFLOW_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-zA-Z]{20,}\.\w+$")
_PERHAPS_THE_SAME = 0.98
_UNLIKE, _MAX_TWINS, _COMPARED = 0.7, 3, 500
_MAX_GROUP = 0.25  # Of the dataset.
_SIDE, _KEPT, _IN_KEY = 32, 16, 8
_MAX_DIFFERING_BITS, _NEIGHBOURS, _BLOCK = 12, 2, 20_000
_PAIRS_AT_ONCE = 10**7
_ORDERS = np.arange(_KEPT)
_COSINES = np.cos(np.pi * _ORDERS[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
# Detail is weaker the finer it is. Unweighted, any two pictures with the same lighting would match.
_WEIGHTS = np.hypot(_ORDERS[:, None], _ORDERS).astype(np.float32)
_MIRROR = np.where(_ORDERS % 2, -1, 1).astype(np.int8)


def perceptual_hash(image: Image.Image) -> str:
    """Return the hash in base64, as it is stored."""
    grey = np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32)
    spectrum = _COSINES @ (grey - grey.mean()) @ _COSINES.T * _WEIGHTS
    levels = (spectrum * (127 / max(abs(spectrum).max(), 1))).round().astype(np.int8)
    return base64.b64encode(levels.tobytes()).decode()


def stack(hashes: list[str]) -> PerceptualHashes:
    return np.frombuffer(b"".join(map(base64.b64decode, hashes)), np.int8).reshape(-1, _KEPT, _KEPT)


def find_near_duplicates(
    wanted: PerceptualHashes, among: PerceptualHashes
) -> Iterator[tuple[int, int, float]]:
    """Yield rows of each, and their similarity. A picture with many twins gets only a few.

    Alike pictures share most bits of a 64-bit key. Sorted by that key, from one of eight starting
    bits, they lie side by side (Charikar, STOC 2002), so only neighbours are compared.
    """
    if not (len(wanted) and len(among)):
        return
    keys = _keys(among)
    tables = []
    for bits in range(0, 64, 8):
        order = _rotated(keys, bits).argsort(kind="stable")
        tables.append((bits, order, _rotated(keys, bits)[order]))
    for turned in _orientations(wanted):
        ours = _keys(turned)
        pairs = []
        for bits, order, table in tables:
            places = table.searchsorted(_rotated(ours, bits))
            for step in range(-_NEIGHBOURS, _NEIGHBOURS):
                others = order[(places + step).clip(0, len(order) - 1)]
                (rows,) = (np.bitwise_count(ours ^ keys[others]) <= _MAX_DIFFERING_BITS).nonzero()
                pairs.append(rows * len(among) + others[rows])
        candidates = np.unique(np.concatenate(pairs))
        for start in range(0, len(candidates), _BLOCK):
            rows, others = np.divmod(candidates[start : start + _BLOCK], len(among))
            similarity = _similarity(turned[rows], among[others])
            alike = similarity >= MIN_SIMILARITY
            yield from zip(*(a[alike].tolist() for a in (rows, others, similarity)), strict=True)


def resembling(hashes: PerceptualHashes, wanted: PerceptualHashes, least: float) -> list[int]:
    """Return every row that is that similar to any of `wanted`, by comparing all pairs."""
    if not len(wanted):
        return []
    ours = _unit_vectors(hashes)
    theirs = _unit_vectors(np.unique(wanted, axis=0))
    rows = []
    step = max(_PAIRS_AT_ONCE // len(theirs), 1)
    for start in range(0, len(ours), step):
        best = (ours[start : start + step] @ theirs.T).max(axis=1)
        rows += (start + np.flatnonzero(best >= least)).tolist()
    return rows


def alike_to(one: PerceptualHashes, hashes: PerceptualHashes) -> NDArray[np.bool_]:
    """Tell for each row whether it is a near-duplicate of the one picture."""
    turned = _unit_vectors(np.concatenate(list(_orientations(one))))
    return np.asarray((_unit_vectors(hashes) @ turned.T).max(axis=1) >= MIN_SIMILARITY)


def source_of(sample: Sample) -> str | None:
    """Return the picture that Roboflow made this augmented copy from, by its name."""
    match = _ROBOFLOW_NAME.search(sample.file_name) if ".rf." in sample.file_name else None
    return match[1] if match else None


@dataclass
class Leaks:
    """From a held-out row to train's."""

    same: dict[int, list[int]] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)  # Surely of one part or scene.
    alike: dict[int, int] = field(default_factory=dict)  # The most alike first. See `same_part`.


def find_leaks(
    train: Sequence[Sample], held_out: Sequence[Sample], hashes: Mapping[str, str]
) -> Leaks:
    """Find what a model would be both trained and scored on. `hashes` are by SHA-256."""
    leaks = Leaks()
    ours, theirs = (stack([hashes[s.sha256] for s in some]) for some in (held_out, train))
    by_source = {source_of(sample): row for row, sample in enumerate(train)}
    nearest: dict[int, tuple[float, int]] = {}
    for row, other, similarity in find_near_duplicates(ours, theirs):
        nearest[row] = max(nearest.get(row, (0, 0)), (similarity, other))

    # That search gives only a few of a picture's look-alikes, and any of the others may be a copy.
    exact = {one.tobytes() for one in theirs}
    suspects = [
        row
        for row, one in enumerate(ours)
        if one.tobytes() in exact or nearest.get(row, (0, 0))[0] >= _PERHAPS_THE_SAME
    ]
    by_pixels = defaultdict(list)
    for other in resembling(theirs, ours[suspects], _PERHAPS_THE_SAME):
        by_pixels[pixels_sha256(train[other])].append(other)
    for row in suspects:
        if by_pixels and (copies := by_pixels.get(pixels_sha256(held_out[row]))):
            leaks.same[row] = copies

    for row, sample in enumerate(held_out):
        if row not in leaks.same and (source := source_of(sample)) and source in by_source:
            leaks.twins[row] = by_source[source]
    others = _unit_vectors(theirs[:: len(theirs) // _COMPARED + 1])
    for row in sorted(nearest, key=nearest.__getitem__, reverse=True):
        if row not in leaks.same and row not in leaks.twins:
            kind = leaks.twins if _stands_out(ours[row : row + 1], others) else leaks.alike
            kind[row] = nearest[row][1]
    return leaks


def _stands_out(one: PerceptualHashes, others: NDArray[np.float32]) -> bool:
    """Tell whether all but a few pictures are plainly unlike this one, so a likeness means much."""
    turned = _unit_vectors(np.concatenate(list(_orientations(one))))
    similarities = np.sort((others @ turned.T).max(axis=1))[::-1]
    return len(similarities) > _MAX_TWINS and bool(similarities[_MAX_TWINS] < _UNLIKE)


def pixels_sha256(sample: Sample) -> tuple[int, bytes]:
    """Hash the pixels, which last through a change of format, or of metadata."""
    return sample.width, hashlib.sha256(sample.open().tobytes()).digest()


def choose_valid(
    samples: Sequence[Sample], hashes: PerceptualHashes, share: float, seed: int
) -> tuple[set[int], bool]:
    """Return the rows to hold out, and whether look-alikes could be kept together.

    Each group draws a number from its own content, so new images move no other. Only where chance
    gives a class far from its share are the nearest draws moved across.
    """
    groups = _groups(samples, hashes)
    kept_together = max(map(len, groups)) <= max(_MAX_GROUP * len(samples), 3)
    if not kept_together:  # Under a fixed camera, every picture is like the next.
        groups = _groups(samples, hashes[:0])
    classes = [{a.label for row in group for a in samples[row].annotations} for group in groups]
    draws = [_draw([samples[row] for row in group], seed) for group in groups]
    having: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(groups)), key=draws.__getitem__):
        for label in classes[number] or [-1]:  # Background counts as a class.
            having[label].append(number)

    held = {number for number, draw in enumerate(draws) if draw < share}
    settled: set[int] = set()
    for _, members in sorted(having.items(), key=lambda item: (len(item[1]), item[0])):
        total = len(members)
        count = len(held.intersection(members))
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
    """Group copies, Roboflow's augmentations of one picture, and look-alikes."""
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


def _orientations(hashes: PerceptualHashes) -> Iterator[PerceptualHashes]:
    for turned in (hashes, hashes.transpose(0, 2, 1)):
        for mirrored in (turned, turned * _MIRROR):
            yield from (mirrored, mirrored * _MIRROR[:, None])


def _keys(hashes: PerceptualHashes) -> NDArray[np.uint64]:
    bits = (hashes[:, :_IN_KEY, :_IN_KEY] > 0).reshape(len(hashes), _IN_KEY**2)
    return np.packbits(bits, axis=1).view(np.uint64)[:, 0]


def _rotated(keys: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    return (keys << np.uint64(bits)) | (keys >> np.uint64(64 - bits)) if bits else keys


def _similarity(ours: PerceptualHashes, theirs: PerceptualHashes) -> NDArray[np.float32]:
    a, b = (hashes.reshape(-1, _KEPT**2).astype(np.float32) for hashes in (ours, theirs))
    lengths = np.sqrt(np.einsum("ij,ij->i", a, a) * np.einsum("ij,ij->i", b, b))
    return np.asarray(np.einsum("ij,ij->i", a, b) / np.maximum(lengths, 1))


def _unit_vectors(hashes: PerceptualHashes) -> NDArray[np.float32]:
    vectors = hashes.reshape(-1, _KEPT**2).astype(np.float32)
    vectors[:, 0] = 1  # It is otherwise 0. With this, two blank pictures are alike too.
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
