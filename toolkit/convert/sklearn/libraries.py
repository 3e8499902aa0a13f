"""Finding the packages that an estimator is made of, and the versions that saved it."""

import bz2
import gzip
import lzma
import pickle
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from toolkit.builds.installed import packages_of

_CHUNK = 1 << 20
_OPENERS = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open, b"]\0": lzma.open}
# Their pickles load in any release, so the image's Python may decide their versions.
_STABLE = {"numpy", "scipy", "toolkit", *sys.stdlib_module_names}
_RELEASE = rb"([0-9]+(?:\.[0-9]+)+(?:(?:a|b|rc|\.post|\.dev)[0-9]+)*)"
# How a pickle or a .skops schema holds scikit-learn's version.
_SKLEARN_VERSION = re.compile(rb"_sklearn_version.{1,160}?" + _RELEASE, re.DOTALL)
# A pickled XGBoost model has three small numbers in UBJSON.
_XGBOOST_VERSION = re.compile(rb"\x07version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)
# Its package without CUDA starts with this release.
_OLDEST_XGBOOST = (2, 1, 4)


def libraries_of(estimator: Any, file: Path | None = None) -> dict[str, str]:
    """Return each package's version as the estimator's `file` states it, or else as it is here."""
    versions = packages_of(_modules_of(estimator) - _STABLE)
    if file is None:
        return versions
    saved, tail = dict[str, str](), b""
    boosters = [name for name in versions if name.startswith("xgboost")]
    for chunk in pickle_chunks(file):
        text = tail + chunk
        # A version that the chunk's end cuts short is found again, whole, with the next chunk.
        if found := _SKLEARN_VERSION.search(text):
            saved["scikit-learn"] = found[1].decode()
        if boosters and (found := _XGBOOST_VERSION.search(text)):
            release = tuple(map(ord, found.groups()))
            if release >= _OLDEST_XGBOOST:
                saved |= dict.fromkeys(boosters, ".".join(map(str, release)))
        tail = text[-256:]
    return versions | saved


def _modules_of(estimator: Any) -> set[str]:
    """Return the top-level modules of the classes and functions that pickling it would name."""
    modules = set()

    class Watcher(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            is_named = isinstance(part, type) or hasattr(part, "__code__")
            if isinstance(part, ModuleType):
                module = part.__name__
            else:
                module = str((part if is_named else type(part)).__module__)
            modules.add(module.partition(".")[0])
            if is_named and module == "__main__":
                # A script's own functions are saved by value, with the modules that they use.
                code, known = getattr(part, "__code__", None), getattr(part, "__globals__", {})
                used = (known.get(name) for name in (code.co_names if code else ()))
                modules.update(
                    own.__name__.partition(".")[0] for own in used if isinstance(own, ModuleType)
                )
            is_skipped = (is_named and module != "builtins") or isinstance(part, ModuleType)
            return (str, ()) if is_skipped else NotImplemented

    with suppress(pickle.PicklingError, TypeError, AttributeError):
        Watcher(SimpleNamespace(write=lambda _: None)).dump(estimator)
    return modules


def pickle_chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's pickle or schema, however joblib compressed it."""
    with path.open("rb") as file:
        start = file.peek(2)[:2]
        if start == b"PK":
            with zipfile.ZipFile(file) as archive, archive.open("schema.json") as schema:
                yield from iter(partial(schema.read, _CHUNK), b"")
        elif start.startswith(b"x"):
            inflater = zlib.decompressobj()
            while not inflater.eof and (data := inflater.unconsumed_tail or file.read(_CHUNK)):
                yield inflater.decompress(data, _CHUNK)
        else:
            with _OPENERS[start](file) if start in _OPENERS else file as stream:  # type: ignore[operator]
                yield from iter(partial(stream.read, _CHUNK), b"")
