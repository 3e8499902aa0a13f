"""Ready-made model inputs in .npz files."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from toolkit.data.text_files import unreadable
from toolkit.errors import InputError

MAX_UNPACKED_BYTES = 2 * 2**30

_FORM = "Save one array for each model input, samples first: numpy.savez(FILE, NAME=array)."
# RuntimeError is zipfile's word for encryption or an unknown compression.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
)


def holds_arrays(path: Path) -> bool:
    return path.suffix == ".npz" or (path.is_dir() and any(path.glob("*.npz")))


def list_arrays(path: Path) -> list[tuple[str, int]]:
    """Each sample's file and its row there."""
    counts = _survey(path).items()
    return [(str(file.absolute()), row) for file, count in counts for row in range(count)]


def arrays_at(places: Iterable[tuple[str, int]]) -> Iterator[dict[str, NDArray[Any]]]:
    """Some samples of `list_arrays`, each with a leading axis of 1. One file is held at a time."""
    for file, own in groupby(places, key=itemgetter(0)):
        yield from _samples(Path(file), (row for _, row in own))


def count_arrays(path: Path) -> int:
    """How many samples `read_arrays` yields. Reads only the arrays' headers."""
    return sum(_survey(path).values())


def read_arrays(path: Path) -> Iterator[dict[str, NDArray[Any]]]:
    """The samples of an .npz file or a folder of them, each with a leading axis of 1."""
    # Not a generator itself, so that bad files are reported before the work starts.
    return arrays_at(list_arrays(path))


def _samples(file: Path, rows: Iterable[int]) -> Iterator[dict[str, NDArray[Any]]]:
    arrays = {}
    with _opened(file) as archive:
        for name, member in _members(archive).items():
            with archive.open(member) as stream:
                arrays[name] = npy.read_array(stream, allow_pickle=False)
    for index in rows:
        # A copy lets a kept sample outlive its file's arrays. Runtimes need native C order.
        yield {
            name: array[index : index + 1].astype(array.dtype.newbyteorder("="), order="C")
            for name, array in arrays.items()
        }


def _survey(path: Path) -> dict[Path, int]:
    """Each file, with its number of samples."""
    try:
        files = [path]
        if path.is_dir():
            visible = (own for own in path.iterdir() if not own.name.startswith("."))
            files = sorted(own for own in visible if own.suffix.lower() == ".npz")
    except OSError as error:
        raise unreadable(path, error) from error
    if not files:
        raise InputError(f"{path} holds no .npz files.", _FORM)
    lengths = {file: _lengths(file) for file in files}
    for file, own in lengths.items():
        if own.keys() != lengths[files[0]].keys():
            raise InputError(
                f"{file} holds {', '.join(own)}, but {files[0]} holds "
                f"{', '.join(lengths[files[0]])}.",
                "Give every file the same arrays.",
            )
    return {file: max(own.values()) for file, own in lengths.items()}


def _lengths(file: Path) -> dict[str, int]:
    with _opened(file) as archive:
        members = _members(archive)
        if sum(member.file_size for member in members.values()) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB.",
                "Split it into a folder of smaller .npz files.",
            )
        lengths = {name: _length(file, name, archive, member) for name, member in members.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(f"The arrays in {file} differ in number of samples: {listed}.", _FORM)
    if not any(lengths.values()):
        raise InputError(f"{file} holds no samples.", _FORM)
    return lengths


def _length(file: Path, name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
    if dtype.kind not in "biuf":
        raise InputError(
            f"The array {name!r} in {file} holds {dtype.name} values, not numbers.",
            "Save numeric arrays, padded to one shape. Pickled objects are never loaded.",
        )
    if not shape:
        raise InputError(f"The array {name!r} in {file} has no axis for the samples.", _FORM)
    if min(shape) < 0 or math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(f"the array {name!r} does not fit its shape")
    return shape[0]


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = (member for member in archive.infolist() if member.filename.endswith(".npy"))
    return {member.filename.removesuffix(".npy"): member for member in members}


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise unreadable(file, error) from error
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except _DAMAGE as error:
        raise InputError(f"{file} is damaged or not an .npz file: {error}.", _FORM) from error
