"""A link that PLCs connect to. It runs in a thread of its own, and turns other addresses away."""

import asyncio
import ipaddress
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from coach_runtime.errors import SetupError
from coach_runtime.models.folder import log
from coach_runtime.station.alarms import Loop, Problem
from coach_runtime.station.station_file import ListenerSettings


class Listener(ABC):
    waiting = 0
    protocol: str

    def __init__(self, settings: ListenerSettings) -> None:
        """Listen at once, so that a port that is taken shows at the start."""
        self.problems: list[Problem] = []
        self.loops: list[Loop] = [self._run]
        self.address = f"{settings.address}, port {settings.port}"
        self._loop = _FilteringLoop(settings)
        try:
            self._loop.run_until_complete(self._start())
        except (OSError, RuntimeError) as error:
            cause = self._loop.failure or error
            raise SetupError(
                f"{self.protocol} cannot listen on {self.address}: "
                f"{getattr(cause, 'strerror', None) or cause}. Change its host or port."
            ) from None

    def close(self) -> None:
        self._loop.run_until_complete(self._stop())
        self._loop.close()

    def _run(self, stop: threading.Event) -> None:
        try:
            self._loop.run_until_complete(asyncio.to_thread(stop.wait))
        finally:
            self.close()

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _stop(self) -> None: ...


class _FilteringLoop(asyncio.SelectorEventLoop):
    """Neither library has a list of allowed addresses, but both ask the loop for their server."""

    def __init__(self, settings: ListenerSettings) -> None:
        super().__init__()
        self.failure: OSError | None = None  # pymodbus keeps it to itself.
        self._allowed = settings.allow
        self._last_refused = ""

    async def create_server(self, protocol_factory: Any, *given: Any, **options: Any) -> Any:
        try:
            return await super().create_server(
                lambda: _Filter(protocol_factory, self._admits), *given, **options
            )
        except OSError as error:
            self.failure = error
            raise

    def _admits(self, peer: str) -> bool:
        with suppress(ValueError):
            address = ipaddress.ip_address(peer)
            if (
                any(address in one for one in self._allowed)
                if self._allowed
                else address.is_loopback
            ):
                return True
        if peer != self._last_refused:
            log.warning("%s was turned away. If it is the PLC, list it under `allow`.", peer)
        self._last_refused = peer
        return False


class _Filter(asyncio.Protocol):
    """Hands an allowed connection to the library's protocol, before a byte is read."""

    def __init__(
        self, factory: Callable[[], asyncio.Protocol], admits: Callable[[str], bool]
    ) -> None:
        self._factory = factory
        self._admits = admits

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        peer = transport.get_extra_info("peername")
        if not (peer and self._admits(peer[0])):
            transport.close()
            return
        protocol = self._factory()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
