"""The bodies that clients send to /inspect."""

import base64
import json
from contextlib import suppress
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.line import Server
from coach_runtime.errors import InputError
from coach_runtime.station.uploads import read_upload
from tests.support.helpers import run

FORM = "multipart/form-data; boundary=edge"


def form(*fields):
    """Each field is its Content-Disposition's parameters, and its bytes."""
    head = b"--edge\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n"
    return b"".join(head % field for field in fields) + b"--edge--\r\n"


def content_of(body, kind):
    return read_upload(body, kind).by_view([""])[""]


def as_text(content):
    return base64.b64encode(content).decode()


WAYS = {
    "base64": lambda image: (base64.b64encode(image), "text/plain"),
    "base64 in lines": lambda image: (base64.encodebytes(image), ""),
    "base64 for URLs": lambda image: (base64.urlsafe_b64encode(image).rstrip(b"="), ""),
    "a data URL": lambda image: (f"data:image/png;base64,{as_text(image)}".encode(), ""),
    "JSON": lambda image: (json.dumps({"image": as_text(image)}).encode("utf-8-sig"), ""),
    "a file": lambda image: (form((b'name="x"; filename="a.png"', image)), FORM),
    "a form's text": lambda image: (form((b'name="image"', base64.b64encode(image))), FORM),
    "a plain form": lambda image: (urlencode({"image": as_text(image)}).encode(), ""),
}


@given(st.binary(min_size=30), st.sampled_from(sorted(WAYS)))
def test_every_way_gives_back_the_bytes(image, way):
    assert content_of(*WAYS[way](image)) == image


@given(st.binary(), st.sampled_from([b"", b"{", b"image=", b"--edge\r\n"]), st.booleans())
def test_any_body_is_read_or_refused(rest, start, is_form):
    with suppress(InputError):
        assert isinstance(content_of(start + rest, FORM * is_form), bytes)


def test_a_plain_pgm_is_not_taken_for_base64():
    pgm = b"P2\n4 4\n255\n" + b"200 " * 16
    assert content_of(pgm, "") == pgm


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (b'{"image": "http://camera/1.png"}', "", "JSON's image is not base64"),
        (b'{"img": "AAAA"}', "", "JSON has a field 'img'"),
        (b"{}", "", "body has 0 images"),
        (b'{"image": ', "", "starts as JSON does"),
        (form(*[(b'name="a"; filename="a"', b"1")] * 2), FORM, "body has 2 images"),
        (form((b'name="model"', b"other")), FORM, "form has a field 'model'"),
        (form((b'name="a"; filename="a"', b"1234"))[:-14], FORM, "form ends early"),
        (b"x", "multipart/form-data", "form cannot be read"),
    ],
)
def test_a_refusal_names_what_was_sent(body, kind, words):
    with pytest.raises(InputError, match=words):
        content_of(body, kind)


def test_each_body_gets_the_verdict_of_its_bytes(plates, tmp_path):
    image = plates.faulty()
    (file := tmp_path / "part.png").write_bytes(image)
    fields = "verdict", "score", "image_sha256"
    with Server(tmp_path / "log", plates.model) as server:
        _, expected = server.ask("/inspect", image)
        answers = [
            server.ask("/inspect", body, content_type=kind)[1]
            for body, kind in (way(image) for way in WAYS.values())
        ]
        options = "-s", "--noproxy", "*", "-F", f"file=@{file}", "-F", "part_id=Gehäuse 7"
        answers.append(json.loads(run("curl", *options, f"{server.url}/inspect").stdout))
        status, _ = server.ask(
            "/inspect?part_id=B", json.dumps({"part_id": 7, "image": as_text(image)})
        )
    assert {tuple(map(answer.get, fields)) for answer in answers} == {
        tuple(map(expected.get, fields))
    }
    assert (expected["verdict"], answers[-1]["part_id"], status) == ("nok", "Gehäuse 7", 400)
