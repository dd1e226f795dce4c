import base64
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline import InputError
from coach_runtime.station.open_inference import MAX_BATCH, parse_request

VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=4), st.lists)


def request(binary=b"", **tensor):
    sizes = {"parameters": {"binary_data_size": len(binary)}} if binary else {}
    header = json.dumps({"inputs": [{"name": "image", **sizes, **tensor}]}).encode()
    return header + binary, str(len(header))


@given(st.lists(st.binary(), min_size=1, max_size=MAX_BATCH))
def test_files_arrive_whole_in_binary_and_in_json(files):
    binary = b"".join(struct.pack("<I", len(file)) + file for file in files)
    texts, tensor = [base64.b64encode(f).decode() for f in files], {"datatype": "BYTES"}
    assert parse_request(*request(binary, shape=[len(files)], **tensor)).images == files
    assert parse_request(*request(data=texts, shape=[len(files), 1], **tensor)).images == files
    with pytest.raises(InputError):
        parse_request(*request(binary + b"x", shape=[len(files)], **tensor))


@given(
    st.binary(max_size=12),
    st.lists(st.integers(-1, 3) | st.integers(), max_size=4),
    st.sampled_from(["BYTES", "UINT8", "FP32"]),
    st.lists(VALUES, max_size=3),
    st.none() | st.text(max_size=3),
)
def test_any_request_is_read_or_refused(binary, shape, datatype, data, length):
    body, right = request(binary, shape=shape, datatype=datatype, data=data)
    try:
        images = parse_request(body, length or right).images
    except InputError:
        return
    assert 1 <= len(images) <= MAX_BATCH
