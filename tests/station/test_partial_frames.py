"""Frames that a camera or a writer leaves half empty, and files that are no parts."""

import json
import time

import pytest
from PIL import Image

from benchmarks.line import Server
from coach_pipeline.home.exported_folder import export_version
from coach_runtime.station.arrivals import Arrivals
from coach_runtime.station.file_events import FileEvents
from tests.station.support import saved, soon
from tests.stored import UNKNOWN, unpack
from tests.support.helpers import coach


@pytest.fixture
def newest(home):
    return unpack(UNKNOWN, home)


def frame_of(newest):
    return Image.open(newest.folder / "new/spot/00.jpg").convert("RGB")


@pytest.mark.parametrize("model", ["anomaly", "classifier", "compact"])
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_rows_of_zeros_are_an_error(newest, tmp_path, model, share):
    frame = frame_of(newest)
    frame.paste(0, (0, round(frame.height * (1 - share)), *frame.size))
    frame.save(tmp_path / "half.png")
    answer = json.loads(coach("predict", model, tmp_path / "half.png", "--format=verdicts").stdout)
    assert (answer["verdict"], "empty band of rows" in answer["reason"]) == ("error", True)


def test_a_half_written_file_waits_for_the_rest_and_clutter_is_no_part(newest, tmp_path):
    (hot := tmp_path / "hot").mkdir()
    frame = frame_of(newest)
    kinds = {"bmp": "BMP", "tif": "TIFF", "ppm": "PPM", "late.bmp": "BMP"}
    files = {hot / f"{suffix}.{suffix}": saved(frame, kind) for suffix, kind in kinds.items()}
    with Server(tmp_path / "log", "anomaly", "--watch", hot) as server:
        for path, content in files.items():
            half = len(content) // 2
            path.write_bytes(content[:half].ljust(len(content), b"\0"))
        for name in (
            "@eaDir/a.png/SYNOPHOTO_THUMB_M.png",
            "#recycle/old.png",
            "$RECYCLE.BIN/b.png",
        ):
            (hot / name).parent.mkdir(parents=True)
            frame.save(hot / name)
        time.sleep(3)
        assert server.logged("part_id") == []
        path.write_bytes(content)
        soon(lambda: len(server.logged("part_id")) >= 4)
        whole = server.ask("/inspect", content)[1]
        rows = server.logged("part_id, verdict, image_sha256")[:-1]
    assert rows[0] == ("late.bmp.late", whole["verdict"], whole["image_sha256"])
    assert sorted(row[:2] for row in rows[1:]) == [(n, "error") for n in ("bmp", "ppm", "tif")]


def test_a_file_that_a_scan_finds_emptied_for_its_rewrite_stays_one_part(tmp_path):
    path = tmp_path / "part.bmp"
    lost = []
    arrivals = Arrivals(FileEvents(), 1e6, lambda *loss: lost.append(loss))
    whole = b"x" * 400
    for content in (whole[:200].ljust(300, b"\0"), b"", whole):
        path.write_bytes(content)
        arrivals.add_found(str(path), None, was_waiting=False)
    assert ([one.content for one in arrivals.backlog.all()], lost) == ([whole], [])


@pytest.mark.parametrize(("options", "name"), [((), "anomaly"), (("--name=lid",), "lid")])
def test_an_exported_folder_is_served_under_its_datasets_name(newest, tmp_path, options, name):
    export_version(newest.registry("anomaly"), 1, tmp_path / "model")
    with Server(tmp_path / "log", tmp_path / "model", *options) as server:
        statuses = [server.ask(f"/v2/models/{one}/ready")[0] for one in (name, "model", "other")]
        assert (statuses, server.ask("/status")[1]["name"]) == ([200, 200, 404], name)
