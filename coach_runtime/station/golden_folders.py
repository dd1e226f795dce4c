"""`inspections/STATION/golden.json`: a station's golden samples, for the gate of the same home."""

from collections.abc import Mapping
from pathlib import Path

from coach_runtime.locations import home_folder, inspections_folder
from coach_runtime.station.live_model import Place
from coach_runtime.stored import Stored

_FILE_NAME = "golden.json"


class GoldenFolders(Stored):
    folders: dict[str, list[Path]]  # By dataset.


def announce_golden_folders(station: str, jobs: Mapping[int, Mapping[str, Place]]) -> None:
    """Record the folders that the jobs name for the home's models, in place of any earlier."""
    folders: dict[str, list[Path]] = {}
    for place in (place for places in jobs.values() for place in places.values()):
        if place.golden and place.path == home_folder() / "models" / place.name / "current":
            folders.setdefault(place.name, []).append(place.golden)
    path = inspections_folder() / station / _FILE_NAME
    if folders:
        path.parent.mkdir(parents=True, exist_ok=True)
        GoldenFolders(folders=folders).write(path)
    elif path.exists():
        path.unlink()


def announced_golden_folders(home: Path, dataset: str) -> list[Path]:
    fix = "Start that station again, or delete the file."
    records = (
        GoldenFolders.read(path, fix) for path in sorted(home.glob(f"inspections/*/{_FILE_NAME}"))
    )
    return [folder for record in records for folder in record.folders.get(dataset, ())]
