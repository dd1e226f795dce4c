"""`coach ui`, in a real browser."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import BIN, free_port, is_listening, wait_until

pytestmark = pytest.mark.browser


@pytest.fixture
def page(home, dataset, small_owlvit):
    (home / "datasets").mkdir(parents=True)
    dataset.rename(home / "datasets" / "parts")
    params = f"{{checkpoint: {small_owlvit}, image_size: 64, num_epochs: 2}}"
    (home / "coach.yaml").write_text(f"runner: local\nparams: {params}")
    port = free_port()
    # With SIGINT ignored, as in a shell's background job.
    command = ["sh", "-c", 'trap "" INT; exec "$0" ui "$1"', BIN / "coach", f"--port={port}"]
    with (
        subprocess.Popen(command) as server,
        sync_playwright() as playwright,
    ):
        try:
            wait_until(lambda: is_listening(port), 120)
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(base_url=f"http://127.0.0.1:{port}")
            page.set_default_timeout(60_000)
            yield page
        finally:
            server.terminate()
            try:
                server.wait(60)
            finally:
                server.kill()


def test_the_materialize_button_makes_a_scored_model(page, home):
    page.goto("/asset-groups")
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("dialog").get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name="Launch 1 run").click()
    wait_until(lambda: list(home.glob("runs/parts/*/report.html")), 240)
    page.goto("/assets/training_run")
    page.get_by_text("Show Markdown").first.click()
    expect(page.get_by_role("img", name="curves").first).to_be_visible(timeout=60_000)
