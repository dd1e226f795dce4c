"""A pile of photos, which is ordered by how unusual each is while it is still being read."""

import random
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from coach_pipeline.recipes.framing import choose_grid, thumbnail
from coach_pipeline.sorting.backbone import Backbone
from coach_pipeline.sorting.photos import Photo, Photos, be_nice, workers
from coach_pipeline.sorting.ranking import Bank, OddPatches, Ranking, Scores
from coach_runtime.errors import CoachError
from coach_runtime.models.patch_graph import CroppedGrid
from coach_runtime.verdicts.frames import Floats

FIRST_PHOTOS = 32  # They make the bank, before any is shown.
_SIZE = 392  # As `anomaly` has it.
_RANK_SECONDS = 2  # While photos are being read.


@dataclass(frozen=True)
class _Ranked:
    """The scores of the first so many photos, and their order."""

    scores: Scores
    order: list[str]
    answers: object  # Those that it has learnt from.


class Pile(Photos):
    def __init__(self, bit_depth: int | None, load_backbone: Callable[[], Backbone]) -> None:
        super().__init__(bit_depth)
        self._load_backbone = load_backbone
        self._grid: CroppedGrid | None = None
        self._bank: Bank | None = None
        self._odd: list[OddPatches] = []
        self._rows: dict[str, int] = {}  # In that list, by SHA-256.
        self._answers: tuple[Sequence[str], Sequence[str]] = [], []
        self._ranked: _Ranked | None = None
        self._has_news = threading.Event()
        threading.Thread(target=self._guarded, args=[self._keep_ranking], daemon=True).start()

    @property
    def is_whole(self) -> bool:
        return super().is_whole and len(self.order()) == len(self.by_sha256)

    def order(self) -> list[str]:
        return self._ranked.order if self._ranked else []

    def heat(self, sha256: str) -> Floats | None:
        ranked = self._ranked
        row = self._rows.get(sha256)
        if not (ranked and self._grid) or row is None or row >= len(ranked.order):
            return None
        odd = self._odd[row]
        oddness = ranked.scores.oddness[row]
        # A patch that was not kept cannot be excused, so it must not outrank those that were.
        heat = np.minimum(odd.heat, np.nextafter(oddness.max(), 0))
        heat.flat[odd.places] = oddness
        sample = self.by_sha256[sha256].sample
        return self._grid.as_image_map(heat, (sample.width, sample.height))

    def learn(self, good: Sequence[str], faulty: Sequence[str]) -> None:
        if (good, faulty) != self._answers:
            self._answers = good, faulty
            self._has_news.set()

    def groups(self, waiting: Sequence[str], count: int) -> list[list[str]]:
        """Group those photos like with like, from the most unusual."""
        if not self._ranked:
            return []
        by_row = {self._rows[sha256]: sha256 for sha256 in waiting}
        groups = self._ranked.scores.groups(list(by_row), count)
        return [[by_row[row] for row in group] for group in groups]

    def close(self) -> None:
        super().close()
        self._has_news.set()

    def _read_all(self, names: list[str], first: Collection[str]) -> None:
        # Neighbours by name are often alike, and the bank must show the whole pile.
        random.Random(0).shuffle(names)
        backbone = self._load_backbone()
        with ThreadPoolExecutor(workers(), initializer=be_nice) as pool:
            if not self._bank:
                names = self._make_bank(names, backbone, pool)
            names.sort(key=lambda name: name not in first)
            list(pool.map(lambda name: self._look_at(name, backbone), names))
        self._has_news.set()

    def _make_bank(
        self, names: list[str], backbone: Backbone, pool: ThreadPoolExecutor
    ) -> list[str]:
        """Make the bank from the first photos. Return the names that are left."""
        photos: dict[str, Photo] = {}
        left = iter(names)
        for name in left:
            photo = self._read(name)
            if photo is None or photos.setdefault(photo.sample.sha256, photo) is not photo:
                self._keep(None)
            if len(photos) == FIRST_PHOTOS:
                break
        first = list(photos.values())
        if any(photo.sample.bit_depth for photo in first):  # The brightest has now been seen.
            first = [self._read(photo.sample.file_name) or photo for photo in first]
        if first:
            samples = [photo.sample for photo in first]
            size = median_low(s.width for s in samples), median_low(s.height for s in samples)
            thumbnails = list(pool.map(lambda sample: thumbnail(sample.open()), samples))
            self._grid = grid = choose_grid(thumbnails, size, _SIZE)
            features = list(pool.map(lambda s: backbone.features(grid.tiles(s.open())), samples))
            self._bank = Bank(features)
            for own, (photo, one) in enumerate(zip(first, features, strict=True)):
                self._add(photo, self._bank.find_odd(one, own))
            self._has_news.set()
        return list(left)

    def _look_at(self, name: str, backbone: Backbone) -> None:
        if self._is_closed:
            return
        assert self._grid
        assert self._bank
        photo = self._read(name)
        if photo is None or photo.sample.sha256 in self.by_sha256:
            self._keep(None)
            return
        try:
            tiles = self._grid.tiles(photo.sample.open())
        except CoachError as error:
            self.unreadable[name] = str(error)
            self._keep(None)
        else:
            self._add(photo, self._bank.find_odd(backbone.features(tiles)))

    def _add(self, photo: Photo, odd: OddPatches) -> None:
        if self._keep(photo):
            with self._lock:
                self._rows[photo.sample.sha256] = len(self._odd)
                self._odd.append(odd)

    def _keep_ranking(self) -> None:
        be_nice()
        ranking = Ranking()
        while not self._is_closed:
            self._has_news.wait(_RANK_SECONDS)
            self._has_news.clear()
            answers = self._answers
            with self._lock:
                rows = dict(self._rows)
            last = self._ranked
            if not rows or (last and len(last.order) == len(rows) and last.answers == answers):
                continue
            good, faulty = ([rows[one] for one in some if one in rows] for some in answers)
            scores = ranking.score(self._odd[: len(rows)], good, faulty)
            order = np.array(list(rows))[np.argsort(-scores.deviations, kind="stable")]
            self._ranked = _Ranked(scores, order.tolist(), answers)
