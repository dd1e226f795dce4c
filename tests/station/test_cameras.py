"""Cameras, against mediamtx and Aravis's own simulator."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import belt, peers
from coach_runtime.images.decoding import open_image
from coach_runtime.images.encoding import encode_losslessly
from coach_runtime.station.cameras.base import CameraError
from coach_runtime.station.cameras.stream import FrameClock
from coach_runtime.station.parts import JudgedPart
from coach_runtime.station.station_file import CameraSettings
from coach_runtime.station.wiring import make_camera
from tests.station.support import soon

PASSWORD = "hunter2"


@contextmanager
def running(source, **settings):
    camera, stop = make_camera("top", CameraSettings(source=source, **settings)), threading.Event()
    thread = threading.Thread(target=camera.run, args=[stop])
    thread.start()
    try:
        yield camera
    finally:
        stop.set()
        thread.join()


def take(camera, seconds=10):
    part = JudgedPart("A")
    return open_image(camera.take(part, part.arrived + seconds).pixels)


def take_soon(camera):
    def attempt():
        try:
            return take(camera, 2)
        except CameraError:
            return None

    return soon(attempt)


@given(st.lists(st.floats(0, 0.19), min_size=50, max_size=50), st.floats(-1e5, 1e5))
def test_a_frame_that_was_held_up_is_known_to_be_old(delays, offset):
    clock = FrameClock()
    clock.add(offset, 10)
    for number, delay in enumerate(delays, 1):
        taken = 10 + 0.2 * number
        assert clock.add(taken - 10 + offset, taken + delay) == pytest.approx(taken, abs=0.006)


def test_a_stream_that_stays_behind_is_opened_again():
    clock = FrameClock()
    clock.add(0, 0)
    clock.add(1, 2)
    with pytest.raises(CameraError, match="fall behind"):
        clock.add(5, 6)


@pytest.mark.peers
def test_rtsp_gives_only_fresh_frames_and_comes_back(tmp_path, caplog):
    port, line = peers.free_port(), belt.Belt(tmp_path / "belt")
    address = f"rtsp://station:{PASSWORD}@127.0.0.1:{port}/top"
    with (
        peers.rtsp_server(tmp_path, port, PASSWORD) as server,
        line.camera("top", port) as source,
        running(address) as camera,
    ):
        take_soon(camera)
        for number in range(1, 6):
            line.bring(number)
            assert belt.number_in(take_soon(camera)) == number

        server.freeze()  # Frames of part 5 pile up, and come all at once after the trigger.
        time.sleep(0.8)
        line.bring(6)
        threading.Timer(0.3, server.thaw).start()
        assert belt.number_in(take_soon(camera)) == 6

        source.freeze()
        time.sleep(0.2)
        with pytest.raises(CameraError):
            take(camera, 0.5)
        source.thaw()
        server.kill()
        assert "is lost" in soon(lambda: camera.fault)
        server.start()
        line.bring(7)
        assert belt.number_in(take_soon(camera)) == 7

        with running(address.replace(PASSWORD, f"{PASSWORD}x")) as refused:
            soon(lambda: "401" in refused.fault)
    assert ("is lost" in caplog.text, PASSWORD in caplog.text) == (True, False)


def test_a_usb_camera_that_is_not_there_is_named():
    with running("usb:97") as camera:
        assert "top is lost: No such file" in soon(lambda: "lost" in camera.fault and camera.fault)


@pytest.fixture
def gige():
    with peers.Peer([peers.FAKE_GIGE, "--interface=127.0.0.1", "--serial=23817"]) as simulator:
        yield simulator


@pytest.mark.peers
def test_gige_exposes_one_frame_for_each_trigger_and_comes_back(gige):
    with running("gige:127.0.0.1", features={"Width": "128", "Height": "64"}) as camera:
        take_soon(camera)
        # The simulator's pattern moves by one for each frame that it takes.
        frames = [time.sleep(0.2) or np.asarray(take(camera), int)[..., 0] for _ in range(3)]
        assert frames[0].shape == (64, 128)
        assert np.array_equal(frames[0][:, 2:], frames[2][:, :-2])
        gige.kill()
        with pytest.raises(CameraError):
            take(camera, 0.3)
        gige.start()
        assert take_soon(camera).size == (128, 64)


@pytest.mark.peers
def test_a_camera_is_found_by_its_serial():
    from coach_runtime.station.cameras.genicam import Aravis

    Aravis.disable_interface("GigEVision")  # Its search is a broadcast, which would leave loopback.
    Aravis.enable_interface("Fake")
    try:
        with running("gige:1", features={"Width": "64"}) as camera:
            assert take_soon(camera).size == (64, 512)
        with running("gige:2") as camera:
            soon(lambda: "none has the serial 2. Found: 1" in camera.fault)
    finally:
        Aravis.disable_interface("Fake")
        Aravis.enable_interface("GigEVision")


@pytest.mark.peers
def test_a_wired_trigger_takes_the_frame_of_its_own_part(gige):
    with running("gige:127.0.0.1", trigger="Line0", features={"Width": "64"}) as camera:
        soon(lambda: not camera.fault)
        device = camera._camera
        assert device.get_trigger_source() == "Line0"
        with pytest.raises(CameraError, match="no fresh frame"):
            take(camera, 0.3)
        device.set_trigger("Software")  # The simulator has no wire, so this stands in for one.
        device.software_trigger()
        time.sleep(1)
        with pytest.raises(CameraError, match="no fresh frame"):
            take(camera, 0.3)
        threading.Timer(0.1, device.software_trigger).start()
        assert take(camera).size == (64, 512)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("pixel_format", "values", "colour"),
    [
        ("Mono8", np.full((8, 8), 125, np.uint8), (125, 125, 125)),
        ("Mono12", np.full((8, 8), 2000, "<u2"), (125, 125, 125)),
        ("BGR8", np.full((8, 8, 3), [10, 20, 200], np.uint8), (200, 20, 10)),
        ("BayerRG8", np.tile(np.uint8([[200, 20], [20, 10]]), (4, 4)), (200, 20, 10)),
        ("BayerGB8", np.tile(np.uint8([[20, 10], [200, 20]]), (4, 4)), (200, 20, 10)),
    ],
)
def test_each_pixel_format_gives_its_colours_in_the_log_too(pixel_format, values, colour):
    from coach_runtime.station.cameras.genicam import to_picture

    picture = to_picture(values.tobytes(), (8, 8), pixel_format)
    content, _ = encode_losslessly(picture)
    assert [open_image(one).getpixel((4, 4)) for one in (picture, content)] == [colour] * 2
