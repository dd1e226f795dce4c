"""Tells which of a dataset's pictures are masks, by their names and pixels, and whose they are."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from coach_pipeline.datasets.formats import mask_pixels
from coach_pipeline.datasets.formats.mask_pixels import Mask, NotAMask
from coach_pipeline.datasets.index import names, words
from coach_pipeline.datasets.index.image_facts import MAX_MEGABYTES
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    group_by,
    label_stem,
    read_plain_file,
    spread,
    stem_of,
    suffix_of,
)
from coach_pipeline.datasets.options import DatasetOptions
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import read_header

_MASK = f"(?:{words.MASK}|ground[-_ ]?truths?)"
_MASK_WORD = re.compile(f"{words.MASK}|{words.MASK}{words.FILLER}|{words.MASK}{words.IMAGES}")
_FILLER = re.compile(f"{words.FILLER}|{words.IMAGES}|class|ground|pixel|binary|png|jpe?g")
_ENDING = re.compile(rf"(?:[-_. ]+|(?<=\d)){_MASK}(?:[-_. ]*\d{{1,3}})?$")
_START = re.compile(rf"^{_MASK}(?:[-_. ]+|(?=\d))")
_IMAGE_WORD = re.compile(rf"^{words.IMAGES}[-_. ]*|[-_. ]+{words.IMAGES}$")
_LAST_WORD = re.compile(r"(.+)[-_. ]([^-_. ]+)")
# No class of parts is named so, as one may be `mask` or `label`.
_SURELY_MASKS = re.compile(r"masks|labels|gts?|.*(truth|annotation|segmentation).*")
# Pascal VOC's and labelme's second masks of the same objects, and their pictures of them.
_REPEATS = re.compile(r"(?i)(^|/)(segmentationobject\w*|segmentation\w*visualization)(/|$)")
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif")
_SAMPLES = 7
_MAX_GROUPS = 100  # Of pictures whose names say nothing, that are looked at.
_PHOTO_BYTES = 0.2  # For each pixel. A mask compresses to fewer.


class Owner(NamedTuple):
    image: str
    class_name: str = ""  # If the mask's folder or name gives one.


@dataclass
class MaskFiles:
    owners: dict[str, Owner] = field(default_factory=dict)  # By mask.
    orphans: dict[str, list[str]] = field(default_factory=dict)  # With the images that it could be.
    repeats: list[str] = field(default_factory=list)  # Further masks of the same objects.
    copies: list[str] = field(default_factory=list)  # Photos that are there in another format too.
    doubtful: set[str] = field(default_factory=set)  # Folders of photos that are named as masks.

    def __contains__(self, file: str) -> bool:
        return file in self._all

    @cached_property
    def _all(self) -> set[str]:
        return {*self.owners, *self.orphans, *self.repeats, *self.copies}


def find_masks(tree: Tree, options: DatasetOptions, listed: Mapping[str, str]) -> MaskFiles:
    """`listed` has the masks that a table names, each with its image."""
    found = MaskFiles({mask: Owner(image) for mask, image in listed.items()})
    pictures = [file for file in tree.images if file not in listed]
    if any("segmentationclass" in folded(folder) for folder in set(map(folder_of, pictures))):
        found.repeats = [file for file in pictures if _REPEATS.search(file)]
        pictures = [file for file in pictures if not _REPEATS.search(file)]
    survey = _Survey(tree, options, pictures, found)
    masks = survey.masks()
    taken = {*masks, *found.copies}
    images = _Images([file for file in pictures if file not in taken]) if masks else None
    if images:
        images.claim(masks, found)
    # With nothing to belong to, pictures of labels or of face masks are what they seem.
    if not found.owners and not (images and survey.are_drawn(masks)):
        found.orphans.clear()
    return found


class _Survey:
    """Looks at a few pictures of each kind of name."""

    def __init__(
        self, tree: Tree, options: DatasetOptions, pictures: list[str], found: MaskFiles
    ) -> None:
        self._tree = tree
        self._options = options
        self._pictures = pictures
        self._found = found
        folders = {folder: folder.split("/") for folder in set(map(folder_of, pictures))}
        wrapper = posixpath.commonpath(list(folders)) if folders and "" not in folders else ""
        wrappers = len(wrapper.split("/")) if wrapper else 0
        self._steps = {folder: steps[wrappers:] for folder, steps in folders.items()}
        self._mask_folder = cache(self._find_mask_folder)

    def masks(self) -> list[str]:
        groups = group_by(self._pictures, self._mark)
        rest = groups.pop(None, [])
        masks = []
        for mark, files in groups.items():
            is_sure = bool(mark and _SURELY_MASKS.fullmatch(words.letters(mark[0])))
            if self._may_be_masks(files, is_sure):
                masks += files
                continue
            rest += files
            if is_sure:
                self._found.doubtful.update(map(folder_of, files))
        masks += self._twins(rest)
        taken = {*masks, *self._found.copies}
        return sorted([*masks, *self._unnamed([file for file in rest if file not in taken])])

    def are_drawn(self, files: Sequence[str]) -> bool:
        """Tell whether they are surely masks, and mark something."""
        sample = []
        for file in [max(files, key=self._tree.stamps.__getitem__), *spread(list(files), _SAMPLES)]:
            mask = None if self._is_too_large(file) else self._read(file)
            if not (mask and mask_pixels.is_drawn(mask)):
                return False
            sample.append(mask.values.min() < mask.values.max())
        return any(sample)

    def _mark(self, file: str) -> tuple[str, bool, str] | None:
        """Return what in its path says that it is a mask, with its suffix."""
        folder = self._mask_folder(folder_of(file))
        stem = label_stem(file)
        in_name = bool(_ENDING.search(stem) or _START.search(stem))
        return (folder, in_name, suffix_of(file)) if folder or in_name else None

    def _find_mask_folder(self, folder: str) -> str:
        for step in reversed(self._steps[folder]):
            if self._options.says_verdict(step):
                break
            if any(map(_MASK_WORD.fullmatch, words.words_of(step))):
                return step
        return ""

    def _may_be_masks(self, files: list[str], is_sure: bool) -> bool:
        """Tell whether at least half of those that can be read look like masks."""
        votes = [
            mask_pixels.is_drawn(mask)
            if mask.is_lossy and not is_sure
            else mask_pixels.is_flat(mask.values)
            for mask in filter(None, map(self._read, spread(files, _SAMPLES)))
        ]
        return 2 * sum(votes) >= len(votes)

    def _twins(self, files: list[str]) -> Iterator[str]:
        """Yield the masks that differ from their images only in the suffix, and note copies."""
        by_path = group_by(files, lambda file: (folder_of(file), label_stem(file))).values()
        pairs = (sorted(pair, key=_mask_first) for pair in by_path if len(pair) == 2)
        for alike in group_by(pairs, lambda pair: tuple(map(suffix_of, pair))).values():
            firsts, seconds = (list(side) for side in zip(*alike, strict=True))
            sample = zip(spread(firsts, _SAMPLES), spread(seconds, _SAMPLES), strict=True)
            if all(self._are_same(*pair) for pair in sample):
                self._found.copies += seconds
            elif self.are_drawn(seconds) and not self.are_drawn(firsts):
                yield from seconds
            elif suffix_of(firsts[0]) == ".png" or self.are_drawn(firsts):
                yield from firsts

    def _unnamed(self, files: list[str]) -> Iterator[str]:
        """Yield the masks that only their pixels tell from the photos."""
        paths = {(folder_of(file), stem_of(file)) for file in files}

        def kind(file: str) -> tuple[str, str]:
            folder = folder_of(file)
            match = _LAST_WORD.fullmatch(stem_of(file))
            has_twin = match and (folder, match[1]) in paths
            return _without_digits(folder), _without_digits(match[2]) if match and has_twin else ""

        groups = group_by(files, kind)
        if len(groups) < 2:
            return
        largest = sorted(groups, key=lambda key: -len(groups[key]))[:_MAX_GROUPS]
        drawn = [key for key in largest if self.are_drawn(groups[key])]
        # Synthetic or backlit parts look drawn too, but then the good ones do.
        has_class = any(not key[1] and self._is_in_class(groups[key][0]) for key in drawn)
        if len(drawn) < len(largest) and not has_class:
            yield from (file for key in drawn for file in groups[key])

    def _is_in_class(self, file: str) -> bool:
        """Tell whether its name shows that it is a part's picture, and no mask of one."""
        steps = self._steps[folder_of(file)]
        own = [step for step in steps if not names.split_of_folder(step)]
        is_known = (self._options.is_good, names.is_faulty_name, names.is_image_folder)
        is_named = any(map(self._options.says_verdict, own))
        return is_named or not own or (len(own) == 1 and any(test(own[0]) for test in is_known))

    def _are_same(self, first: str, second: str) -> bool:
        one, other = self._read(first), self._read(second)
        return bool(one and other and mask_pixels.is_same_picture(one.values, other.values))

    def _is_too_large(self, file: str) -> bool:
        """Tell, without decoding it, whether it holds too much for a mask."""
        size = self._tree.stamps[file][0]
        with suppress(OSError, InputError):
            kind, (width, height) = read_header(read_plain_file(self._tree.root / file, 1 << 18))
            return kind in ("PNG", "JPEG") and size > _PHOTO_BYTES * width * height + 4096
        return False

    def _read(self, file: str) -> Mask | None:
        with suppress(OSError, NotAMask):
            content = read_plain_file(self._tree.root / file, MAX_MEGABYTES * 10**6)
            return mask_pixels.decode_mask_file(content)
        return None


