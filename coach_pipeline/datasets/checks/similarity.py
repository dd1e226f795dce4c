"""Finds pictures that look alike, even mirrored or turned, without comparing every pair."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PerceptualHashes = NDArray[np.int8]  # (images, 16, 16): each picture's coarsest frequencies.

MIN_SIMILARITY = 0.95
_SIDE, _KEPT, _IN_KEY = 32, 16, 8
_MAX_DIFFERING_BITS, _NEIGHBOURS, _BLOCK = 12, 2, 20_000
_PAIRS_AT_ONCE = 10**7
_ORDERS = np.arange(_KEPT)
_COSINES = np.cos(np.pi * _ORDERS[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
# Detail is weaker the finer it is. Unweighted, any two pictures with the same lighting would match.
_WEIGHTS = np.hypot(_ORDERS[:, None], _ORDERS).astype(np.float32)
_MIRROR = np.where(_ORDERS % 2, -1, 1).astype(np.int8)


def perceptual_hash(image: Image.Image) -> bytes:
    grey = np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32)
    spectrum = _COSINES @ (grey - grey.mean()) @ _COSINES.T * _WEIGHTS
    return bytes((spectrum * (127 / max(abs(spectrum).max(), 1))).round().astype(np.int8).data)


def stack(hashes: list[bytes]) -> PerceptualHashes:
    return np.frombuffer(b"".join(hashes), np.int8).reshape(-1, _KEPT, _KEPT)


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


def find_near_duplicates(
    wanted: PerceptualHashes, among: PerceptualHashes
) -> Iterator[tuple[int, int, float]]:
    """Rows of each, and their similarity. A picture with many twins gets only a few of them.

    Alike pictures share most bits of a 64-bit key. Sorted by that key, from one of eight starting
    bits, they lie side by side (Charikar, STOC 2002), so only neighbours are compared.
    """
    if not (len(wanted) and len(among)):
        return
    keys, tables = _keys(among), []
    for bits in range(0, 64, 8):
        order = _rotated(keys, bits).argsort(kind="stable")
        tables.append((bits, order, _rotated(keys, bits)[order]))
    for turned in _orientations(wanted):
        ours, pairs = _keys(turned), []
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
    """Every row that is that similar to any of `wanted`, as they stand. All pairs are compared."""
    if not len(wanted):
        return []
    ours, theirs, rows = _unit_vectors(hashes), _unit_vectors(np.unique(wanted, axis=0)), []
    step = max(_PAIRS_AT_ONCE // len(theirs), 1)
    for start in range(0, len(ours), step):
        best = (ours[start : start + step] @ theirs.T).max(axis=1)
        rows += (start + np.flatnonzero(best >= least)).tolist()
    return rows


def alike_to(one: PerceptualHashes, hashes: PerceptualHashes) -> NDArray[np.bool_]:
    """For each row, whether it is a near-duplicate of the one picture."""
    turned = _unit_vectors(np.concatenate(list(_orientations(one))))
    return np.asarray((_unit_vectors(hashes) @ turned.T).max(axis=1) >= MIN_SIMILARITY)


def _unit_vectors(hashes: PerceptualHashes) -> NDArray[np.float32]:
    vectors = hashes.reshape(-1, _KEPT**2).astype(np.float32)
    vectors[:, 0] = 1  # It is otherwise 0. With this, two blank pictures are alike too.
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
