"""Finds the image in the body of a request: its own bytes, a form, base64, or base64 in JSON."""

import binascii
import json
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple
from urllib.parse import parse_qsl

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from coach_runtime.errors import InputError

_BASE64 = re.compile(rb"(data:[\w/+.-]*;base64,)?(?P<digits>[\w+/\s-]{32,}=?=?)\s*")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_URL_ENCODED = re.compile(rb"(image|file|part_id|job|lot)=")
_IMAGE_FIELDS = ("image", "file")
_MAX_FIELDS = 40
_MAX_TEXT = 64
_FIX = 'Send one image, as the body, as a form\'s file, or as {"image": "BASE64"}.'
_BOM = b"\xef\xbb\xbf"


class Upload(NamedTuple):
    images: list[tuple[str, bytes]]  # Each with its field's name.
    texts: dict[str, str]  # Such as `part_id`.

    def by_view(self, views: Collection[str]) -> dict[str, bytes]:
        """Return an image for each view. With only one view, the image may have any name."""
        names = [name for name, _ in self.images]
        if len(views) == len(names) == 1:
            return dict.fromkeys(views, self.images[0][1])
        if sorted(names) == sorted(views):
            return {view: dict(self.images)[view] for view in views}
        if len(views) == 1:
            raise InputError(f"The body has {len(names)} images. {_FIX}")
        sent = ", ".join(filter(None, names)) or f"{len(names)} image(s) with no name"
        raise InputError(
            f"The job has the views {', '.join(views)}, and the body has {sent:.200}. Send a form "
            "with a file for each, under the view's name."
        )


def is_plainly_a_file(body: bytes, content_type: str) -> bool:
    """Tell at a glance that it is neither a form nor text."""
    is_text = body[:64].removeprefix(_BOM).isascii() or _is_json(body)
    return not (
        is_text or content_type.lower().startswith("multipart/") or _URL_ENCODED.match(body)
    )


def read_upload(
    body: bytes,
    content_type: str,
    texts: Collection[str] = ("part_id",),
    views: Collection[str] = (),
) -> Upload:
    """Raise InputError for a field that is neither an image nor one of `texts`.

    Only a form is told by its type, since clients such as curl give any body a wrong one.
    """
    kind, options = parse_options_header(content_type)
    fields: Iterable[tuple[str, object]]
    if kind.startswith(b"multipart/"):
        what, fields = "form", _form_fields(body, options.get(b"boundary", b""))
    elif _is_json(body):
        what, fields = "JSON", _json_fields(body)
    elif _URL_ENCODED.match(body):
        pairs = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        # A client that does not escape base64's plus signs has them read as spaces.
        what, fields = "form", [(n, v if n in texts else v.replace(" ", "+")) for n, v in pairs]
    else:
        return Upload([("", _from_base64(body) or body)], {})

    upload = Upload([], {})
    for name, value in fields:
        if name in texts and (value is None or type(value) in (str, int)):
            upload.texts[name] = "" if value is None else str(value)
        elif isinstance(value, bytes):  # A file, whose field may have any name.
            upload.images.append((name, value))
        elif name not in (*_IMAGE_FIELDS, *views):
            raise InputError(f"The {what} has a field {name!r:.80}, which would be ignored. {_FIX}")
        elif isinstance(value, str) and (content := _from_base64(value.encode(errors="replace"))):
            upload.images.append((name, content))
        else:
            raise InputError(f"The {what}'s {name} is not base64 text. {_FIX}")
    return upload


def _from_base64(text: bytes) -> bytes | None:
    match = _BASE64.fullmatch(text)
    if not match or re.match(rb"P[1-3]\s", text):  # A plain PGM is only such characters too.
        return None
    try:
        return binascii.a2b_base64(match["digits"].translate(_URL_SAFE) + b"==")
    except binascii.Error:
        return None


def _is_json(body: bytes) -> bool:
    return body[:64].removeprefix(_BOM).lstrip().startswith(b"{")


def _json_fields(body: bytes) -> Iterable[tuple[str, object]]:
    try:
        return list(json.loads(body, object_pairs_hook=list))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body starts as JSON does, but is none: {error}.") from None


def _form_fields(body: bytes, boundary: bytes) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = []
    ends = []

    def add(name: bytes | None, value: object) -> None:
        if len(found) >= _MAX_FIELDS:
            raise InputError(f"The form has over {_MAX_FIELDS} fields. Send one image.")
        found.append(((name or b"").decode(errors="replace"), value))

    def on_field(field: Field) -> None:
        text = (field.value or b"").decode(errors="replace")
        is_file = "\ufffd" in text and len(text) > _MAX_TEXT  # One with no file name.
        add(field.field_name, field.value if is_file else text)

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    try:
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            on_end=lambda: ends.append(True),
            boundary=boundary or None,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise InputError(f"The form cannot be read: {error!s:.200}. Send it again.") from None
    if not ends:
        raise InputError("The form ends early. Send it again.")
    return found
