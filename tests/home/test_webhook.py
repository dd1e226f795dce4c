"""No event is lost to an outage or a kill. The webhook is a server on loopback."""

import json
import os
import re
import shutil
import socket
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import dagster as dg
import pytest

from coach_pipeline.definitions import defs
from coach_pipeline.home import webhook as sending
from coach_pipeline.home.layout import Home
from coach_pipeline.home.webhook import UnsentEvent, notify, send_waiting
from coach_pipeline.home.webhook_formats import format_for
from coach_pipeline.triggers import line
from coach_pipeline.triggers.status import status_of
from tests.stored import FORMATS, LINE, unpack
from tests.support.helpers import coach, read_json
from tests.support.kills import is_killed_at


@pytest.fixture
def peer(monkeypatch):
    """A webhook whose `status` is a function of the body. It keeps the bodies that it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.status(body)
            (server.accepted if status == 204 else server.refused).append(body)
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.accepted, server.refused = lambda body: 204, [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("COACH_WEBHOOK", f"http://127.0.0.1:{server.server_port}/secret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def messages(bodies):
    return [body["message"] for body in bodies]


def waiting(home):
    return sorted(home.glob("state/webhook/*.json"))


def let_time_pass(home, **delta):
    for path in waiting(home):
        event = UnsentEvent.read(path)
        event.created -= timedelta(**delta)
        event.next_try = event.next_try and event.next_try - timedelta(**delta)
        event.write(path)


def tick(sensor, cursor=None):
    with dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions("datasets", ["plates"])
        context = dg.build_sensor_context(instance, cursor, definitions=defs)
        with dg.partition_loading_context(dynamic_partitions_store=instance):
            return defs.resolve_sensor_def(sensor).evaluate_tick(context)


def test_an_event_is_escaped_for_chats_and_nothing_is_kept_once_it_is_sent(peer, home):
    assert notify(Home(), "failed", "<!channel> failed", run=os.fsdecode(b"\xff")) is None
    assert (peer.accepted[0]["text"], waiting(home)) == ("&lt;!channel&gt; failed", [])


def test_without_a_webhook_nothing_is_kept(home):
    assert (notify(Home(), "failed", "x"), home.exists()) == (None, False)


def test_the_next_command_sends_what_an_outage_held_up_in_order(peer, home):
    peer.status = lambda body: 503
    for number in range(11):
        warning = notify(Home(), "failed", str(number))
    assert ("503" in warning, "11 event(s) wait" in warning) == (True, True)
    assert "secret" not in warning + "".join(path.read_text() for path in waiting(home))
    peer.status = lambda body: 204
    assert notify(Home(), "promoted", "11") is None
    assert messages(peer.accepted) == [str(number) for number in range(12)]
    assert len({body["id"] for body in peer.accepted}) == 12
    assert peer.refused == [peer.accepted[0]] * 11


def test_the_housekeeping_sensor_retries_with_back_off(peer, home, monkeypatch):
    monkeypatch.setenv("PATH", "")  # So that it does not ask podman for containers.
    peer.status = lambda body: 500
    for _ in range(4):
        notify(Home(), "failed", "x")
    let_time_pass(home, seconds=11)  # Enough after one failure, and not after four.
    assert "4 event(s) wait" in tick("housekeeping").skip_message
    assert len(peer.refused) == 4
    peer.status = lambda body: 204
    let_time_pass(home, seconds=70)
    assert tick("housekeeping").skip_message == "All is in order."
    assert len(peer.accepted) == 4


def test_a_body_that_is_rejected_is_kept_and_holds_up_no_other(peer, home):
    peer.status = lambda body: 400 if body["message"] == "odd" else 204
    notify(Home(), "failed", "odd")
    notify(Home(), "failed", "plain")
    assert (messages(peer.accepted), len(waiting(home))) == (["plain"], 1)


def test_events_past_the_limits_or_damaged_are_dropped_and_named(peer, home, monkeypatch):
    monkeypatch.setattr(sending, "MAX_EVENTS", 3)
    peer.status = lambda body: 500
    notify(Home(), "failed", "stale")
    let_time_pass(home, days=8)
    warnings = [notify(Home(), "failed", str(number)) for number in range(4)]
    assert ["1 unsent event(s) were dropped" in one for one in warnings] == [1, 0, 0, 1]
    waiting(home)[0].write_text("{")
    peer.status = lambda body: 204
    assert "is damaged" in send_waiting(Home())
    assert messages(peer.accepted) == ["2", "3"]


def test_an_answer_that_trickles_in_for_ever_is_given_up(home, monkeypatch):
    monkeypatch.setattr(sending, "_SECONDS", 0.2)
    done = threading.Event()

    def trickle():
        with listener.accept()[0] as connection:
            while not done.wait(0.02):
                connection.send(b"H")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("COACH_WEBHOOK", f"http://127.0.0.1:{listener.getsockname()[1]}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=trickle, daemon=True).start()
        warning = notify(Home(), "failed", "x")
        done.set()
    assert ("TimeoutError" in warning, len(waiting(home))) == (True, 1)


def test_an_event_that_cannot_be_stored_is_still_sent(peer, home):
    home.mkdir()
    (home / "state").touch()
    assert (notify(Home(), "failed", "x"), messages(peer.accepted)) == (None, ["x"])
    peer.status = lambda body: 500
    assert "cannot be kept" in notify(Home(), "failed", "y")


def test_an_event_waits_out_a_mistake_in_the_settings_without_the_address(peer, home, monkeypatch):
    url = os.environ["COACH_WEBHOOK"]
    monkeypatch.delenv("COACH_WEBHOOK")
    home.mkdir()
    (home / "coach.yaml").write_text(f"webhook: [{url}]")
    warning = notify(Home(), "failed", f"Bad setting {url}")
    assert "secret" not in warning + waiting(home)[0].read_text()
    (home / "coach.yaml").write_text(f"webhook: {url}")
    assert (send_waiting(Home()), len(peer.accepted)) == (None, 1)


def test_the_stored_sample_of_an_event_is_sent(peer, home):
    sample = read_json(FORMATS / "unsent-event-1.json")
    (home / "state/webhook").mkdir(parents=True)
    fresh = sample | {"created": datetime.now(UTC).isoformat()}
    (home / f"state/webhook/1-{sample['body']['id']}.json").write_text(json.dumps(fresh))
    assert (send_waiting(Home()), peer.accepted) == (None, [sample["body"]])


@pytest.fixture
def stored(home):
    """The release's log has one window, which is an alarm that it has told of."""
    return unpack(LINE, home)


