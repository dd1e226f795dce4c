"""An operator's jobs, in a real browser, while parts arrive."""

import csv
import threading
from contextlib import contextmanager
from itertools import count
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium
from benchmarks.line import Server
from tests.station.support import Cell, paused, soon
from tests.stored import COMPACT, LINE, unpack
from tests.support.helpers import coach

pytestmark = pytest.mark.browser
TRICK = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 375, "height": 750}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@contextmanager
def opened(browser, server, **device):
    page, trouble = browser.new_page(**device), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(str(what)))
    page.on(
        "request",
        lambda one: server.url in one.url or one.url[:5] == "data:" or trouble.append(one.url),
    )
    page.goto(server.url)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    page.close()
    assert not trouble


@contextmanager
def running_line(cell):
    stop = threading.Event()

    def run():
        for number in count():
            cell.plc.inspect(f"SN-{number:05}", "<b>7</b>")
            if stop.wait(0.1):
                return

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_an_operator_runs_a_shift_from_a_phone(browser, plates, tmp_path):
    cell = Cell(tmp_path, plates, views=("top", "side"), timezone="Asia/Tokyo", shifts=["00:00"])
    with cell, opened(browser, cell.server, **PHONE) as page:
        button = lambda name: page.get_by_role("button", name=name)  # noqa: E731
        with running_line(cell):
            expect(page.locator("h1")).to_have_text("line2, job 1")
            expect(page.locator("#health")).to_have_text("The station is well.")
            expect(page.locator("#last")).to_contain_text("lot <b>7</b>")
            soon(lambda: len(cell.server.logged("id")) > 20)
            page.get_by_role("link", name="Find").tap()
            page.get_by_label("Serial number").fill("n-00002")
            button("Search").tap()
            expect(page.locator("#found button")).to_have_count(1)
            page.locator("#found button").tap()
            button("Wrong: this is faulty").first.tap()
            expect(page.locator("dialog")).to_contain_text("Marked as faulty by 127.0.0.1")
            assert len(list(cell.server.folder.glob("marked/nok/*"))) == 1
            button("Take the mark back").tap()
            expect(button("Wrong: this is faulty")).to_have_count(2)
            assert not list(cell.server.folder.glob("mark*/**/*.*"))
            button("Close").tap()

            button("Clear").tap()
            page.get_by_label("Defect").fill("anomaly")
            page.locator("#search").get_by_label("Lot").fill("<b>7</b>")
            button("Search").tap()
            expect(page.locator("#found .ok")).to_have_count(0)
            page.locator("#found .nok").last.tap()
            expect(page.locator("dialog")).to_contain_text("plates, version 1, anomaly")
            box = page.locator("dialog rect.rejects")
            width = box.bounding_box()["width"]
            button("Zoom in").first.tap()
            assert box.bounding_box()["width"] > 1.7 * width
            button("Hide boxes").tap()
            expect(box).to_be_hidden()
            button("Close").tap()
            page.get_by_role("link", name="Line").tap()

        expect(page.locator("#alarms")).to_contain_text("No part has come for")
        verdicts = [verdict for (verdict,) in cell.server.logged("verdict")]
        expect(page.locator("#parts")).to_have_text(str(len(verdicts)))
        expect(page.locator("#defects")).to_have_text(f"anomaly{verdicts.count('nok')}")
        expect(page.locator("#last .verdict strong")).to_have_text(verdicts[-1].upper())
        while button("Acknowledge").count():
            button("Acknowledge").first.tap()
            page.wait_for_timeout(1000)
        expect(page.locator("#health")).to_contain_text("acknowledged alarm")

        page.get_by_role("link", name="Samples").tap()
        button("Start the check").tap()
        expect(page.locator("#prompt")).to_contain_text("Sample 1 of 2: run a GOOD part.")
        cell.server.ask(
            "/inspect?job=1", b'{"top": "AA==", "side": "AA=="}', content_type="application/json"
        )
        expect(page.locator("#outcome")).to_contain_text("The last check failed")
        expect(page.locator("#health")).to_have_text("Stopped: parts cannot be judged.")

        page.get_by_role("link", name="Report").tap()
        with page.expect_download() as download:
            button("Save as CSV").tap()
        total, *rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert (int(total["parts"]), total["start"][10:]) == (len(verdicts), "T00:00:00+09:00")
        assert {"alarm", "model", "check"} <= {row["section"] for row in rows}
        button("Open the report").tap()
        expect(page.locator("body")).to_contain_text("<b>7</b>")
        page.go_back()

        with paused(cell.server):
            expect(page.locator("#health")).to_contain_text("No connection")
            page.get_by_role("link", name="Line").tap()
            expect(page.locator("#last .verdict")).to_be_hidden()
        expect(page.locator("#last .verdict")).to_be_visible()


def test_a_defect_has_its_size_and_tries_do_not_count(browser, home):
    released = unpack(COMPACT, home)
    (name,) = (registry.folder.name for registry in released.registries())
    photos = sorted(home.glob(f"datasets/{name}/valid/*.jpg"))[:2]
    assert coach("models", "threshold", name, 0.01).exit_code == 0
    with Server(home / "log", name) as server, opened(browser, server) as page:
        told = server.ask(f"/inspect?part_id={quote(TRICK)}", photos[0].read_bytes())[1]
        expect(page.locator("#last")).to_contain_text(TRICK)
        expect(page.locator("#last")).to_contain_text(
            f"area {told['detections'][0]['area']:,} px². Limit:"
        )
        assert page.locator("#last .verdict strong").bounding_box()["height"] > 120
        page.get_by_role("link", name="Samples").click()
        files = [
            {"name": f"{TRICK}{n}", "mimeType": "image/jpeg", "buffer": p.read_bytes()}
            for n, p in enumerate(photos)
        ]
        page.locator("#drop input").set_input_files(files)
        expect(page.locator("#tries button")).to_have_count(2)
        page.locator("#tries button").first.click()
        expect(page.locator("dialog")).to_contain_text("tried by hand")
        assert server.ask("/shift")[1]["parts"] == 1


def test_a_released_log_can_be_searched_and_its_last_part_shows(browser, home):
    log = unpack(LINE, home).inspections("plates")
    with Server(log, "plates") as server, opened(browser, server) as page:
        expect(page.locator("#last")).to_contain_text("P-49")
        expect(page.locator("#last .viewer")).to_be_visible()
        page.get_by_role("link", name="Find").click()
        page.get_by_role("button", name="Show older ones").click()
        expect(page.locator("#found button")).to_have_count(50)
