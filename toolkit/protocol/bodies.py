"""HTTP bodies: a JSON document, which binary tensors may follow."""

import zlib
from collections.abc import Container, Mapping
from typing import Any

import orjson
from numpy.typing import NDArray

from toolkit.errors import InputError
from toolkit.protocol.tensors import (
    Buffer,
    TooLarge,
    datatype_of,
    from_raw,
    from_values,
    tensor_error,
    to_raw,
)

JSON_LENGTH = "Inference-Header-Content-Length"
MAX_NESTING = 16

Document = dict[str, Any]


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Undo a Content-Encoding, without ever holding much more than `limit` bytes."""
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise InputError(f"The Content-Encoding {encoding[:40]!r} is not gzip or deflate.")
    # With 32 added, zlib accepts the header of either format.
    unpacker = zlib.decompressobj(zlib.MAX_WBITS + 32)
    try:
        content = unpacker.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"The body is not valid {encoding}: {error}.") from None
    if len(content) > limit:
        raise TooLarge(limit, "Once decompressed, the body")
    if not unpacker.eof or unpacker.unused_data:
        raise InputError(f"The body is not one whole {encoding} stream.")
    return content


def parse_object(text: Buffer) -> Document:
    """Parse a JSON object. The parser itself refuses nesting deeper than 1,024 levels."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError("The body is not a JSON object.")
    return document


def check_nesting(value: object) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [part for parts in inner for part in parts if isinstance(part, list | dict)]
        if not level:
            return
    raise InputError(f"The body is nested deeper than the limit of {MAX_NESTING}.")


def member(document: Mapping[str, Any], key: str, kind: type, where: str = "The request") -> Any:
    """Return a value after checking its type. One that is missing is empty, zero or false."""
    value = document.get(key)
    if value is not None and type(value) is not kind:
        words = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}
        raise InputError(f"{where} has {key!r}, which must be {words.get(kind, 'true or false')}.")
    return kind() if value is None else value


def named_entries(document: Mapping[str, Any], side: str) -> dict[str, Document]:
    """Return the objects that are listed under `side`, by their names."""
    entries = {}
    for entry in member(document, side, list):
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise InputError(f"Each of {side!r} must be an object with a name.")
        if entry["name"] in entries:
            raise tensor_error(entry["name"], "comes twice")
        if "shared_memory_region" in member(entry, "parameters", dict, "A tensor"):
            raise tensor_error(
                entry["name"], "is in shared memory, which this server does not offer"
            )
        entries[entry["name"]] = entry
    return entries


def read_body(
    body: bytes, json_length: str | None, side: str
) -> tuple[Document, dict[str, NDArray[Any]]]:
    """Return a body's document, and its tensors under `side`: "inputs" or "outputs"."""
    offset, view = len(body), memoryview(body)
    if json_length is not None:
        is_number = json_length.isascii() and json_length.isdecimal() and len(json_length) < 20
        if not is_number or (offset := int(json_length)) > len(body):
            raise InputError(
                f"{JSON_LENGTH} is not a length within the body's {len(body):,} bytes."
            )
    document, tensors = parse_object(view[:offset]), {}
    for name, entry in named_entries(document, side).items():
        declared = name, entry.get("datatype"), entry.get("shape")
        size = member(entry, "parameters", dict).get("binary_data_size")
        if size is None:
            tensors[name] = from_values(*declared, entry.get("data"))
        elif type(size) is not int or not 0 <= size <= len(body) - offset or "data" in entry:
            raise tensor_error(
                name,
                f"has data beside its binary_data_size, or only {len(body) - offset:,} bytes left",
            )
        else:
            tensors[name] = from_raw(*declared, view[offset : offset + size])
            offset += size
    if offset != len(body):
        raise InputError(f"The body has {len(body) - offset:,} bytes that no tensor claims.")
    return document, tensors


def write_body(
    document: Document, side: str, tensors: Mapping[str, NDArray[Any]], binary: Container[str]
) -> tuple[bytes, dict[str, str]]:
    """Return a body and its headers. The tensors that `binary` names follow the JSON."""
    entries, parts = [], []
    for name, array in tensors.items():
        entry: Document = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        if name in binary:
            parts.append(to_raw(array))
            entry["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            entry["data"] = array.ravel().tolist() if array.dtype.kind in "OU" else array.ravel()
        entries.append(entry)
    head = to_json({**document, side: entries})
    if not parts:
        return head, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    return b"".join([head, *parts]), headers


def to_json(document: object) -> bytes:
    """Encode a document. JSON has no NaN or infinity, so those become null."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
