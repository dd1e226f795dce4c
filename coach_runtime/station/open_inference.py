"""The Open Inference Protocol (KServe V2) over HTTP, with Triton's binary extension."""

import asyncio
import base64
import io
import json
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coach_runtime.errors import InputError, TooLarge, unknown_name
from coach_runtime.station.http_api import (
    Intake,
    require_known_parameters,
    require_short,
)
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.station.parts import Answer, IncomingImage
from coach_runtime.station.responses import Refused
from coach_runtime.station.station import Station

MAX_BATCH = 16
_HEADER_LENGTH = "Inference-Header-Content-Length"
_INPUT = "image"
_OUTPUTS = {
    "verdict": "BYTES",
    "score": "FP32",
    "label": "BYTES",
    "reason": "BYTES",
    "result": "BYTES",
}
_LENGTH = struct.Struct("<I")


def make_router(station: Station, intake: Intake, folder_name: str | None) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    def named(name: str, version: str | None) -> LoadedModel:
        models = {model.name: model.loaded for model in reversed(station.jobs.models)}
        loaded = models.get(name) or (station.live.loaded if name == folder_name else None)
        if not loaded or version not in (None, _version(loaded)):
            known = "; ".join(f"{n}, version {_version(one)}" for n, one in models.items())
            raise Refused(404, f"This server has only {known}.")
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
        if station.device_failure:
            raise Refused(503, station.device_failure)
        return {"ready": True}

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready")
    async def model_ready(name: str, version: str | None = None) -> dict[str, Any]:
        return {"name": named(name, version).facts["name"], "ready": True}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}")
    async def model_metadata(name: str, version: str | None = None) -> dict[str, Any]:
        return {
            "name": name,
            "versions": [_version(named(name, version))],
            "platform": "onnx_onnxv1",
            "inputs": [{"name": _INPUT, "datatype": "BYTES", "shape": [-1]}],
            "outputs": [
                {"name": n, "datatype": kind, "shape": [-1]} for n, kind in _OUTPUTS.items()
            ],
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer")
    async def infer(request: Request, name: str, version: str | None = None) -> Response:
        """`image` holds image files as BYTES, or RGB pixels as UINT8. `id` is the part's."""
        loaded = named(name, version)
        whole = IncomingImage(None)  # What the log gets if the request is refused.
        async with intake.receiving(request, whole) as body:
            length = request.headers.get(_HEADER_LENGTH)
            asked = await asyncio.to_thread(parse_request, body, length)
            whole.part_id = asked.id
            require_known_parameters(request, ())
            if asked.model_name not in (None, name):
                raise InputError(f"The body names another model. This server has only {name}.")
            require_short(asked.id)
            batch = [IncomingImage(asked.id, image, whole.arrived) for image in asked.images]
            for incoming in batch:
                station.check_size(incoming)
            answers = [await intake.judge_images({name: one}, {name: loaded}) for one in batch]
        fields = {"model_name": name, "model_version": _version(loaded), "id": asked.id or ""}
        return _make_response(fields, asked.outputs, answers)

    return router


class _Message(BaseModel):
    # A field that is ignored, such as a deadline or a camera, would mislead its sender.
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class _Parameters(_Message):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    content_type: str | None = None  # MLServer's clients send it. `datatype` says enough.


class _Input(_Message):
    name: str
    shape: list[Annotated[int, Field(ge=1)]] = Field(max_length=4)
    datatype: Literal["BYTES", "UINT8"]
    data: list[Any] = Field(default_factory=list)
    parameters: _Parameters = _Parameters()


class _Output(_Message):
    name: str
    parameters: _Parameters = _Parameters()


class _Request(_Message):
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats it here.
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = None
    parameters: _Parameters = _Parameters()


@dataclass(frozen=True)
class Inference:
    id: str | None
    model_name: str | None
    images: list[bytes]  # Each an image file's content.
    outputs: dict[str, bool]  # Whether each is wanted in binary.


def parse_request(body: bytes, header_length: str | None) -> Inference:
    try:
        length = int(header_length or len(body))
        if not 0 <= length <= len(body):
            raise ValueError(f"{_HEADER_LENGTH} is not within the body")
        request = _Request.model_validate_json(body[:length])
        (tensor,) = request.inputs
        if tensor.name != _INPUT:
            raise InputError(unknown_name("input", tensor.name[:80], [_INPUT]))
        binary = body[length:]
        if len(binary) != (tensor.parameters.binary_data_size or 0):
            raise ValueError("binary_data_size is not the size of the data")
        images = _files(tensor, binary) if tensor.datatype == "BYTES" else _pixels(tensor, binary)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the body"
        raise InputError(f"Bad request: {where:.200}: {fault['msg']}.") from None
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise InputError(f"Bad request: {error!s:.200}.") from None
    outputs = {}
    for one in request.outputs or [_Output(name=name) for name in _OUTPUTS]:
        if one.name not in _OUTPUTS:
            raise InputError(unknown_name("output", one.name[:80], _OUTPUTS))
        own = one.parameters.binary_data
        outputs[one.name] = request.parameters.binary_data_output if own is None else own
    return Inference(request.id, request.model_name, images, outputs)


def _files(tensor: _Input, binary: bytes) -> list[bytes]:
    count = math.prod(tensor.shape)
    _require_small_batch(count)
    if binary:
        files = list(islice(_elements(binary), count + 1))
    else:
        texts = np.array(tensor.data, object).ravel()
        files = [base64.b64decode(text, validate=True) for text in texts[: count + 1]]
    if len(files) != count:
        raise ValueError(f"the shape says {count} images, and the data holds another number")
    return files


def _elements(binary: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(binary):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        if end > len(binary):
            raise ValueError("an image runs past the end of the data")
        yield binary[start:end]


def _pixels(tensor: _Input, binary: bytes) -> list[bytes]:
    """Return the images as files, so that they are hashed and kept as any other part is."""
    shape = tensor.shape
    if len(shape) < 3 or shape[-1] not in (1, 3):
        raise ValueError("pixels need the shape [height, width, 3 or 1], or a batch of those")
    _require_small_batch(math.prod(shape[:-3]))
    values = np.frombuffer(binary, np.uint8) if binary else np.array(tensor.data, np.uint8)
    files = []
    for pixels in values.reshape(shape).reshape(-1, *shape[-3:]):
        image = Image.fromarray(pixels if shape[-1] == 3 else pixels[..., 0])
        file = io.BytesIO()
        image.save(file, "PPM")
        files.append(file.getvalue())
    return files


def _require_small_batch(count: int) -> None:
    if count > MAX_BATCH:
        raise TooLarge(f"A request takes at most {MAX_BATCH} images. Send them in several.")


def _make_response(
    fields: dict[str, Any], wanted: dict[str, bool], answers: Sequence[Answer]
) -> Response:
    outputs = []
    binary = b""
    for name, is_binary in wanted.items():
        output: dict[str, Any] = {"name": name, "datatype": _OUTPUTS[name], "shape": [len(answers)]}
        if name == "score":  # A tensor has no null, and a part that was not judged must not pass.
            values = [1.0 if one["score"] is None else one["score"] for one in answers]
            packed = np.array(values, "<f4").tobytes()
        else:
            values = [json.dumps(one) if name == "result" else one[name] or "" for one in answers]
            texts = (str(value).encode(errors="backslashreplace") for value in values)
            packed = b"".join(_LENGTH.pack(len(text)) + text for text in texts)
        if is_binary:
            output["parameters"] = {"binary_data_size": len(packed)}
            binary += packed
        else:
            output["data"] = values
        outputs.append(output)
    header = json.dumps(fields | {"outputs": outputs}).encode()
    if not binary:
        return Response(header, media_type="application/json")
    headers = {_HEADER_LENGTH: str(len(header))}
    return Response(header + binary, headers=headers, media_type="application/octet-stream")


def _version(loaded: LoadedModel) -> str:
    return str(loaded.model.version or 0)
