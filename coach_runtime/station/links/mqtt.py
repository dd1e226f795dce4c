"""Results and the station's state, for an MQTT broker. The broker is told if the station dies."""

import json
import threading
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from coach_runtime.errors import SettingsError
from coach_runtime.models.folder import log
from coach_runtime.station.alarms import Loop, Problem
from coach_runtime.station.handshake import Handshake
from coach_runtime.station.log.records import Record
from coach_runtime.station.parts import JudgedPart
from coach_runtime.station.station import Station
from coach_runtime.station.station_file import MqttSettings

FORMAT_VERSION = 1
_OFFLINE = json.dumps({"format_version": FORMAT_VERSION, "online": False, "ready": False})
_KEEP_ALIVE_SECONDS = 5
_STATE_SECONDS = 0.1
_MAX_WAITING = 10_000


class MqttLink:
    waiting = 0

    def __init__(self, settings: MqttSettings, name: str) -> None:
        self._topic = (settings.topic or f"coach/{name}").rstrip("/")
        self._host = settings.host
        self._port = settings.port or (8883 if settings.uses_tls else 1883)
        self.address = f"{self._host}, port {self._port}"
        self.fault: str | None = f"The MQTT broker at {self.address} has not answered yet."
        self._lost = 0
        self._state = ""  # As last published on this connection.
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        client.max_queued_messages_set(_MAX_WAITING)
        client.reconnect_delay_set(1, 2)
        client.will_set(f"{self._topic}/state", _OFFLINE, qos=1, retain=True)
        if settings.username:
            password = settings.password and settings.password.get_secret_value()
            client.username_pw_set(settings.username, password or None)
        if settings.uses_tls:
            paths = settings.ca, settings.certificate, settings.key
            try:
                client.tls_set(*(str(path) if path else None for path in paths))  # type: ignore[arg-type]
            except OSError as error:
                raise SettingsError(
                    f"MQTT cannot use its certificates: {error}. Give PEM files."
                ) from None
        client.on_connect = self._on_connect
        client.on_connect_fail = lambda *_: self._set_fault("cannot be reached, or is not trusted")
        client.on_disconnect = self._on_disconnect
        self.loops: list[Loop] = []

    @property
    def problems(self) -> list[Problem]:
        lost = f"{self._lost:,} results were not sent to the MQTT broker. The log has them."
        messages = {"broker": self.fault, "results": self._lost and lost}
        return [Problem(topic, message) for topic, message in messages.items() if message]

    def follow(self, station: Station, handshake: Handshake) -> None:
        """Publish that station's results and state, once its loops run."""
        station.on_record.append(self._publish_result)

        def publish_states(stop: threading.Event) -> None:
            self.connect()
            try:
                while not stop.wait(_STATE_SECONDS):
                    self._publish_state(station, handshake)
                self._publish("state", _OFFLINE)
            finally:
                self.close()

        self.loops.append(publish_states)

    def connect(self) -> None:
        self._client.connect_async(self._host, self._port, _KEEP_ALIVE_SECONDS)
        self._client.loop_start()

    def close(self) -> None:
        self._client.on_disconnect = None
        self._client.disconnect()
        self._client.loop_stop()

    def _publish_result(self, part: JudgedPart, record: Record) -> None:
        if not part.purpose:
            views = {view.name: view.result.verdict for view in part.views}
            result = {"format_version": FORMAT_VERSION, **part.brief(), "views": views}
            sent = self._client.publish(f"{self._topic}/result", json.dumps(result), qos=1)
            self._lost += sent.rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE

    def _publish_state(self, station: Station, handshake: Handshake) -> None:
        signals = handshake.signals()
        problems = [problem.message for problem in station.problems]
        about = {"online": True, "ready": signals.ready, "job": signals.job, "problems": problems}
        state = json.dumps({"format_version": FORMAT_VERSION} | about)
        if state != self._state:
            self._publish("state", state)

    def _publish(self, name: str, state: str) -> None:
        # Not while it is away, or old states would come after the last will.
        if not self.fault:
            self._state = state
            self._client.publish(f"{self._topic}/{name}", state, retain=True)

    def _on_connect(self, client: Client, _: object, flags: object, code: Any, *__: object) -> None:
        if code.is_failure:
            self._set_fault(f"refuses the station: {code}")
        else:
            log.info("The MQTT broker is connected.")
            self.fault, self._state, self._lost = None, "", 0

    def _on_disconnect(self, *_: object) -> None:
        if not (self.fault and "refuses" in self.fault):
            self._set_fault("has closed the connection")

    def _set_fault(self, cause: str) -> None:
        fault = f"The MQTT broker at {self.address} {cause}. Check it, and `mqtt` in the file."
        if fault != self.fault:
            log.error(fault)
        self.fault = fault
