"""The log of real servers: its formats, its caps, and what other programs do to it."""

import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from benchmarks.line import Client, Server, read_parts
from coach_pipeline import ModelError
from coach_pipeline.triggers import line
from coach_runtime.station.log.database import KeptImage, LogDatabase, Retention
from coach_runtime.station.log.format import FORMAT_VERSION
from coach_runtime.station.log.history import count_parts, find_parts, kept_images
from coach_runtime.station.log.records import MAX_RESULT_BYTES, PART_COLUMNS, Record, encode_result
from coach_runtime.station.log.writer import PartLog
from tests.station.support import health, metric, soon
from tests.stored import LINE, LOG_2, LOG_3, LOG_4, unpack
from tests.support.helpers import answer, coach

DOCUMENTED = (
    "time, part_id, image_sha256, verdict, score, label, reason, model_version, model_sha256, "
    "milliseconds, file"
)
IMAGE_BYTES = 8192  # What a faulty plate takes of a disk. Good ones are padded to it.


@contextmanager
def opened(folder):
    with closing(sqlite3.connect(folder / "log.sqlite", isolation_level=None)) as database:
        yield database


def version_of(folder):
    with opened(folder) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def traced(part_id, folder):
    done = coach("trace", part_id, "--log", folder, "--json")
    return json.loads(done.stdout)["inspections"]


def send(server, part_id, frame):
    return server.ask(f"/inspect?part_id={part_id}", frame)[1]


def test_a_version_1_log_is_read_as_it_is_and_then_migrated_whole(home, plates, tmp_path):
    log = unpack(LINE, home).inspections("plates")

    def read():
        return traced("P-07", log), line.latest_drift(log)

    before = (part,), windows = read()
    rates, images = line.reject_rates(log), kept_images(log)
    assert (part["verdict"], part["image"], part["result"]) == (
        "nok",
        str(log / "images/8-nok.jpg"),
        None,
    )
    assert (sum(one["nok"] for one in rates), len(windows), len(images)) == (50, 1, 50)
    assert version_of(log) == 1

    # Two watched files, as version 1 left them. Then the last row is deleted, but not its image.
    (hot := tmp_path / "hot").mkdir()
    path = shutil.copy(log / "images/49-nok.jpg", hot / "judged.jpg")
    (hot / "waiting.png").write_bytes(plates.faulty())
    stamp = f"{path.stat().st_mtime_ns}-{path.stat().st_size}"
    with opened(log) as database:
        database.execute(
            "UPDATE parts SET file = ?, file_stamp = ? WHERE id = 49", (str(path), stamp)
        )
        database.execute("CREATE INDEX users_own ON parts (time)")
        database.execute("DELETE FROM parts WHERE id = 50")
    rows = read_parts(log, DOCUMENTED)
    with Server(log, "plates", "--watch", hot, f"--keep-gb={50 * 4096 / 1e9}") as server:
        soon(lambda: count_parts(log) > 49 and not health(server)["queue"])
    assert (version_of(log), read(), read_parts(log, DOCUMENTED)[:49]) == (4, before, rows)
    with opened(log) as database:
        assert database.execute("PRAGMA index_info(users_own)").fetchall()
    assert read_parts(log, "id, part_id")[48:] == [(49, "P-48"), (51, "waiting")]
    assert kept_images(log) == [log / "images/51-nok.png", *images[1:-2]]


def test_a_version_1_log_that_used_an_id_again_shows_no_other_parts_image(home):
    log = unpack(LINE, home).inspections("plates")
    garbled = "Gehäuse".encode().decode("latin-1")
    with opened(log) as database:
        database.execute(
            "UPDATE parts SET part_id = ?, image_sha256 = 'f' WHERE id = 50", [garbled]
        )
    assert [part["image"] for part in traced("Gehäuse", log)] == [None]


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("sample", [LOG_3, LOG_4], ids=lambda path: path.name)
def test_a_stations_stored_log_opens(home, sample, is_migrated):
    log = unpack(sample, home).inspections("line2")
    assert sample != LOG_4 or version_of(log) == FORMAT_VERSION, "store the new version too"
    if is_migrated:
        LogDatabase(log, Retention(10**9, 10**9, 1)).close()
    report = answer("shift-report", "line2", "--lot=L-1")
    assert (report["passed"], report["rejected"], report["errors"]) == (1, 1, 1)
    assert [verdict for (verdict,) in read_parts(log, "verdict")][:3] == ["ok", "nok", "error"]
    (part,) = traced("faulty", log)
    assert (part["job"], part["lot"], bool(part["acknowledged"])) == (1, "L-1", True)
    views = [(view["view"], view["verdict"], Path(view["image"]).name) for view in part["views"]]
    assert views == [("top", "nok", "2-nok.jpg"), ("side", "ok", "2-nok-1.jpg")]


