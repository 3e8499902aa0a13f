"""Finding the encoding of a text file, with charset-normalizer."""

import math
import re
from collections.abc import Callable

# The library takes UTF-16 and UTF-32 under these names only after a byte-order mark.
_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 2**16


def text_encoding(read: Callable[[int], bytes]) -> str:
    """Return the codec for the bytes that `read` gives: UTF-8, UTF-16, UTF-32 or Windows-1252.

    Only a sample is examined, so the caller must expect bytes that do not decode.
    """
    sample, candidates = _sample(read)
    if not sample:
        return "utf_8"
    from charset_normalizer import from_bytes

    matches = from_bytes(
        sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    # `best()` judges by language, and misreads short files. A wrong codec makes a longer text.
    return min(matches, key=lambda match: len(match.output())).encoding if matches else "utf_8"


def _sample(read: Callable[[int], bytes]) -> tuple[bytes, list[str]]:
    """Return some whole characters that show the encoding, and the codecs that they could be in.

    The sample of a plain ASCII file is empty.
    """
    block = read(_SAMPLE_BYTES)
    if b"\0" in block:
        # The start of wide text is enough. Surrogates are masked, as the cut could split a pair.
        start = re.sub(rb"[\xd8-\xdf]", b"?", block[:8])
        # Without a byte-order mark, UTF-16 is certain only if it starts with four Latin characters.
        return start, (_USUAL + _UNMARKED if start.count(0) >= 4 else _USUAL)
    while block and block.isascii():
        block = read(_SAMPLE_BYTES)
    # The block may end inside a UTF-8 character.
    return block + re.split(rb"[^\x80-\xbf]", read(3))[0], _USUAL
