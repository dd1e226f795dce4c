"""`coach sort` as its page calls it."""

import base64
import io
import os
from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image

from benchmarks.line import Client
from benchmarks.sort_server import SortServer
from coach_pipeline.sorting import workspace
from coach_pipeline.stages.project import Project
from coach_runtime.station.marks import Marks
from tests.stored import LINE, unpack
from tests.support.helpers import answer, coach, hashes_below
from tests.support.pictures import save_noise


def test_a_folder_with_nothing_to_sort_is_refused_with_the_fix(tmp_path, dataset, monkeypatch):
    def error(*arguments):
        done = coach("sort", "--port=0", *arguments)
        assert done.exit_code == 1
        return done.stderr

    (empty := tmp_path / "empty").mkdir()
    assert "no images in" in error(empty)
    assert "neither a folder nor a dataset" in error(tmp_path / "missing")
    assert f"Put new photos in {dataset / 'unlabeled'}" in error(dataset)
    assert "needs a token" in error(empty, "--host=0.0.0.0")
    monkeypatch.setattr(workspace, "MAX_PHOTOS", 2)
    for number in range(3):
        save_noise(empty / f"{number}.png")
    assert "has 3 photos to sort, and the limit is 2" in error(empty)


def test_the_page_follows_the_servers_rules_for_access_and_records_who_answered(home):
    stored = unpack(LINE, home)
    with SortServer(home, "plates", COACH_TOKEN="secret") as server:
        ask = partial(Client(server.port).ask, content_type="application/json")
        login = "Basic " + base64.b64encode(b"anna:secret").decode()
        state = "/state?dataset=plates&collection=batch-1"
        for path in ("/", "/page/sort.js", state):
            assert (ask(path)[0], ask(path, authorization=login)[0]) == (401, 200)
        assert ask(state, authorization=login, origin="http://other.example")[0] == 403
        for other in ("dataset=sorted&collection=photos", "dataset=plates&collection=batch-../1"):
            assert ask(f"/state?{other}", authorization=login)[0] == 400

        (photo, *_) = ask(state, authorization=login)[1]["next"]
        body = f'{{"seen": {{"{photo["sha256"]}": ""}}, "kind": "GOOD"}}'
        assert ask(state.replace("state", "answers"), body, authorization=login)[0] == 200
    new = stored.labels("plates").sets()[-1]
    assert (new.added.user, new.classes) == ("anna at 127.0.0.1", ["good"])
    assert new.samples[0].read()


def test_marks_are_accepted_overruled_and_rejected(home):
    stored = unpack(LINE, home)
    for number in range(3):
        image = (home / f"line/dim/{number:02}.jpg").read_bytes()
        Marks(stored.inspections("sorted")).add(image, ".jpg", "nok", "anna")

    def states():
        return [one["state"] for one in answer("labels", "marks", "sorted", "--all")["marks"]]

    with SortServer(home, "sorted") as server:
        first, second, third = server.whole_state(collection="marks")["next"]
        assert first["mark"] == {"verdict": "nok", "by": "anna"}
        good = server.ask("state", collection="marks")["kinds"]["good"][0]
        server.answer([first], "spot", collection="marks")
        server.answer([second], good, collection="marks")
        reply = server.ask("reject-mark", {}, collection="marks", sha256=third["sha256"])
        assert (states(), reply["state"]["waiting"]) == (["accepted", "labelled", "rejected"], 0)
        server.ask("undo", {}, collection="marks", token=reply["token"])
        assert states()[2] == "waiting"
        with pytest.raises(RuntimeError, match="one line, of at most 60"):
            server.answer([third], "x" * 61, collection="marks")
    train = Project(stored, "sorted", {}).dataset.labels.splits["train"]
    classes = {sample.sha256: train.class_of(sample) for sample in train.samples}
    assert [classes.get(one["sha256"]) for one in (first, second, third)] == ["spot", good, None]


@pytest.mark.weights
def test_files_as_people_save_them_are_shown_upright_and_the_rest_are_listed(home, tmp_path):
    (folder := tmp_path / "Fotos 'März'").mkdir()
    ramp = np.tile(np.linspace(0, 4095, 90), (60, 1))
    Image.fromarray(ramp.astype(np.uint16)).save(folder / "mono12.tif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = Image.fromarray((ramp / 16).astype(np.uint8)).transpose(Image.Transpose.ROTATE_90)
    turned.save(folder / "turned.JPG", exif=exif)
    save_noise(folder / "monday/a.png")
    (folder / "copy.png").write_bytes((folder / "monday/a.png").read_bytes())
    Image.new("RGB", (1, 1)).save(folder / "dot.bmp")
    bad = {
        "cut.jpg": (folder / "turned.JPG").read_bytes()[:-30],
        "empty.png": b"",
        "phone.heic": b"x",
    }
    for name, content in (bad | {".hidden.jpg": b"", "notes.txt": b"hello"}).items():
        (folder / name).write_bytes(content)
    before = hashes_below(folder)
    os.mkfifo(folder / "pipe.jpg")

    with SortServer(home, folder) as server:
        photos = {one["name"]: one for one in server.whole_state()["next"]}
        assert len(photos) == 4
        assert dict(server.ask("summary")["unreadable"]).keys() == {*bad, "pipe.jpg"}
        for name in ("mono12.tif", "turned.JPG"):
            jpeg = server.ask("picture", sha256=photos[name]["sha256"], side=1000)
            shown = np.asarray(Image.open(io.BytesIO(jpeg)).convert("L"))
            assert shown == pytest.approx(ramp / 16, abs=6)
        assert not list((home / "datasets").iterdir())  # Or the sensor would train it.
        (folder / "pipe.jpg").unlink()
        server.answer([photos["dot.bmp"]], None)
        assert hashes_below(folder) == before

        save_noise(folder / "empty.png", (50, 40))
        (folder / "turned.JPG").rename(folder / "renamed.jpg")
        server.ask("open", {})
        state = server.whole_state()
        assert (state["waiting"], state["unreadable"], state["counts"]) == (4, 2, {"left-out": 1})
        assert "renamed.jpg" in [photo["name"] for photo in state["next"]]
