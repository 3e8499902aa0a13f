"""Carrying a Result from a Kubernetes Job to its caller through the pod's log.

The kubelet starts a new log file at 10 MiB, and the API serves only the latest. It also mixes
stderr into long lines. So a Result is compressed, and written as short lines that are numbered.
"""

import base64
import binascii
import re
import zlib
from collections.abc import Iterable

# A Job has this variable, which asks for its Result in this form.
PACKED_VARIABLE = "TOOLKIT_PACKED_RESULT"
# The rest of the kubelet's 10 MiB is left for progress messages and the log's timestamps.
MAX_PACKED_BYTES = 8 << 20
MAX_RESULT_BYTES = 256 << 20

_PREFIX = "toolkit-result-1"
# A pipe writes up to 4,096 bytes in one piece.
_LINE_LENGTH = 4000
_LINE = re.compile(rf"{_PREFIX} ([0-9]{{1,6}})/([0-9]{{1,6}}) ([A-Za-z0-9+/=]+)")


def pack(pieces: Iterable[str]) -> list[str] | None:
    """Return the lines that carry a text, or None if it is too large for a log."""
    compressor, packed, size = zlib.compressobj(), bytearray(), 0
    for piece in pieces:
        size += len(data := piece.encode())
        packed += compressor.compress(data)
        if size > MAX_RESULT_BYTES or len(packed) > MAX_PACKED_BYTES:
            return None
    text = base64.b64encode(packed + compressor.flush()).decode()
    if len(text) > MAX_PACKED_BYTES:
        return None
    parts = [text[start : start + _LINE_LENGTH] for start in range(0, len(text), _LINE_LENGTH)]
    return [f"{_PREFIX} {at}/{len(parts)} {part}" for at, part in enumerate(parts, 1)]


def unpack(log: str) -> str | None:
    """Return the text that a log carries, if any. Raise ValueError if a part of it is lost."""
    if not (lines := _LINE.findall(log)):
        return None
    count = int(lines[-1][1])
    if [int(number) for number, _, _ in lines] != list(range(1, count + 1)):
        raise ValueError(f"only {len(lines):,} of its {count:,} lines are there")
    unpacker = zlib.decompressobj()
    try:
        packed = base64.b64decode("".join(part for _, _, part in lines))
        data = unpacker.decompress(packed, MAX_RESULT_BYTES + 1)
    except (binascii.Error, zlib.error):
        raise ValueError("it is damaged") from None
    if not unpacker.eof:
        raise ValueError("it is cut short, or too large")
    return data.decode()
