"""A PLC's side of the handshake over Modbus, to try a station without one."""

import time
from collections.abc import Callable
from typing import NamedTuple

from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ModbusException

from coach_runtime.station.handshake import Signals
from coach_runtime.station.links.modbus import LOT, PART_ID, to_registers

_CYCLE_SECONDS = 0.0005
FAILURES = (ModbusException, OSError)  # TimeoutError is among those.


class Result(NamedTuple):
    verdict: str
    job: int
    number: int
    milliseconds: float  # From the trigger until ResultValid was seen.


class SimulatedPlc:
    """Each call raises one of FAILURES if the station does not answer in time."""

    def __init__(self, port: int, timeout: float = 60) -> None:
        self._client = ModbusTcpClient("127.0.0.1", port=port, timeout=min(timeout, 3), retries=0)
        self._timeout = timeout

    def close(self) -> None:
        self._client.close()  # type: ignore[no-untyped-call]

    def signals(self) -> Signals:
        ready, busy, is_valid, ok, nok, error, heartbeat = self._bits()
        job, count = self._client.read_input_registers(0, count=2).registers
        return Signals(ready, busy, is_valid, ok, nok, error, heartbeat, job, count)

    def choose_job(self, number: int) -> None:
        self._client.write_register(0, number)

    def wait_until(self, condition: Callable[[Signals], object]) -> Signals:
        end = time.monotonic() + self._timeout
        while not condition(signals := self.signals()):
            self._pause(end, 20 * _CYCLE_SECONDS)
        return signals

    def name_part(self, part_id: str, lot: str = "") -> None:
        registers = to_registers(part_id, PART_ID) + to_registers(lot, LOT)
        self._client.write_registers(PART_ID.start, registers)

    def trigger(self) -> None:
        self._pulse(0)

    def acknowledge(self) -> None:
        self._pulse(1)

    def inspect(self, part_id: str = "", lot: str = "") -> Result:
        """Take one part through the whole handshake."""
        self.name_part(part_id, lot)
        began = time.perf_counter()
        self.trigger()
        result = self.wait_for_result(began)
        self.acknowledge()
        return result

    def wait_for_result(self, began: float = 0) -> Result:
        end = time.monotonic() + self._timeout
        while not self._bits()[2]:
            self._pause(end, _CYCLE_SECONDS)
        milliseconds = 1000 * (time.perf_counter() - began)
        signals = self.signals()
        verdict = "error" if signals.error else "ok" if signals.ok and not signals.nok else "nok"
        return Result(verdict, signals.job, signals.result_count, milliseconds)

    def _bits(self) -> list[bool]:
        return list(self._client.read_discrete_inputs(0, count=7).bits[:7])

    def _pulse(self, coil: int) -> None:
        self._client.write_coil(coil, True)
        self._client.write_coil(coil, False)

    def _pause(self, end: float, seconds: float) -> None:
        if time.monotonic() > end:
            raise TimeoutError(f"The station's signals did not change within {self._timeout:g} s.")
        time.sleep(seconds)