@pytest.mark.parametrize("is_migrated", [False, True])
def test_the_stored_version_2_log_opens(home, is_migrated):
    log = unpack(LOG_2, home).inspections("plates")
    if is_migrated:
        LogDatabase(log, Retention(10**9, 10**9, 1)).close()
    assert [verdict for (verdict,) in read_parts(log, "verdict")] == [
        *("ok", "ok", "error", "nok", "ok")
    ]
    (part,) = traced("faulty", log)
    assert (len(part["result"]["regions"]), part["image"]) == (1, str(log / "images/4-nok.jpg"))
    assert [path.name for path in kept_images(log)] == ["4-nok.jpg", "3-error.jpg", "1-ok.jpg"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, plates):
    """Its `log` is apart from its messages, so that it can be deleted."""
    folder = tmp_path_factory.mktemp("logging")
    with Server(folder, plates.model, "--log", folder / "log") as server:
        server.log = folder / "log"
        yield server
    assert "Traceback" not in server.messages


def test_trace_shows_where_the_defect_was_and_the_image_of_an_escape(server, plates):
    answer = send(server, "spot", plates.faulty())
    assert traced("spot", server.log)[0]["result"] == {"regions": answer["regions"]}
    left, top, right, bottom = map(round, answer["regions"][0]["box"])
    shown = coach("trace", "spot", "--log", server.log).stdout
    assert f"at x {left} to {right}, y {top} to {bottom}" in shown
    for number in range(3):
        assert send(server, f"passed-{number}", plates.good())["verdict"] == "ok"
        assert traced(f"passed-{number}", server.log)[0]["image"]


def test_an_id_is_never_used_again(server, plates):
    send(server, "deleted", plates.faulty())
    last = count_parts(server.log)
    with opened(server.log) as database:
        database.execute("DELETE FROM parts")
    frame = plates.faulty()
    send(server, "next", frame)
    (part,) = find_parts(server.log, "next", None)
    assert (part["id"], part["image"].read_bytes()) == (last + 1, frame)


def test_rows_wait_for_another_programs_lock(server, plates):
    names = ["first", "second", "third"]
    with opened(server.log) as database:
        database.execute("BEGIN IMMEDIATE")
        answers = [send(server, name, plates.faulty()) for name in names]
        assert [(one["verdict"], one["logged"]) for one in answers] == [("nok", False)] * 3
        assert "Close the program" in health(server)["problems"][0]
        assert metric(server, "coach_unwritten_rows") == 3
    soon(lambda: not metric(server, "coach_unwritten_rows"))
    expected = [(one["part_id"], one["time"]) for one in answers]
    assert read_parts(server.log, "part_id, time")[-3:] == expected
    assert (bool(traced("third", server.log)[0]["image"]), health(server)["status"]) == (True, "ok")


def test_a_moved_or_deleted_log_is_replaced_and_reported(server, plates, tmp_path):
    send(server, "before", plates.faulty())
    last = count_parts(server.log)
    (server.log / "log.sqlite").rename(tmp_path / "log.sqlite")
    assert send(server, "moved", plates.faulty())["logged"]
    assert read_parts(tmp_path, "part_id")[-1] == ("before",)
    assert read_parts(server.log, "id, part_id") == [(last + 1, "moved")]
    shutil.rmtree(server.log.rename(tmp_path / "deleted"))
    assert send(server, "deleted", plates.faulty())["logged"]
    assert (count_parts(server.log), bool(traced("deleted", server.log)[0]["image"])) == (1, True)
    state = health(server)
    assert (state["status"], state["can_judge"]) == ("degraded", True)
    assert "deleted or moved" in state["problems"][0]


