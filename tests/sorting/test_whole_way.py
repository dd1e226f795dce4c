"""The tutorial's start: from a folder of photos to a served verdict, in a real browser."""

import os
import shlex

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.line import Server
from benchmarks.sort_server import SortServer
from coach_pipeline.datasets.synthetic import write_unsorted_photos
from coach_pipeline.home.layout import Home
from coach_runtime.images.masks import decode_mask
from tests.support import manual
from tests.support.helpers import ROOT, answer, coach, hashes_below, write_settings

pytestmark = [pytest.mark.browser, pytest.mark.weights, pytest.mark.podman]
MINUTES = 60_000


def sort_until_the_rest_look_good(page, faulty):
    """Answer truly. Return the names in the order in which they were shown."""
    shown = []
    while not page.get_by_role("button", name="Call the rest good").count():
        shown.append(page.inner_text("#name"))
        page.keyboard.press("f" if shown[-1] in faulty else "g")
        expect(page.locator("#name")).not_to_have_text(shown[-1])
        expect(page.locator("#saved")).to_have_text("Saved")
    return shown


def click_the_boldest_defect(page, path):
    """Click the middle of a scratch or a pit. Return the place, and the pixels of all defects."""
    grey = np.asarray(Image.open(path).convert("L"))
    is_defect = (grey > 205) | (grey < 85)
    blocks = np.asarray(Image.fromarray(is_defect).convert("L").reduce(6))
    y, x = 6 * np.array(np.unravel_index(blocks.argmax(), blocks.shape)) + 3
    to_screen = "(g, [x, y]) => new DOMPoint(x, y).matrixTransform(g.getScreenCTM()).toJSON()"
    point = page.locator(".viewer g").evaluate(to_screen, [int(x), int(y)])
    page.mouse.click(point["x"], point["y"])
    expect(page.locator(".viewer circle")).to_have_count(1)
    return (y, x), is_defect


def test_from_a_folder_to_a_served_verdict(home, tmp_path, open_page, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_settings(home, params={"preset": "fast"})
    lines = manual.examples([ROOT / "docs/tutorial.md"])[0].text.splitlines()
    make, sort = (shlex.split(line, comments=True)[1:] for line in lines)
    assert (coach(*make).exit_code, sort) == (0, ["sort", "photos"])
    faulty = write_unsorted_photos(tmp_path / "twin")
    photos = tmp_path / "photos"
    (photos / "broken.jpg").write_text("no image")
    before = hashes_below(photos)

    with SortServer(home, "photos") as server:
        server.whole_state()
        page = open_page(server.url)
        first = page.inner_text("#name")
        assert page.locator(".viewer rect").count()
        page.keyboard.press("g")
        page.keyboard.press("u")
        expect(page.locator("#counts")).to_have_text(
            "60 to sort · 0 good · 0 faulty · 1 cannot be read: see Finish"
        )
        expect(page.locator("#name")).to_have_text(first)
        page.keyboard.press("z")
        assert page.locator(".viewer").evaluate("one => one.scrollWidth / one.clientWidth") > 1.9
        if os.environ.get("SCREENSHOTS"):
            page.keyboard.press("0")
            page.screenshot(path=ROOT / "docs/sorting.png")
        shown = sort_until_the_rest_look_good(page, faulty)
        assert (sorted(shown[:6]), len(shown)) == (faulty, 36)

        page.get_by_role("link", name="Groups").click()
        expect(page.locator(".tile")).to_have_count(24)
        for tile in page.locator(".tile").all()[4:]:
            tile.click()
        page.keyboard.press("g")
        expect(page.locator("#counts")).to_contain_text("20 to sort · 34 good · 6 faulty")
        page.get_by_role("button", name="Call the rest good").click()
        expect(page.locator("#unreadable")).to_contain_text("broken.jpg")

        page.get_by_role("link", name="Outline 6").click()
        expect(page.get_by_text("SAM 2 is being made ready")).to_be_visible()
        assert page.locator(".viewer path").count()  # The heat map's.
        expect(page.get_by_text("Click a defect to outline it")).to_be_visible(timeout=15 * MINUTES)
        outlined = page.inner_text("#name")
        place, is_defect = click_the_boldest_defect(page, photos / outlined)
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="Outline 5")).to_be_visible()

        page.get_by_role("link", name="Finish").click()
        page.get_by_role("button", name="Finish and train").click()
        expect(page.locator("#outcome.ok, #outcome.nok, #outcome.error")).to_be_visible(
            timeout=15 * MINUTES
        )
        expect(page.locator("#outcome")).to_contain_text("coach serve photos", timeout=1)
        assert b"<html" in server.ask("report")

    listed = answer("labels", "list")["labels"]
    assert [(one["labelled_by"], one["images"]) for one in listed] == [
        ("person", 40),
        ("model", 20),
    ]
    by_person = Home().labels("photos").sets()[0]
    (sample,) = (one for one in by_person.samples if one.file_name == outlined)
    mask = decode_mask(sample.annotations[0].mask)
    assert (mask[place], is_defect[mask].mean() > 0.7, mask.sum() > 300) == (True, True, True)
    assert hashes_below(photos) == before

    with Server(home / "inspections/photos", "photos") as line:
        verdicts = [
            line.ask("/inspect", (photos / name).read_bytes())[1] for name in (first, shown[-1])
        ]
    assert [one["verdict"] for one in verdicts] == ["nok", "ok"]
