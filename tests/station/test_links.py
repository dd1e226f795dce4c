"""Modbus, OPC UA and MQTT, each against a program that shares no code with coach."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest

from benchmarks import peers
from tests.station.support import Cell, health, soon, write_certificate
from tests.support.helpers import coach, run

pytestmark = pytest.mark.peers
COILS, INPUTS, INPUT_REGISTERS, REGISTERS = 0, 1, 3, 4  # As mbpoll numbers the tables.


def test_mbpoll_drives_the_map(plates, tmp_path):
    def poll(table, address, *values, count=1, unit=1):
        options = ["-0", "-1", "-a", unit, "-p", cell.port, "-t", table, "-r", address]
        done = run("mbpoll", *options, *([] if values else ["-c", count]), "127.0.0.1", *values)
        found = [int(value) for value in re.findall(r"\]:\s+(\d+)", done.stdout)]
        return found if done.returncode == 0 else done.stderr

    with Cell(tmp_path, plates) as cell:
        assert (poll(INPUTS, 0, count=6), poll(REGISTERS, 0, unit=255)) == ([1, 0, 0, 0, 0, 0], [1])
        for number, verdict in ((1, [1, 0, 0]), (2, [0, 1, 0])):
            poll(REGISTERS, 41, 1, number)
            poll(COILS, 0, 1, 0)
            soon(lambda: poll(INPUTS, 2) == [1])
            assert poll(INPUTS, 3, count=3) == verdict
            assert poll(INPUT_REGISTERS, 0, count=2) == [1, number]
            poll(COILS, 0, 0, 1)
            assert poll(INPUTS, 2, count=4) == [0] * 4
        assert "Illegal data address" in poll(REGISTERS, 43)
    assert cell.server.logged("part_id, verdict") == [("65537", "ok"), ("65538", "nok")]


def answers(port, source, request):
    with socket.create_connection(("127.0.0.1", port), 10, (source, 0)) as client:
        client.sendall(request)
        try:
            return bool(client.recv(99))
        except ConnectionResetError:
            return False


def test_only_the_listed_addresses_may_connect(plates, tmp_path):
    modbus, opcua = peers.free_port(), peers.free_port()
    only = {"host": "127.0.0.1", "allow": ["127.0.0.2"]}
    cell = Cell(tmp_path, plates, modbus={"port": modbus, **only}, opcua={"port": opcua, **only})
    read_ready = bytes.fromhex("000100000006010200000001")
    hello = b"HELF" + b"".join(n.to_bytes(4, "little") for n in (32, 0, 65535, 65535, 0, 0, 0))
    with cell.server:
        for port, request in ((modbus, read_ready), (opcua, hello)):
            assert [answers(port, f"127.0.0.{n}", request) for n in (2, 3)] == [True, False]
        assert "127.0.0.3 was turned away" in cell.server.messages
        assert "Modbus cannot listen" in coach("doctor", "--station", cell.file).stdout


@pytest.mark.parametrize("is_secure", [False, True])
def test_node_opcua_has_the_same_handshake(plates, tmp_path, is_secure):
    port = peers.free_port()

    def plc(*credentials):
        script = Path(__file__).with_name("opcua_plc.js")
        arguments = f"opc.tcp://127.0.0.1:{port}/", tmp_path / "pki", *credentials
        done = run("node", script, *arguments, NODE_PATH=peers.NODE_MODULES)
        return json.loads(done.stdout.splitlines()[-1])

    settings = {"port": port}
    if is_secure:
        files = write_certificate(tmp_path, "line2", "URI:urn:line2", "IP:127.0.0.1")
        settings |= dict(zip(("certificate", "key"), map(str, files), strict=True))
        settings |= {"username": "plc", "password": "secret"}
    with Cell(tmp_path, plates, opcua=settings) as cell:
        if is_secure:
            assert ("refused" in plc(), "refused" in plc("plc", "guess")) == (True, True)
        seen = plc(*["plc", "secret"] * is_secure)
    signals = [
        [part[n] for n in ("OK", "NOK", "Error", "LoadedJob", "ResultCount")]
        for part in seen["parts"]
    ]
    assert signals == [[1, 0, 0, 1, 1], [0, 1, 0, 1, 2], [0, 1, 1, 0, 3]]
    assert (seen["forged"], seen["last"]["ResultValid"], seen["last"]["NOK"]) == (False,) * 3
    assert cell.server.logged("part_id, verdict") == [
        ("U-1", "ok"),
        ("U-2", "nok"),
        ("U-3", "error"),
    ]


def test_mosquitto_gets_results_state_and_a_last_will_over_tls(plates, tmp_path):
    port = peers.free_port()
    certificate, key = write_certificate(tmp_path, "broker", "IP:127.0.0.1")
    run("mosquitto_passwd", "-b", "-c", users := tmp_path / "users", "line2", "secret")
    lines = f"certfile {certificate}", f"keyfile {key}", f"password_file {users}"
    own = {"port": port, "username": "line2", "password": "secret", "ca": str(certificate)}
    client = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(port), "--cafile", str(certificate)]
    client += ["-u", "line2", "-P", "secret", "-W", "60", "-C"]

    def state():
        return json.loads(run(*client, "1", "-t", "coach/line2/state").stdout)

    with peers.broker(tmp_path, port, *lines) as broker, Cell(tmp_path, plates, mqtt=own) as cell:
        assert soon(lambda: state()["ready"] and state())["job"] == 1
        broker.kill()
        soon(lambda: "MQTT broker" in "".join(health(cell.server)["problems"]))
        assert (health(cell.server)["can_judge"], cell.plc.inspect().verdict) == (True, "ok")
        broker.start()
        soon(lambda: not health(cell.server)["problems"] and not state()["problems"])
        both = [*client, "2", "-t", "coach/line2/#"]
        with subprocess.Popen(both, stdout=subprocess.PIPE) as subscriber:
            subscriber.stdout.readline()  # The state, which shows that it has subscribed.
            cell.plc.inspect("M-2", "L-9")
            result = json.loads(subscriber.stdout.readline())
        fields = "part_id", "lot", "job", "verdict", "views"
        assert [result[name] for name in fields] == ["M-2", "L-9", 1, "nok", {"top": "nok"}]
        cell.server.process.kill()
        soon(lambda: not state()["online"])

        assert "accepts the station" in coach("doctor", "--station", cell.file).stdout
        cell.file.write_text(cell.file.read_text().replace("secret", "guess"))
        assert "refuses the station" in coach("doctor", "--station", cell.file).stdout
