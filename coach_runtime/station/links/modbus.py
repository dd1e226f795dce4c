"""The handshake as a Modbus TCP server, for any unit id. docs/station.md has the map."""

import struct
from typing import Any

from pymodbus.constants import ExcCodes
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import SimData, SimDevice

from coach_runtime.station.handshake import Handshake, Inputs
from coach_runtime.station.links.listener import Listener
from coach_runtime.station.station_file import ModbusSettings

PART_ID, LOT, PART_NUMBER = slice(1, 21), slice(21, 41), slice(41, 43)
_COILS = (1, 5, 15)  # Function codes.
_READ_INPUTS, _READ_INPUT_REGISTERS = 2, 4
_BITS = 16  # Many PLCs read and write bits only by the word.


class ModbusLink(Listener):
    protocol = "Modbus"

    def __init__(self, settings: ModbusSettings, handshake: Handshake, first_job: int) -> None:
        self._settings = settings
        self._tables = _Tables(handshake, first_job)
        super().__init__(settings)

    async def _start(self) -> None:
        address = self._settings.address, self._settings.port
        self._server = ModbusTcpServer(SimDevice(0, SimData(0)), address=address)
        # pymodbus's own tables only store values. These answer from the station's state.
        self._server.context = self._tables  # type: ignore[assignment]
        await self._server.serve_forever(background=True)

    async def _stop(self) -> None:
        await self._server.shutdown()  # type: ignore[no-untyped-call]


class _Tables:
    def __init__(self, handshake: Handshake, first_job: int) -> None:
        self._handshake = handshake
        self._inputs = Inputs(handshake)
        self._coils = [False] * _BITS
        self._registers = [first_job] + [0] * (PART_NUMBER.stop - 1)

    async def async_getValues(
        self, device_id: int, func_code: int, address: int, count: int = 1
    ) -> list[Any] | ExcCodes:
        table = self._table(func_code)
        is_inside = address + count <= len(table)
        return table[address : address + count] if is_inside else ExcCodes.ILLEGAL_ADDRESS

    async def async_setValues(
        self, device_id: int, func_code: int, address: int, values: list[Any]
    ) -> ExcCodes | None:
        table = self._table(func_code)
        if address + len(values) > len(table):
            return ExcCodes.ILLEGAL_ADDRESS
        table[address : address + len(values)] = values
        if table is self._coils:
            self._inputs.write(trigger=bool(table[0]), result_ack=bool(table[1]))
            return None
        high, low = table[PART_NUMBER]
        self._inputs.part_id = to_text(table[PART_ID]) or str(high << 16 | low or "")
        self._inputs.lot = to_text(table[LOT])
        if address == 0:
            self._handshake.want_job(table[0])
        return None

    def _table(self, function: int) -> list[Any]:
        if function in _COILS:
            return self._coils
        if function not in (_READ_INPUTS, _READ_INPUT_REGISTERS):
            return self._registers
        *bits, job, count = self._handshake.signals()
        if function == _READ_INPUTS:
            return bits + [False] * (_BITS - len(bits))
        return [job, count % (1 << 16)]


def to_text(registers: list[int]) -> str:
    """Return the text up to the first zero, two bytes to a register, the high one first."""
    content = struct.pack(f">{len(registers)}H", *registers)
    return content.partition(b"\0")[0].decode(errors="backslashreplace").strip()


def to_registers(text: str, place: slice) -> list[int]:
    count = place.stop - place.start
    return list(struct.unpack(f">{count}H", text.encode().ljust(2 * count, b"\0")))
