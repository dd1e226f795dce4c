"""`coach sort` on 5,000 photos, in Chromium: the wait for the first and the next, and memory."""

import shutil
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from playwright.sync_api import Page

from benchmarks.browser import chromium
from benchmarks.figures import Row, Workplace, timed
from benchmarks.sort_server import SortServer
from benchmarks.sorting import photos_of

_PHOTOS, _KEYS = 5000, 100
_SECONDS_PER_KEY = 0.5
# Milliseconds from a key to the first frame that has the next photo in it.
_PRESS = """(key) => new Promise((resolve) => {
  const before = document.querySelector(".viewer image");
  const began = performance.now();
  const end = () => resolve(performance.now() - began);
  const observer = new MutationObserver(() => {
    const image = document.querySelector(".viewer image");
    if (!image || image === before) return;
    observer.disconnect();
    image.decode().then(() => requestAnimationFrame(() => setTimeout(end)));
  });
  observer.observe(document.body, { childList: true, subtree: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
})"""


def measure(place: Workplace) -> Iterator[Row]:
    folder = place.folder / "large-pile"
    count = place.scaled(_PHOTOS)
    _write_copies(photos_of(place, "visa-fryum"), folder / "photos", count)
    work = f"{count:,} photos of 1500 x 1000"
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        began = time.perf_counter()
        with SortServer(folder / "home", folder / "photos") as server:
            page.goto(server.url)
            page.wait_for_selector(".viewer image", timeout=300_000)
            first = time.perf_counter() - began
            yield Row(f"{work}: from the command to the first", f"{first:.0f} s", target="30 s")
            during = _sort_some(page, place.scaled(_KEYS, 5))
            yield Row(f"{work}: the next, while the rest are read", during, target="100 ms")
            while not server.ask("state")["is_whole"]:
                time.sleep(2)
            yield Row(f"{work}: all are read", f"{(time.perf_counter() - began) / 60:.1f} min")
            after = _sort_some(page, place.scaled(_KEYS, 5))
            yield Row(f"{work}: the next, after that", after, target="100 ms")
            waiting = server.ask("state")["waiting"]
            seconds = timed(lambda: server.ask("rest-good", {}, count=waiting))
            yield Row(f"{work}: calling the rest good", f"{seconds:.1f} s")
            peak = f"{_peak_gb(server.process.pid):.2f} GB"
            yield Row(f"{work}: the server's peak memory", peak, target="2 GB")
    shutil.rmtree(folder)


def _write_copies(photos: list[Path], folder: Path, count: int) -> None:
    """Repeat the photos. A number after each JPEG's end keeps it from being taken for a copy."""
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, path in enumerate(islice(cycle(photos), count)):
        (folder / f"{number:04}.jpg").write_bytes(path.read_bytes() + b"%d" % number)


def _sort_some(page: Page, count: int) -> str:
    waits = []
    for number in range(count):
        time.sleep(_SECONDS_PER_KEY)
        waits.append(page.evaluate(_PRESS, "g" if number % 3 else "f"))
    usual, slow, worst = np.quantile(waits, [0.5, 0.95, 1])
    return f"median {usual:.0f} ms, p95 {slow:.0f} ms, longest {worst:.0f} ms"


def _peak_gb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9