class _Place(NamedTuple):
    """A folder, without the words that only say what kind of files it holds."""

    split: str | None
    steps: dict[str, str]  # Each as it is compared, and as it is written.
    is_good: bool


class _Images:
    """Finds a mask's image: of the same name, in folders that do not contradict the mask's."""

    def __init__(self, images: list[str]) -> None:
        self._by_name = defaultdict[tuple[str, str], list[str]](list)  # By stem and a step, or "".
        self._steps = {step for f in set(map(folder_of, images)) for step in _place_of(f).steps}
        for image in images:
            for stem in {stem_of(image), _IMAGE_WORD.sub("", stem_of(image))}:
                for step in ("", *_place_of(folder_of(image)).steps):
                    self._by_name[stem, step].append(image)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def claim(self, masks: list[str], found: MaskFiles) -> None:
        by_folder = self._folders_named_after_images(masks)
        for mask in masks:
            place = _place_of(folder_of(mask))
            kinds = [name for step, name in place.steps.items() if step not in self._steps]
            if folder_of(mask) in by_folder:
                tries, kinds = [(stem_of(f"{folder_of(mask)}.png"), "")], []
                tries.append((next(reversed(place.steps.values()), ""), ""))
            else:
                tries = _stems_of(mask)
            found.orphans[mask] = []
            for stem, ending in tries:
                best = self._best(folded(stem), place, has_class=bool(kinds))
                if len(set(map(folder_of, best))) == 1:
                    found.owners[mask] = Owner(best[0], ending or "".join(kinds[-1:]))
                    del found.orphans[mask]
                elif best:
                    found.orphans[mask] = best[:2]
                if best:
                    break

    def _folders_named_after_images(self, masks: list[str]) -> set[str]:
        """Return the folders that hold all the masks of one image, as MVTec LOCO's do."""

        def is_an_image(stem: str) -> bool:
            return (folded(stem), "") in self._by_name

        folders = {
            folder
            for folder in set(map(folder_of, masks))
            if any(map(is_an_image, list(_place_of(folder).steps.values())[-1:]))
        }
        # Numbered classes, with the masks of many numbered images in each, look much the same.
        stems = {label_stem(mask) for mask in masks if folder_of(mask) in folders}
        return set() if sum(map(is_an_image, stems)) > 3 * len(folders) else folders

    def _best(self, stem: str, place: _Place, has_class: bool) -> list[str]:
        """Return the images that fit best. A mask in a class's folder is of no good part."""
        known = place.steps.keys() & self._steps
        pool = min((self._by_name.get((stem, step), []) for step in known or [""]), key=len)
        ranked = defaultdict(list)
        for image in pool:
            own = _place_of(folder_of(image))
            is_in_split = not (place.split and own.split) or place.split == own.split
            if is_in_split and known <= own.steps.keys() and not (has_class and own.is_good):
                is_exact = len(known) == len(own.steps), stem_of(image) == stem
                rank = *is_exact, not own.is_good, own.split == place.split, own.split == "test"
                ranked[rank].append(image)
        return ranked[max(ranked)] if ranked else []


