"""Reading a file's bytes any number of times, and decompressing them on the way."""

import io
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from toolkit.errors import InputError, SystemFault, first_words
from toolkit.files import writing_to

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# A file may decompress to this many bytes, or to this many times its size if that is more.
MAX_DECOMPRESSED_BYTES, MAX_RATIO = 256 * 2**20, 200

_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9]1AY&SY",
    "lzma": rb"\xfd7zXZ\x00",
}


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, which is `.csv` for `a.CSV.gz`."""
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def import_reader(module: str, what: str) -> Any:
    """Import a library that reads `what`. The builds' environments do not have these."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.removesuffix(".parquet").replace("_", "-")
        remedy = "Install it"
        if package == "pyarrow" and "TOOLKIT_IN_IMAGE" in os.environ:
            remedy = "Make the image with `toolkit build --with-parquet`"
        raise SystemFault(
            f"{what} needs {package}, which this environment lacks.",
            f"{remedy}, or use CSV or JSON Lines, either plain or as .gz.",
        ) from error


class ByteSource:
    """A file or a pipe. Its readers are independent, and a file is open only while it is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copy: IO[bytes] | None = None
        with path.open("rb") as stream:
            if not stream.seekable():
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as self)
                weakref.finalize(self, self._copy.close)
                with writing_to(Path(tempfile.gettempdir())):
                    shutil.copyfileobj(stream, self._copy)
                    self._copy.flush()

    @contextmanager
    def reading(self) -> Iterator[Callable[[int], bytes]]:
        """Yield a function that reads the next so many bytes, starting from the first."""
        with nullcontext(self._copy) if self._copy else self._path.open("rb") as file:
            cursor, start = _Cursor(file.fileno()), os.pread(file.fileno(), 16, 0)
            codec = next((name for name, own in _SIGNATURES.items() if re.match(own, start)), None)
            if codec is None:
                yield cursor.read
                return
            if codec == "zstd":
                stream = import_reader(_ZSTD_MODULE, "A .zst file").open(cursor)
            else:
                stream = import_module(codec).open(cursor)
            limit = max(MAX_DECOMPRESSED_BYTES, MAX_RATIO * os.fstat(file.fileno()).st_size)
            with stream:
                yield _Decompressed(self._path, stream, limit).read


@dataclass
class _Decompressed:
    """A decompressing stream with a limit, whose faults are InputErrors."""

    path: Path
    stream: IO[bytes]
    limit: int
    size: int = 0

    def read(self, size: int) -> bytes:
        try:
            content = self.stream.read(size)
        except Exception as error:  # Each codec has error types of its own.
            raise InputError(
                f"{self.path} is damaged or cut short: {first_words(error).rstrip('.')}.",
                "Download or compress it again.",
            ) from error
        self.size += len(content)
        if self.size > self.limit:
            raise InputError(
                f"{self.path} decompresses to more than its limit of {self.limit >> 20:,} MiB.",
                "If it is the right file, decompress it first.",
            )
        return content


class _Cursor(io.RawIOBase):
    """A position of its own in a file that other readers may share."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        content = os.pread(self._descriptor, size, self._offset)
        self._offset += len(content)
        return content
