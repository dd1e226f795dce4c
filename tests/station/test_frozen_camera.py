"""A frame that comes again, as a real server takes it."""

import base64
import json

import pytest
from PIL import PngImagePlugin

from benchmarks.line import Server
from tests.station.support import health, saved


@pytest.fixture(scope="module")
def server(tmp_path_factory, plates):
    with Server(tmp_path_factory.mktemp("frozen"), plates.model) as running:
        yield running


def verdicts(server, *requests):
    return [server.ask(f"/inspect?{query}", frame)[1]["verdict"] for query, frame in requests]


def test_the_same_pixels_under_a_new_id_are_an_error_whatever_the_file(server, plates):
    frame, stamp = plates.good(), PngImagePlugin.PngInfo()
    stamp.add_text("time", "12:00:01")
    files = [frame, frame, saved(frame, pnginfo=stamp), saved(frame, "BMP"), plates.good()]
    requests = [(f"part_id=A{number}", file) for number, file in enumerate(files)]
    assert verdicts(server, *requests) == ["ok", "error", "error", "error", "ok"]
    assert verdicts(server, *requests[:2]) == ["ok", "error"]  # Each is tried again.
    assert "frozen" in server.logged("reason")[-1][0]


def test_a_try_by_hand_or_with_no_id_is_no_repeat_and_makes_none(server, plates):
    frame = plates.good()
    tries = [("part_id=a.png&by_hand=true", frame), ("", frame)]
    assert verdicts(server, *tries, ("part_id=B", frame), *tries) == ["ok"] * 5


def test_a_nok_stays_nok(server, plates):
    frame = plates.faulty()
    assert verdicts(server, ("part_id=C1", frame), ("part_id=C2", frame)) == ["nok", "nok"]


def test_the_open_inference_protocol_has_the_same_rule(server, plates):
    data = [base64.b64encode(plates.good()).decode()]
    inputs = [{"name": "image", "shape": [1], "datatype": "BYTES", "data": data}]
    for part_id, verdict in (("D1", "ok"), ("D2", "error"), ("D1", "ok")):
        body = json.dumps({"id": part_id, "inputs": inputs})
        answer = server.ask("/v2/models/plates/infer", body)[1]
        assert answer["outputs"][0]["data"] == [verdict]


def test_stale_buffers_are_errors_and_health_says_so_until_a_part_is_judged(server, plates):
    buffers = [plates.good() for _ in range(3)]
    requests = [(f"part_id=E{number}", buffers[number % 3]) for number in range(8)]
    assert verdicts(server, *requests[:7]) == ["ok"] * 3 + ["error"] * 4
    assert health(server)["status"] == "ok"
    assert verdicts(server, requests[7], ("by_hand=1", buffers[0])) == ["error", "ok"]
    state = health(server)
    assert (state["status"], state["can_judge"]) == ("degraded", False)
    assert "The last 5 parts" in state["problems"][0]
    verdicts(server, ("part_id=E8", plates.faulty()))
    assert (health(server)["status"], health(server)["can_judge"]) == ("ok", True)
