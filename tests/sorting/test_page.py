"""A review batch, marks and two tabs, in a real browser."""

import pytest
from playwright.sync_api import expect

from benchmarks.sort_server import SortServer
from coach_pipeline.labelling.links import BATCH, page_url
from coach_pipeline.stages.project import Project
from coach_runtime.station.marks import Marks
from tests.stored import COMPACT, LINE, unpack
from tests.support.helpers import answer

pytestmark = pytest.mark.browser
TRICK = "<img src=x onerror=alert(1)>"


def test_a_detectors_batch_is_corrected_from_the_alarms_link(home, open_page):
    stored = unpack(COMPACT, home)
    with SortServer(home) as server:
        page = open_page(page_url("spots", BATCH, server.url))
        server.dataset = "spots"
        for name in ("2_nok", "1_nok"):  # In the order of batch.json.
            expect(page.locator("#name")).to_contain_text(name)
            expect(page.get_by_role("button", name="Accept: ")).to_be_visible()
            assert page.locator(".viewer path").count()
            page.keyboard.press("Enter" if name == "1_nok" else "f")
        page.get_by_role("button", name="Outline the defects").click()
        expect(page.locator("#name")).to_contain_text("2_nok")
        page.keyboard.press("x")
        expect(page.get_by_text("No faulty photo waits")).to_be_visible()
        dataset = Project(stored, "spots", {}).dataset
        assert "1 faulty photo(s), such as 2_nok" in str(list(dataset.problems))

        page.keyboard.press("u")
        expect(page.locator("#name")).to_contain_text("2_nok")
        page.keyboard.press("Enter")
        expect(page.get_by_text("No faulty photo waits")).to_be_visible()
        photo = server.ask("photos", collection="batch-1", verdict="faulty")["photos"][0]
        server.answer([photo], photo["answer"]["kinds"][0], collection="batch-1")
        assert server.ask("state", collection="batch-1")["to_outline"] == 0  # It keeps its own.
    result = answer("check", home / "datasets/spots")
    assert (result["splits"]["train"]["images"], result["problems"]) == (18 + 2 + 2, [])


def test_two_tabs_lose_nothing_and_names_stay_text(home, open_page):
    stored = unpack(LINE, home)
    image = (home / "line/dim/00.jpg").read_bytes()
    Marks(stored.inspections("plates")).add(image, ".jpg", "nok", TRICK)
    with SortServer(home, "plates") as server:
        marks = open_page(server.url)
        expect(marks.get_by_text(f"{TRICK} marked it as faulty")).to_be_visible()
        marks.keyboard.press("Enter")
        expect(marks.get_by_text("Nothing is left to sort")).to_be_visible()

        one, other = (open_page(f"{server.url}&collection=batch-1") for _ in range(2))
        first = one.inner_text("#name")
        expect(other.locator("#name")).to_have_text(first)
        one.once("dialog", lambda dialog: dialog.accept(TRICK))
        one.keyboard.press("n")
        expect(other.locator("#counts")).to_contain_text("1 faulty")

        def answer_late(route):
            other.wait_for_timeout(1000)
            route.continue_()

        other.route("**/photo?*", answer_late)  # As on a slow network.
        other.keyboard.press("g")
        expect(other.get_by_role("alert")).to_contain_text(f"just answered {first}: {TRICK}")
        expect(other.locator("#name")).not_to_have_text(first)
        other.keyboard.press("1")  # The new kind, for the second photo. Then the first comes back.
        expect(other.locator("#name")).to_have_text(first)
        other.keyboard.press("g")
        expect(one.locator("#counts")).to_contain_text("1 good · 1 faulty")

        one.get_by_role("link", name="Sorted").click()
        expect(one.locator(".tile")).to_contain_text(TRICK)
        one.get_by_role("link", name="Finish").click()
        one.once("dialog", lambda dialog: dialog.accept())
        one.get_by_role("button", name="Withdraw").last.click()
        expect(one.locator("#counts")).to_contain_text("0 good · 0 faulty")
    rows = answer("labels", "list", "plates")["labels"][1:]
    assert [(row["images"], row["state"]) for row in rows] == [(1, "in use"), (2, "withdrawn")]
    assert rows[0]["marked_by"] == TRICK