def log_windows(home, pattern):
    """Add a window for each character: x for drift, and a dot for none."""
    query = "INSERT INTO drift (id, time, images, drifted, message) VALUES (?, ?, 50, ?, ?)"
    with closing(sqlite3.connect(home.inspections("plates") / "log.sqlite")) as log, log:
        (last,) = log.execute("SELECT MAX(id) FROM drift").fetchone()
        for id_, sign in enumerate(pattern, start=last + 1):
            time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=id_)
            log.execute(query, (id_, time.isoformat(), sign == "x", f"Window {id_}."))


def tell(home):
    return line.tell_of_drift(home, "plates", line.latest_drift(home.inspections("plates")))


def told_windows(peer):
    return [int(re.search(r"Window (\d+)", message)[1]) for message in messages(peer.accepted)]


@pytest.mark.parametrize("sample", [None, "drift-2.json", "drift-3.json"])
def test_a_stored_alarm_is_not_told_again_and_the_next_one_is(stored, peer, sample):
    log_windows(stored, "x")
    if sample:
        shutil.copy(FORMATS / sample, stored.state("plates") / "drift.json")
    tell(stored)
    log_windows(stored, "..x...x")  # Two calm windows do not end an alarm.
    tell(stored)
    tell(stored)
    assert told_windows(peer) == [9]


