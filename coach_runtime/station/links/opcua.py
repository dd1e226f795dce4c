"""The handshake as an OPC UA server. Each signal is the variable `ns=2;s=NAME`."""

import asyncio
import hmac
import logging
from contextlib import suppress
from typing import Any

from asyncua import ua
from asyncua.common.callback import CallbackType
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.server.server import Server
from asyncua.ua.attribute_ids import AttributeIds
from cryptography import x509

from coach_runtime.errors import SettingsError
from coach_runtime.station.handshake import Handshake, Inputs, Signals
from coach_runtime.station.links.listener import Listener
from coach_runtime.station.station_file import OpcUaSettings

NAMESPACE = "urn:coach:station"
_MAX_TEXT = 200
_BOOLEAN, _TEXT = ua.VariantType.Boolean, ua.VariantType.String
_INPUTS = {
    **{"Trigger": _BOOLEAN, "ResultAck": _BOOLEAN, "Job": ua.VariantType.UInt16},
    **{"PartId": _TEXT, "Lot": _TEXT},
}
# By their fields in Signals. ResultValid is last, so that what it vouches for is in place.
_OUTPUTS = {
    "ok": ("OK", _BOOLEAN),
    "nok": ("NOK", _BOOLEAN),
    "error": ("Error", _BOOLEAN),
    "result_count": ("ResultCount", ua.VariantType.UInt32),
    "job": ("LoadedJob", ua.VariantType.UInt16),
    "ready": ("Ready", _BOOLEAN),
    "heartbeat": ("Heartbeat", _BOOLEAN),
    "busy": ("Busy", _BOOLEAN),
    "result_valid": ("ResultValid", _BOOLEAN),
}


class OpcUaLink(Listener):
    protocol = "OPC UA"

    def __init__(
        self, settings: OpcUaSettings, handshake: Handshake, name: str, first_job: int
    ) -> None:
        logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # It logs every client's mistake.
        self._settings = settings
        self._handshake = handshake
        self._inputs = Inputs(handshake)
        self._name = name
        self._first_job = first_job
        self._nodes: dict[str, Any] = {}
        self._shown: Signals | None = None
        super().__init__(settings)
        handshake.on_change.append(self._wake)

    async def _start(self) -> None:
        settings = self._settings
        self._server = server = Server(user_manager=_Users(settings))  # type: ignore[arg-type]
        await server.init()
        host = f"[{settings.address}]" if ":" in settings.address else settings.address
        server.set_endpoint(f"opc.tcp://{host}:{settings.port}/")
        server.set_server_name(f"coach {self._name}")
        await self._secure(server)
        index = await server.register_namespace(NAMESPACE)
        station = await server.nodes.objects.add_object(f"ns={index};s=Station", f"{index}:Station")
        for name, kind in (*_INPUTS.items(), *_OUTPUTS.values()):
            value = self._first_job if name == "Job" else {_BOOLEAN: False, _TEXT: ""}.get(kind, 0)
            node_id, variant = f"ns={index};s={name}", ua.Variant(value, kind)
            self._nodes[name] = await station.add_variable(node_id, f"{index}:{name}", variant)
            await self._nodes[name].set_writable(name in _INPUTS)
        server.subscribe_server_callback(CallbackType.PostWrite, self._on_write)
        self._has_news = asyncio.Event()
        self._showing = asyncio.Lock()
        await server.start()
        self._task = asyncio.create_task(self._follow())

    async def _secure(self, server: Server) -> None:
        settings = self._settings
        token = ua.UserNameIdentityToken if settings.username else ua.AnonymousIdentityToken
        server.set_identity_tokens([token])
        if not (settings.certificate and settings.key):
            server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
            return
        try:
            await server.load_certificate(settings.certificate)
            await server.load_private_key(settings.key)
            extensions = server.iserver.certificate.extensions
            names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            uri = names.get_values_for_type(x509.UniformResourceIdentifier)[0]
        except (ValueError, TypeError, IndexError, x509.ExtensionNotFound) as error:
            raise SettingsError(
                f"OPC UA cannot use {settings.certificate} and its key ({type(error).__name__}). "
                "Give .pem or .der files with no password, and a URI among the names."
            ) from None
        await server.set_application_uri(uri)  # Clients insist that the two agree.
        policies = ua.SecurityPolicyType
        server.set_security_policy(
            [policies.Basic256Sha256_SignAndEncrypt, policies.Aes256Sha256RsaPss_SignAndEncrypt]
        )

    async def _stop(self) -> None:
        self._handshake.on_change.remove(self._wake)
        self._task.cancel()
        await self._server.stop()

    async def _on_write(self, event: Any, _: object) -> None:
        """Act on a client's writes, and show the effect before it gets its answer."""
        if not event.is_external:
            return
        written = {
            one.NodeId.Identifier: one.Value.Value.Value
            for one, status in zip(
                event.request_params.NodesToWrite, event.response_params, strict=True
            )
            if status.is_good() and one.AttributeId == AttributeIds.Value
        }
        inputs = self._inputs
        inputs.part_id = _shortened(written.get("PartId", inputs.part_id))
        inputs.lot = _shortened(written.get("Lot", inputs.lot))
        if "Job" in written:
            self._handshake.want_job(int(written["Job"] or 0))
        trigger = written.get("Trigger", inputs.trigger)
        inputs.write(trigger is True, written.get("ResultAck", inputs.result_ack) is True)
        await self._show()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has just been closed.
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def _follow(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            await self._show()

    async def _show(self) -> None:
        async with self._showing:
            signals = self._handshake.signals()
            for field, (name, kind) in _OUTPUTS.items():
                value = getattr(signals, field)
                if self._shown is None or value != getattr(self._shown, field):
                    await self._nodes[name].write_value(ua.Variant(value, kind))
            self._shown = signals


class _Users:
    """Nobody is an administrator, who could write the outputs."""

    def __init__(self, settings: OpcUaSettings) -> None:
        self._settings = settings

    def get_user(
        self, iserver: object, username: str | None = None, password: str | None = None, **_: object
    ) -> User | None:
        own = self._settings
        if own.password:
            secret = own.password.get_secret_value().encode()
            if not (
                hmac.compare_digest((password or "").encode(), secret) and username == own.username
            ):
                return None
        return User(role=UserRole.User)


def _shortened(text: object) -> str:
    whole = str(text or "")
    return whole if len(whole) <= _MAX_TEXT else f"{whole[: _MAX_TEXT - 3]}..."
