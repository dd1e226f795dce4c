"""The Open Inference Protocol's requests and responses, with Triton's binary extension."""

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
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coach_runtime.errors import InputError, TooLarge, unknown_name
from coach_runtime.station.station import Answer

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_BATCH = 16
INPUT = "image"
OUTPUTS = dict.fromkeys(("verdict", "score", "label", "reason", "result"), "BYTES") | {
    "score": "FP32"
}
_LENGTH = struct.Struct("<I")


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
        if not 0 <= (length := int(header_length or len(body))) <= len(body):
            raise ValueError(f"{HEADER_LENGTH} is not within the body")
        request = _Request.model_validate_json(body[:length])
        (tensor,) = request.inputs
        if tensor.name != INPUT:
            raise InputError(unknown_name("input", tensor.name[:80], [INPUT]))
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
    for one in request.outputs or [_Output(name=name) for name in OUTPUTS]:
        if one.name not in OUTPUTS:
            raise InputError(unknown_name("output", one.name[:80], OUTPUTS))
        own = one.parameters.binary_data
        outputs[one.name] = request.parameters.binary_data_output if own is None else own
    return Inference(request.id, request.model_name, images, outputs)


def _files(tensor: _Input, binary: bytes) -> list[bytes]:
    _require_small_batch(count := math.prod(tensor.shape))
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
        if (end := start + _LENGTH.unpack_from(binary, end)[0]) > len(binary):
            raise ValueError("an image runs past the end of the data")
        yield binary[start:end]


def _pixels(tensor: _Input, binary: bytes) -> list[bytes]:
    """As files, so that they are hashed and kept as any other part is."""
    if len(shape := tensor.shape) < 3 or shape[-1] not in (1, 3):
        raise ValueError("pixels need the shape [height, width, 3 or 1], or a batch of those")
    _require_small_batch(math.prod(shape[:-3]))
    values = np.frombuffer(binary, np.uint8) if binary else np.array(tensor.data, np.uint8)
    files = []
    for pixels in values.reshape(shape).reshape(-1, *shape[-3:]):
        image = Image.fromarray(pixels if shape[-1] == 3 else pixels[..., 0])
        image.save(file := io.BytesIO(), "PPM")
        files.append(file.getvalue())
    return files


def _require_small_batch(count: int) -> None:
    if count > MAX_BATCH:
        raise TooLarge(f"A request takes at most {MAX_BATCH} images. Send them in several.")


def write_response(
    fields: dict[str, Any], wanted: dict[str, bool], answers: Sequence[Answer]
) -> tuple[bytes, bytes]:
    """The JSON, and the binary data that follows it."""
    outputs, binary = [], b""
    for name, is_binary in wanted.items():
        output: dict[str, Any] = {"name": name, "datatype": OUTPUTS[name], "shape": [len(answers)]}
        if name == "score":  # A tensor has no null, and a part that was not judged must not pass.
            values = [1.0 if one["score"] is None else one["score"] for one in answers]
            packed = np.array(values, "<f4").tobytes()
        else:
            values = [json.dumps(one) if name == "result" else one[name] or "" for one in answers]
            texts = (str(value).encode(errors="backslashreplace") for value in values)
            packed = b"".join(_LENGTH.pack(len(text)) + text for text in texts)
        extra = {"parameters": {"binary_data_size": len(packed)}} if is_binary else {"data": values}
        outputs.append(output | extra)
        binary += packed * is_binary
    return json.dumps(fields | {"outputs": outputs}).encode(), binary
