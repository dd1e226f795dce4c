"""A dataset in a zip file, as Roboflow and CVAT export one."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from coach_pipeline.datasets.archive_paths import remember_origin
from coach_pipeline.datasets.index.names import split_of_folder
from coach_runtime.errors import DatasetError
from coach_runtime.storage import atomically, json_sha256

MAX_ENTRIES, MAX_UNPACKED = 2_000_000, 10**12
# Photographs barely compress and JSON shrinks about tenfold. Small files may do as they like.
MAX_EXPANSION, SMALL = 100, 200 * 10**6
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
_IN_THE_WAY = (FileExistsError, NotADirectoryError, IsADirectoryError)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpack(archive: Path, below: Path) -> Path:
    """Return the folder that holds the archive's files. The same content is unpacked only once."""
    folder = unpacked_folder(archive, below)
    with _opened(archive) as zipped:
        wrapper, places = _places(archive, zipped.infolist())
        if not folder.is_dir():
            _check_size(archive, zipped.infolist(), below)
            _extract(zipped, places, folder)
    remember_origin(folder, archive / wrapper)
    return folder


def unpacked_folder(archive: Path, below: Path) -> Path:
    with _opened(archive) as zipped:
        entries = sorted(
            (entry.filename, entry.CRC, entry.file_size) for entry in zipped.infolist()
        )
    return below / json_sha256(entries)[:16]


@contextmanager
def _opened(archive: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(archive) as zipped:
            yield zipped
    except (*_DAMAGE, *_IN_THE_WAY, PermissionError) as error:
        raise DatasetError(
            f"{archive} cannot be unpacked ({error}). Download or zip it again."
        ) from error


def _check_size(archive: Path, entries: Sequence[zipfile.ZipInfo], below: Path) -> None:
    size = sum(entry.file_size for entry in entries)
    packed = archive.stat().st_size
    if len(entries) > MAX_ENTRIES or size > min(MAX_UNPACKED, SMALL + MAX_EXPANSION * packed):
        raise DatasetError(
            f"{archive} would unpack from {packed / 1e6:,.1f} MB to {size / 1e6:,.0f} MB in "
            f"{len(entries):,} files, which is past coach's limits. If that is right, unzip it."
        )
    below.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(below).free):
        raise DatasetError(
            f"{archive} unpacks to {size / 1e9:.1f} GB, and {below} has {free / 1e9:.1f} GB free. "
            "Run `coach clean`."
        )


def _places(
    archive: Path, entries: Sequence[zipfile.ZipInfo]
) -> tuple[str, dict[zipfile.ZipInfo, tuple[str, ...]]]:
    """Return any folder that wraps all the entries, and each one's path below that."""
    places = {}
    for entry in entries:
        name = _name(entry).replace("\\", "/")
        path = PurePosixPath(name)
        kind = stat.S_IFMT(entry.external_attr >> 16)
        faults = {
            "leads outside the archive": path.is_absolute()
            or ".." in path.parts
            or ":/" in name[:3],
            "is a link or a device": kind not in (0, stat.S_IFREG, stat.S_IFDIR),
            "needs a password": entry.flag_bits & 1,
            "has too long a name": any(len(part.encode()) > 255 for part in path.parts)
            or len(name) > 1000,
        }
        if fault := next((words for words, holds in faults.items() if holds), None):
            raise DatasetError(f"In {archive}, {name!r:.200} {fault}. Zip the plain files again.")
        is_litter = "__MACOSX" in path.parts or path.name == ".DS_Store"
        if path.parts and not name.endswith("/") and not is_litter:
            places[entry] = path.parts
    # Zipping a folder, rather than its files, wraps them in it.
    tops = {parts[0] if len(parts) > 1 else "" for parts in places.values()}
    if len(tops) == 1 and (top := tops.pop()) and not split_of_folder(top):
        return top, {entry: parts[1:] for entry, parts in places.items()}
    return "", places


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so."""
    try:
        return (
            entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
        )
    except UnicodeError:
        return entry.filename


def _extract(
    zipped: zipfile.ZipFile, places: dict[zipfile.ZipInfo, tuple[str, ...]], folder: Path
) -> None:
    try:
        with atomically(folder, is_durable=False) as partial:
            partial.mkdir()
            for entry, parts in places.items():
                path = partial.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the stated size, so an entry cannot hold more than was checked.
                with zipped.open(entry) as source, path.open("xb") as target:
                    shutil.copyfileobj(source, target)
    except OSError:
        if not folder.is_dir():  # Otherwise another run has just unpacked the same.
            raise


def read_small_files(archive: Path, name: str) -> Iterator[bytes]:
    """Yield the first megabyte of each file of that name, without unpacking anything."""
    with suppress(DatasetError, RuntimeError), _opened(archive) as zipped:
        for entry in zipped.infolist():
            if entry.filename.endswith(name):
                with zipped.open(entry) as file:
                    yield file.read(1 << 20)
