"""Takes a review batch through the real Label Studio, as docs/drift.md says to.

Usage: python -m benchmarks.label_studio PROGRAM, where that is `label-studio` in an environment of
its own. The batch has a JPEG, a TIFF and a turned JPEG, all synthetic. It needs Chromium.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image
from playwright.sync_api import Page

from benchmarks.browser import chromium
from benchmarks.deployment import wait_until
from benchmarks.measure import coach
from coach_pipeline.home.layout import Home
from coach_runtime.storage import file_sha256

USER, PASSWORD = "labeller@example.com", "only-for-this-trial"
OFFLINE = {"SENTRY_DSN": "", "COLLECT_ANALYTICS": "false", "LATEST_VERSION_CHECK": "false"}


def write_new_images(dataset: Path, folder: Path) -> None:
    folder.mkdir()
    plain, scan, turned, *_ = map(Image.open, sorted(dataset.glob("unlabeled/*.jpg")))
    plain.save(folder / "plain.jpg", quality=95)
    scan.save(folder / "scan.tif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.jpg", quality=95, exif=exif)


@contextmanager
def label_studio(program: str, batch: Path, data: Path) -> Iterator[str]:
    """Run it with the batch as its document root, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED": "true",
        "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT": str(batch),
        "LABEL_STUDIO_BASE_DATA_DIR": str(data),
    }
    options = ["--no-browser", "--internal-host=127.0.0.1", f"--port={port}"]
    options += [f"--username={USER}", f"--password={PASSWORD}"]

    def is_up() -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    environment = os.environ | OFFLINE | variables
    with subprocess.Popen([program, "start", *options], env=environment, stdout=sys.stderr) as app:
        try:
            wait_until(is_up, 600)
            yield f"http://127.0.0.1:{port}"
        finally:
            app.terminate()


def label_and_export(page: Page, batch: Path) -> bytes:
    """Set a project up with the calls that its pages make, and submit each task in the editor."""
    page.goto("/user/login/")
    page.fill("#email", USER)
    page.fill("#password", PASSWORD)
    page.click("button[type=submit]")

    def post(path: str, data: object) -> Any:
        response = page.request.post(path, data=data)
        if not response.ok:
            sys.exit(f"{path}: {response.text()}")
        return response.json()

    view = (batch / "label-studio.xml").read_text()
    project = post("/api/projects/", {"title": "review", "label_config": view})["id"]
    post("/api/storages/localfiles/", {"project": project, "path": str(batch / "images")})
    post(f"/api/projects/{project}/import", json.loads((batch / "label-studio.json").read_text()))
    for task in page.request.get(f"/api/tasks/?project={project}").json()["tasks"]:
        page.goto(f"/projects/{project}/data?task={task['id']}")
        loaded = "[...document.images].find(one => one.alt == 'image' && one.naturalWidth)"
        size = page.wait_for_function(loaded).evaluate(
            "one => [one.naturalWidth, one.naturalHeight]"
        )
        with page.expect_response(lambda response: "/annotations" in response.url):
            page.get_by_role("button", name="Submit").first.click()
        print(f"{task['data']['image']} shows at {size[0]} x {size[1]}.")
    return page.request.get(f"/api/projects/{project}/export?exportType=COCO").body()


def main(program: str, root: Path) -> None:
    os.environ["COACH_HOME"] = str(root / "home")
    dataset, new, batch, export = (root / name for name in ("parts", "new", "batch", "coco.zip"))
    coach("synthetic", dataset)
    coach("train", dataset, "--set=preset=fast")
    write_new_images(dataset, new)
    coach("review", "parts", new, "--out", batch)
    with label_studio(program, batch, root / "data") as address, chromium() as browser:
        export.write_bytes(label_and_export(browser.new_page(base_url=address), batch))
    coach("labels", "add", "parts", export)

    (added,) = Home().labels("parts").in_use()
    names = {file_sha256(path): path.name for path in new.iterdir()}
    if names.keys() != {sample.sha256 for sample in added.samples}:
        sys.exit("The labels did not go to the three original files.")
    drawn = json.loads((batch / "prelabels.coco.json").read_text())
    for sample in added.samples:
        (image,) = (one for one in drawn["images"] if sample.sha256[:8] in one["file_name"])
        before = [one["bbox"] for one in drawn["annotations"] if one["image_id"] == image["id"]]
        after = [annotation.box_xywh for annotation in sample.annotations]
        shown = ([[round(value) for value in box] for box in boxes] for boxes in (before, after))
        print("{}: pre-labelled {}, and added {}.".format(names[sample.sha256], *shown))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
