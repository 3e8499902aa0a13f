"""Telling which boosting library a file needs, without loading it."""

import lzma
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from toolkit.convert.sklearn.libraries import pickle_chunks
from toolkit.files import finding, record_pass

_CHUNK = 1 << 20
# How each library's files start, once NUL bytes, white space and a byte-order mark are removed.
_STARTS = {
    "xgboost": rb'\{(L\x07learner|("version":\[[\d,]+\],)?"learner":\{")',
    "lightgbm": rb"treeversion=v",
    "catboost": rb"CBM1",
}
_MODULES = re.compile(rb"(xgboost|lightgbm|catboost)\.(?:sklearn|core|basic)")


def library_of_file(path: Path) -> str | None:
    """Return the library whose own model file this is. Their suffixes say little."""
    with path.open("rb") as stream:
        start = re.sub(rb"[\0\s]|^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)", b"", stream.read(512))
    return next((name for name, pattern in _STARTS.items() if re.match(pattern, start)), None)


def format_of_pickle(path: Path) -> str:
    """Return the format of a pickled or .skops estimator, by the libraries that it names."""
    status = path.stat()
    key = ["libraries", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    if known := finding(key):
        return str(known)
    found, tail = set(), b""
    # What is wrong with a damaged file is reported when it is loaded.
    with suppress(OSError, EOFError, KeyError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        for chunk in pickle_chunks(path):
            # Looking for a plain word is many times faster than the pattern.
            if b"boost." in (text := tail + chunk) or b"lightgbm." in text:
                found.update(_MODULES.findall(text))
            tail = text[-32:]
    model_format = _format_for(found)
    if status.st_size > _CHUNK:
        record_pass(key, model_format)
    return model_format


def format_of_content(pickled: bytes) -> str:
    has_any = b"boost." in pickled or b"lightgbm." in pickled
    return _format_for(set(_MODULES.findall(pickled)) if has_any else set())


def _format_for(libraries: set[bytes]) -> str:
    return "boosters" if len(libraries) > 1 else next(iter(libraries), b"sklearn").decode()
