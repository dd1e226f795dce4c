"""One real server, asked as its clients ask."""

import base64
import hashlib
import json
import select
import socket
from contextlib import ExitStack
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from benchmarks.line import Server
from coach_pipeline import load_model
from tests.station.support import metric, paused, saved, soon
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach

QUEUE = 3


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(RELEASE, tmp_path_factory.mktemp("served") / "home")


@pytest.fixture(scope="module")
def server(released):
    limits = "--max-megabytes=1", "--max-megapixels=1", f"--max-queue={QUEUE}"
    folder = released.folder / "inspections/parts"
    with Server(folder, "parts", *limits, COACH_HOME=str(released.folder)) as running:
        yield running
    assert "Traceback" not in running.messages


@pytest.fixture
def photo(released):
    return min(released.datasets.glob("parts/valid/*.jpg"))


@pytest.fixture
def expected(released, photo):
    return load_model(released.registry("parts").current).inspect(photo).to_dict()


def test_the_answer_is_the_librarys_and_predicts_and_is_logged(released, server, photo, expected):
    status, answer = server.ask("/inspect?part_id=A%2F1%27", photo.read_bytes())
    assert (status, answer["verdict"], answer["model_version"]) == (200, "nok", 1)
    assert expected.items() <= answer.items()
    done = coach("predict", released.registry("parts").current, photo, "--format=verdicts")
    assert json.loads(done.stdout) == {"file": str(photo), **expected}
    sha256 = hashlib.sha256(photo.read_bytes()).hexdigest()
    row = server.logged("part_id, image_sha256, verdict, score, model_version, time")[-1]
    assert row == ("A/1'", sha256, "nok", expected["score"], 1, answer["time"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "not an image"),
        (saved(Image.effect_noise((99, 99), 50), "JPEG")[:2000], "truncated"),
        (saved(Image.new("L", (99, 99), 2)), "black"),
        (saved(Image.new("L", (99, 99), 255)), "blown out"),
        (saved(Image.new("L", (99, 99), 128)), "blank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_an_error(server, body, reason):
    status, answer = server.ask("/inspect", body, x_part_id="bad")
    assert (status, answer["verdict"], reason in answer["reason"]) == (200, "error", True)
    assert server.logged("part_id, verdict")[-1] == ("bad", "error")


def test_what_is_past_a_limit_is_refused_and_logged(server, photo):
    for status, path, body, headers in (
        (413, "/inspect", b"", {"content_length": str(10**12)}),
        (413, "/inspect", iter([bytes(600_000)] * 2), {}),
        (413, "/inspect", saved(Image.new("1", (1001, 1000))), {}),
        (413, "/inspect", b"P5 90000 90000 255 ", {}),
        (400, f"/inspect?part_id={'x' * 201}", photo.read_bytes(), {}),
        (400, "/inspect", b"--x", {"content_type": "multipart/form-data; boundary=x"}),
    ):
        given, answer = server.ask(path, body, **headers)
        assert (given, answer["verdict"]) == (status, "error")
        assert server.logged("reason")[-1] == (answer["reason"],)


def test_a_parameter_that_would_be_ignored_is_refused_and_logged(server, photo):
    data = [base64.b64encode(photo.read_bytes()).decode()]
    request = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": data}]}
    infer = "/v2/models/parts/infer"
    for path, fields, words in (
        ("/inspect?model=other", None, "Unknown parameter 'model'"),
        ("/inspect?part_id=1&camera=", None, "Unknown parameter 'camera'"),
        ("/inspect?partid=1", None, "Did you mean 'part_id'"),
        ("/inspect?part_id=1&part_id=2", None, "more than once"),
        ("/inspect?by_hand=perhaps", None, "true or false"),
        (f"{infer}?deadline_ms=5", {}, "Unknown parameter 'deadline_ms'"),
        (infer, {"parameters": {"timeout": 5}}, "parameters.timeout"),
        (infer, {"model_name": "other"}, "has only parts"),
    ):
        body = photo.read_bytes() if fields is None else json.dumps(request | fields)
        status, answer = server.ask(path, body)
        assert (status, answer["verdict"], words in answer["reason"]) == (400, "error", True)
        assert server.logged("reason")[-1] == (answer["reason"],)
    assert server.ask(infer, json.dumps(request | {"model_name": "parts"}))[0] == 200


def test_a_part_id_is_the_same_in_the_header_and_in_the_query(server, photo):
    for part_id, encoding in (("Gehäuse-零件", "utf-8"), ("Größe 5%", "latin-1")):
        given = part_id.encode(encoding)
        server.ask("/inspect", photo.read_bytes(), x_part_id=given)
        server.ask(f"/inspect?part_id={quote(given)}", photo.read_bytes())
        assert server.logged("part_id")[-2:] == [(part_id,)] * 2
        found = json.loads(coach("trace", part_id, "--log", server.folder, "--json").stdout)
        assert len(found["inspections"]) == 2


def upload(stack, server, length, sent):
    """Begin a request, with `sent` of its body."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
    head = f"POST /inspect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + sent)
    return connection


def test_stalled_uploads_take_no_place_and_only_so_much_memory(server, photo):
    with ExitStack() as stack:
        stalled = [upload(stack, server, 10**6, bytes(900_000)) for _ in range(QUEUE + 1)]
        (ended,), _, _ = select.select(stalled, [], [], 20)
        assert ended.recv(12) == b"HTTP/1.1 503"
        assert metric(server, "coach_queue") == 0
        assert server.ask("/inspect", photo.read_bytes())[0] == 200
        rows = len(server.logged("id"))
    soon(lambda: len(server.logged("id")) == rows + QUEUE)


def test_a_full_queue_is_refused_until_it_has_room(server, photo):
    body = photo.read_bytes()
    with ExitStack() as stack:
        with paused(server):  # So that all are whole before the first is judged.
            sent = [upload(stack, server, len(body), body) for _ in range(4 * QUEUE)]
        statuses = {connection.recv(12)[-3:] for connection in sent}
    assert statuses == {b"200", b"503"}
    assert server.ask("/inspect", body)[0] == 200


def test_metrics_health_and_openapi(server, photo):
    def rejected():
        families = text_string_to_metric_families(server.ask("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return next(s.value for s in samples if s.labels == {"verdict": "nok"})

    before = rejected()
    answer = server.ask("/inspect", photo.read_bytes())[1]
    assert (rejected(), server.ask("/health")[1]["status"]) == (before + 1, "ok")
    documented = server.ask("/openapi.json")[1]["components"]["schemas"]["Result"]["properties"]
    assert answer.keys() - documented.keys() == {"detections"}


def test_tritons_client(server, photo, expected):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    assert all([client.is_server_live(), client.is_server_ready(), client.is_model_ready("parts")])
    assert not client.is_model_ready("parts", "2")
    assert client.get_model_metadata("parts")["inputs"][0]["name"] == "image"

    files = triton.InferInput("image", [2], "BYTES")
    files.set_data_from_numpy(np.array([photo.read_bytes(), b"junk"], object))
    result = client.infer("parts", [files], model_version="1", request_id="T7")
    assert result.as_numpy("verdict").tolist() == [b"nok", b"error"]
    assert result.as_numpy("score").tolist() == pytest.approx([expected["score"], 1])
    assert expected.items() <= json.loads(result.as_numpy("result")[0]).items()
    assert server.logged("part_id")[-1] == ("T7",)

    pixels = np.asarray(Image.open(photo).convert("RGB"))
    raw = triton.InferInput("image", list(pixels.shape), "UINT8").set_data_from_numpy(pixels)
    wanted = [triton.InferRequestedOutput("score", binary_data=False)]
    (score,) = client.infer("parts", [raw], outputs=wanted).get_response()["outputs"]
    assert score["data"] == [expected["score"]]
    with pytest.raises(InferenceServerException, match="has only parts"):
        client.infer("other", [files])
    with pytest.raises(InferenceServerException, match="Unknown output 'boxes'"):
        client.infer("parts", [files], outputs=[triton.InferRequestedOutput("boxes")])


def test_other_sites_are_refused(server, photo):
    assert server.ask("/inspect", photo.read_bytes(), origin="http://example.com")[0] == 403
    assert server.ask("/status", host="example.com")[0] == 403


def test_another_address_needs_a_token(released, tmp_path, photo):
    current = released.registry("parts").current
    assert "COACH_TOKEN" in coach("serve", current, "--host=0.0.0.0").stderr
    with Server(tmp_path, current, COACH_TOKEN="secret") as server:
        basic = f"Basic {base64.b64encode(b'anyone:secret').decode()}"
        given = ("", "Bearer wrong", "Basic é", "secret", "Bearer secret", basic)
        statuses = [server.ask("/inspect", photo.read_bytes(), authorization=a)[0] for a in given]
        assert statuses == [401, 401, 401, 401, 200, 200]
        assert [server.ask(path)[0] for path in ("/", "/v2/health/ready")] == [401, 200]


def test_mistakes_at_the_start_name_their_cause(released, server):
    current = released.registry("parts").current
    for arguments, words in (
        (["missing"], "neither a model's folder"),
        ([released.registry("puzzles").current, "--port=0"], "gives no verdicts"),
        ([current, f"--port={server.port}"], "already in use"),
        ([current, "--watch=missing"], "not a folder"),
        ([current, f"--watch={released.folder}", f"--log={server.folder}"], "is inside"),
    ):
        done = coach("serve", *arguments)
        assert (done.exit_code, words in done.stderr) == (1, True), done.stderr