def test_an_alarm_that_came_and_went_while_nothing_looked_is_told(stored, peer):
    tell(stored)
    log_windows(stored, "...x" + "." * 300)
    (request,) = tick("inspection_logs").run_requests
    assert request.tags["coach/reason"] == "the images have drifted"
    tell(stored)
    assert told_windows(peer) == [5]


def test_an_alarm_that_a_refresh_sees_first_still_gets_one_batch(stored, peer):
    tell(stored)
    log_windows(stored, "...x")
    tell(stored)
    assert "coach sort plates" in peer.accepted[0]["message"]
    first = tick("inspection_logs")
    (request,) = first.run_requests
    assert dg.AssetKey("review_batch") in request.asset_selection
    assert not tick("inspection_logs", first.cursor).run_requests
    line.note_batch(stored, "plates", line.batch_due(stored, "plates"))
    assert line.batch_due(stored, "plates") is None


def test_an_alarm_stands_until_three_calm_windows_have_ended_it(stored):
    log_windows(stored, "x..")
    assert "drifting" in status_of(stored, "plates", None, False).sentences
    log_windows(stored, ".")
    assert list(status_of(stored, "plates", None, False).sentences) == ["live"]


def test_an_alarm_outlasts_an_outage(stored, peer):
    tell(stored)
    log_windows(stored, "...x")
    peer.status = lambda body: 502
    assert "502" in tell(stored)
    peer.status = lambda body: 204
    let_time_pass(stored.folder, seconds=11)
    send_waiting(stored)
    assert told_windows(peer) == [5]


def test_an_alarm_is_told_under_one_id_wherever_the_process_is_killed(stored, peer):
    tell(stored)
    for step in count():
        peer.accepted.clear()
        log_windows(stored, "...x")
        was_killed = is_killed_at(step, lambda: tell(stored))
        log_windows(stored, "...")
        tell(stored)
        send_waiting(stored)
        assert len({body["id"] for body in peer.accepted}) == 1, step
        if not was_killed:
            break
    assert step >= 4


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://chat.googleapis.com/v1/spaces/A/messages?key=k", "google-chat"),
        ("https://prod-07.westeurope.logic.azure.com:443/workflows/1", "teams"),
        ("https://default1.ab.environment.api.powerplatform.com/powerautomate/1", "teams"),
        ("https://example.com/hooks.slack.com", "json"),
    ],
)
def test_the_address_tells_the_format(url, name):
    assert format_for(url, "auto") == name


def test_each_service_gets_its_own_body_with_no_mention(peer, home):
    home.mkdir()
    for name in ("slack", "google-chat", "teams"):
        (home / "coach.yaml").write_text(f"webhook_format: {name}")
        assert notify(Home(), "failed", "<users/all> [a](b)") is None
    slack, google, teams = peer.accepted
    assert slack == {"text": "&lt;users/all&gt; [a](b)", "mrkdwn": False}
    assert (list(google), google["text"][1:]) == (["text"], "users/all> [a](b)")
    assert "<" not in google["text"]
    (card,) = (one["content"] for one in teams["attachments"])
    assert (teams["type"], card["type"]) == ("message", "AdaptiveCard")
    assert card["body"][0]["inlines"] == [{"type": "TextRun", "text": "<users/all> [a](b)"}]


def test_a_command_sends_a_test_that_is_never_kept(peer, home, monkeypatch):
    assert (coach("webhook", "test").exit_code, peer.accepted[0]["event"]) == (0, "test")
    peer.status = lambda body: 404
    done = coach("webhook", "test")
    error = done.stderr.splitlines()[-1]
    assert (done.exit_code, "(404)" in error, "secret" in error) == (1, True, False)
    assert waiting(home) == []
    monkeypatch.delenv("COACH_WEBHOOK")
    assert "There is no webhook" in coach("webhook", "test").stderr
