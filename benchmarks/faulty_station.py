"""`coach serve`, with faults that nothing outside it can cause.

Usage: python -m benchmarks.faulty_station FOLDER OPTIONS... While FOLDER has a file `stall`, the
model hangs, and with `crash` it raises. With `stale`, a camera's latest frame counts as fresh.
"""

import sys
import time
from pathlib import Path
from typing import Any

from coach_runtime.models.image_model import ImageModel
from coach_runtime.station.cameras.stream import StreamCamera
from coach_runtime.station.command import serve


def main(folder: Path, options: list[str]) -> None:
    inspect = ImageModel.inspect_decoded

    def faulty(*arguments: Any, **options: Any) -> Any:
        while (folder / "stall").exists():
            time.sleep(0.01)
        if (folder / "crash").exists():
            raise RuntimeError("The model has crashed.")
        return inspect(*arguments, **options)

    ImageModel.inspect_decoded = faulty  # type: ignore[method-assign]
    if (folder / "stale").exists():
        StreamCamera._is_fresh = lambda *_: True  # type: ignore[method-assign]  # noqa: SLF001
    serve(options)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