def _stems_of(mask: str) -> list[tuple[str, str]]:
    """Return the stems that its image may have, each with the class that the rest would name."""
    whole = label_stem(mask)
    bare = _START.sub("", _ENDING.sub("", whole))
    found = [(whole, ""), (bare, "")]
    if match := _LAST_WORD.fullmatch(bare):
        found.append((_ENDING.sub("", match[1]), match[2] if match[2].isalpha() else ""))
    return found


@lru_cache(maxsize=1 << 16)
def _place_of(folder: str) -> _Place:
    steps = {}
    split = names.split_of_folder(folder)
    for step in (step for step in folder.split("/") if not names.split_of_folder(step)):
        own_split, rest = names.split_and_class(step) or (None, step)
        split = split or own_split
        found = words.words_of(rest)
        kept = [w for w in found if not (_MASK_WORD.fullmatch(w) or _FILLER.fullmatch(w))]
        if kept:
            steps["_".join(kept)] = rest if kept == found else "_".join(kept)
    return _Place(split, steps, any(map(names.is_good_name, steps.values())))


def _mask_first(file: str) -> tuple[bool, bool, str]:
    suffix = suffix_of(file)
    return suffix != ".png", suffix in _LOSSY, suffix


def _without_digits(text: str) -> str:
    return re.sub(r"\d", "", text)
