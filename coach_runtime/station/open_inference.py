"""The routes of the Open Inference Protocol (KServe V2), over HTTP."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from coach_runtime.errors import InputError
from coach_runtime.station import tensors
from coach_runtime.station.intake import (
    Intake,
    Refused,
    read_query,
    require_known_parameters,
    require_short_id,
)
from coach_runtime.station.live_model import Loaded
from coach_runtime.station.station import Part, Station


def open_inference_routes(station: Station, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    def named(name: str, version: str | None) -> Loaded:
        loaded = station.live.loaded
        if name != station.live.name or version not in (None, _version(loaded)):
            reason = f"This server has only {station.live.name}, version {_version(loaded)}."
            raise Refused(404, {"verdict": "error", "reason": reason})
        return loaded

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "coach", "version": "1", "extensions": ["binary_tensor_data"]}

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        """It listens only once a model is loaded, and keeps that one until another is."""
        return {"ready": True}

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready")
    async def model_ready(name: str, version: str | None = None) -> dict[str, Any]:
        return {"name": named(name, version).facts["name"], "ready": True}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}")
    async def model_metadata(name: str, version: str | None = None) -> dict[str, Any]:
        outputs = tensors.OUTPUTS.items()
        return {
            "name": name,
            "versions": [_version(named(name, version))],
            "platform": "onnx_onnxv1",
            "inputs": [{"name": tensors.INPUT, "datatype": "BYTES", "shape": [-1]}],
            "outputs": [{"name": n, "datatype": kind, "shape": [-1]} for n, kind in outputs],
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer")
    async def infer(request: Request, name: str, version: str | None = None) -> Response:
        """`image` holds image files as BYTES, or RGB pixels as UINT8. `id` is the part's."""
        loaded, whole, loop = named(name, version), Part(None), asyncio.get_running_loop()
        async with intake.receiving(request, whole) as body:
            length = request.headers.get(tensors.HEADER_LENGTH)
            asked = await asyncio.to_thread(tensors.parse_request, body, length)
            whole.part_id = asked.id
            require_known_parameters(read_query(request), ())
            if asked.model_name not in (None, name):
                raise InputError(f"The body names another model. This server has only {name}.")
            require_short_id(asked.id)
            parts = [Part(asked.id, image, arrived=whole.arrived) for image in asked.images]
            for part in parts:
                station.admit(part)
            answers = [
                await loop.run_in_executor(station.workers, station.inspect, part, loaded)
                for part in parts
            ]
        fields = {"model_name": name, "model_version": _version(loaded), "id": asked.id or ""}
        header, binary = tensors.write_response(fields, asked.outputs, answers)
        if not binary:
            return Response(header, media_type="application/json")
        headers = {tensors.HEADER_LENGTH: str(len(header))}
        return Response(header + binary, headers=headers, media_type="application/octet-stream")

    return router


def _version(loaded: Loaded) -> str:
    return str(loaded.facts["version"] or 0)
