import re
import threading
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coach_runtime.errors import SettingsError
from coach_runtime.station.jobs import Jobs
from coach_runtime.station.live_model import Place
from coach_runtime.station.station_file import read_station_file
from tests.station.support import Cell, soon
from tests.stored import FORMATS
from tests.support import manual
from tests.support.helpers import coach

SAMPLE = (FORMATS / "station-1.yaml").read_text()


@pytest.fixture
def read(tmp_path, plates, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(plates.model.parents[2]))
    monkeypatch.setenv("BROKER_PASSWORD", "from outside")

    def read(text):
        (tmp_path / "station.yaml").write_text(text, errors="replace")
        return read_station_file(tmp_path / "station.yaml")

    return read


def test_the_stored_sample_opens(read, plates):
    file = read(SAMPLE)
    assert (file.name, file.deadline_ms, list(file.jobs)) == ("line2", 500, [1, 2])
    assert file.jobs[2]["top"] == Place("plates", plates.model)
    assert [camera.kind for camera in file.cameras.values()] == ["rtsp", "gige"]
    assert (file.modbus.address, file.opcua.address) == ("0.0.0.0", "127.0.0.1")
    assert file.mqtt.password.get_secret_value() == "from outside"
    assert "hunter2" not in repr(file)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("deadline_ms", "deadline", 3, "Did you mean 'deadline_ms'"),
        ("500", "0.5 s", 3, "must be a valid number"),
        ("line2", "../line2", 2, "Write a name"),
        ("rtsp:", "http:", 5, "Write rtsp://HOST/PATH, usb:0"),
        ("hunter2", "hunter2/x", 5, "%2F"),
        ("latency_ms: 150", "trigger: Line1", 5, "Only a gige camera"),
        ("gige:23817", "replay:nowhere", 6, "nowhere is no folder"),
        ("side: sorted", "sied: sorted", 9, "Did you mean 'side'"),
        ("side: sorted", "side: hinges", 9, "neither a model's folder nor promoted"),
        ("side: sorted", "side: {model: sorted, golden: .}", 9, "is no golden sample"),
        ("side: sorted", "side: {model: sorted, shadow: new}", 9, "at jobs.2.side.shadow: new"),
        ("side: sorted", "side: {modle: sorted}", 9, "Did you mean 'model'"),
        ("deadline_ms: 500", "shifts: [6:00, 25:00]", 3, "such as 06:00"),
        ("deadline_ms: 500", "timezone: Berlin", 3, "Europe/Berlin"),
        ("  2:", "  01:", 9, "Another job has this number"),
        ("  2:", "  1:", 9, "1 is set twice"),
        ("  2:", "  70000:", 9, "65535"),
        ("allow: [10.0.0.5, 10.0.1.0/24]", "host: 0.0.0.0", 10, "under `allow`"),
        ("10.0.0.5", "plc", 10, "an address such as"),
        ("opcua:", "opcua: {port: 5020}", 11, "Modbus has this port"),
        ("opcua:", "opcua: {username: plc}", 11, "needs `password` too"),
        ("opcua:", "opcua: {username: a, password: b, allow: 10.0.0.5}", 11, "plain text"),
        ("BROKER_PASSWORD", "UNSET", 15, "UNSET is not set"),
        ('stream"', "stream", 6, "indented with spaces"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_never_with_a_password(read, old, new, line, words):
    with pytest.raises(SettingsError) as refusal:
        read(SAMPLE.replace(old, new, 1))
    message = str(refusal.value)
    assert (f"station.yaml, line {line}" in message, words in message) == (True, True), message
    assert "hunter2" not in message


def test_a_newer_file_is_refused(read):
    with pytest.raises(SettingsError, match="Upgrade coach"):
        read(SAMPLE.replace("version: 1", "version: 2"))


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, len(SAMPLE)), st.integers(0, 30), st.text("[]{}:,-&*!\n\"'01a ~\0", max_size=4)
)
def test_any_edit_gives_a_station_or_a_message(read, start, length, text):
    with suppress(SettingsError):
        assert read(SAMPLE[:start] + text + SAMPLE[start + length :]).jobs


def test_doctor_times_each_job_and_names_what_is_wrong(plates, tmp_path):
    cell = Cell(tmp_path, plates)
    done = coach("doctor", "--station", cell.file)
    assert done.exit_code == 0, done.stdout
    assert all(w in done.stdout for w in ("frame of 64 x 64", "within the deadline", "Modbus can"))
    cell.file.write_text(cell.file.read_text().replace("20000", "0.01"))
    assert "past the deadline of 0.01" in coach("doctor", "--station", cell.file).stdout
    for frame in tmp_path.glob("top/*"):
        frame.unlink()
    done = coach("doctor", "--station", cell.file)
    assert (done.exit_code, "top has no images" in done.stdout) == (1, True)


def test_a_job_that_is_not_in_memory_is_not_ready_until_it_is_loaded(plates, monkeypatch):
    monkeypatch.setattr("coach_runtime.station.jobs._MAX_MODELS", 1)
    places = {number: {"top": Place(f"model {number}", plates.model)} for number in (1, 2)}
    jobs = Jobs(places | {3: {"top": Place("gone", plates.model / "gone")}}, "cpu", "auto")
    jobs.want(2)
    assert (jobs.find(2), "still loading" in jobs.why_not_loaded(2)) == (None, True)
    stop = threading.Event()
    threading.Thread(target=jobs.maintain, args=[stop], daemon=True).start()
    assert soon(lambda: jobs.find(2))["top"].facts["name"] == "model 2"
    jobs.want(3)
    assert "Job 3 does not load" in soon(lambda: jobs.fault(3))
    stop.set()
    assert [model.name for model in jobs.models] == ["model 2"]


def test_the_manuals_file_is_accepted(read, monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", "hunter2")
    (text,) = (e.text for e in manual.examples() if (e.page, e.language) == ("station", "yaml"))
    file = read(re.sub(r"brackets|hinges(-side)?", "plates", text))
    assert file.cameras["top"].address == "rtsp://viewer:hunter2@camera1/stream"