def test_the_caps_and_what_outlasts_a_restart(plates, tmp_path):
    (hot := tmp_path / "hot").mkdir()
    caps = f"--keep-gb={20 * IMAGE_BYTES / 1e9}", "--keep-every=10", "--max-log-gb=0.00028"
    server = Server(tmp_path / "log", plates.model, "--watch", hot, *caps)
    with server:
        (hot / "watched.png").write_bytes(plates.faulty())
        soon(lambda: server.logged("id"))
        for number in range(11):
            send(server, number, plates.faulty())
        client = Client(server.port)
        for number in range(13, 113):
            frame = plates.good().ljust(IMAGE_BYTES)
            assert client.ask(f"/inspect?part_id=P-{number}", frame)[1]["verdict"] == "ok"
        kept = sorted(int(path.name.split("-")[0]) for path in server.folder.glob("images/*"))
        assert kept == [*range(1, 13), 73, 83, 93, 103, *range(109, 113)]

        soon(lambda: ("P-13",) not in server.logged("part_id"))
        assert "--max-log-gb" in server.messages
        assert "It has every part since" in coach("trace", "P-13", "--log", server.folder).stderr
        with opened(server.folder) as database:
            database.execute("BEGIN IMMEDIATE")
            assert not send(server, "locked-out", plates.faulty())["logged"]
            server.process.terminate()
            server.process.wait()
    with server:
        assert send(server, "frozen", frame)["verdict"] == "error"
        assert send(server, "P-112", frame)["verdict"] == "ok"
        (tmp_path / "later.png").write_bytes(plates.good())
        (hot / "later.png").symlink_to(tmp_path / "later.png")
        soon(lambda: ("later",) in server.logged("part_id") and not health(server)["queue"])
    names = [name for (name,) in server.logged("part_id")]
    assert names[-5:] == ["P-112", "locked-out", "frozen", "P-112", "later"]
    assert (names[0], len(names) > 20) == ("watched", True)


def add(log, verdict, size=4096):
    row = dict.fromkeys(PART_COLUMNS) | {"time": "now", "verdict": verdict, "part_id": "\udcff"}
    return log.add(Record(row, [{"sha256": "m"}]), [KeptImage("", bytes(size), ".png")])


def test_each_verdict_has_its_share_of_the_cap_which_two_servers_keep(tmp_path):
    first, second = (PartLog(tmp_path, Retention(10**9, 20 * 4096, every)) for every in (3, 0))

    def kept():
        verdicts = [path.stem.split("-")[1] for path in tmp_path.glob("images/*")]
        return [verdicts.count(verdict) for verdict in ("ok", "error", "nok")]

    assert (add(second, "ok"), add(second, "nok", 21 * 4096), kept()) == (True, True, [0, 0, 0])
    for log, verdict, expected in (
        (second, "nok", [0, 0, 20]),
        (first, "ok", [4, 0, 16]),
        (second, "error", [4, 1, 15]),
        (first, "nok", [4, 1, 15]),
    ):
        for _ in range(30):
            add(log, verdict)
        assert kept() == expected
    assert len(find_parts(tmp_path, "\udcff", None)) == 122


def test_a_large_result_keeps_its_surest_findings():
    box = {"label": "pit", "box": [1, 2, 3, 4], "area": 4}
    masked = [box | {"score": 0.5, "segmentation": {"counts": "x" * MAX_RESULT_BYTES}}]
    assert json.loads(encode_result({"regions": masked}))["regions"] == [box | {"score": 0.5}]
    many = {
        "detections": [box | {"score": number} for number in range(1000)],
        "probabilities": {f"class {number}": number for number in range(1000)},
    }
    for name, found in many.items():
        text = encode_result({name: found})
        result = json.loads(text)
        assert MAX_RESULT_BYTES / 2 < len(text) <= MAX_RESULT_BYTES
        assert list(result[name]) == list(found)[result["omitted"] :][::-1]


def test_a_newer_or_damaged_log_is_left_alone(tmp_path):
    with opened(tmp_path) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    path = tmp_path / "log.sqlite"
    for content, words in ((path.read_bytes(), "Upgrade coach"), (b"junk" * 99, "not a database")):
        path.write_bytes(content)
        log = PartLog(tmp_path, Retention(10**9, 0, 0))
        assert not add(log, "ok")
        assert (words in log.problems["rows"], path.read_bytes()) == (True, content)
        with pytest.raises(ModelError, match=words):
            find_parts(tmp_path, "", None)
