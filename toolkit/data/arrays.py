"""Reading ready-made model inputs from .npz files."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from toolkit.bundle import TensorSpec
from toolkit.data.array_layouts import FORM, Shapes, arrays_for, layouts, sample_count
from toolkit.data.tables import ALL_COLUMNS
from toolkit.data.text_files import open_binary, unreadable
from toolkit.data.unused_names import listed
from toolkit.errors import InputError

MAX_UNPACKED_BYTES = 2 * 2**30

# zipfile raises RuntimeError for encryption or an unknown compression.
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
    """Return the file and the row of each sample in `path`."""
    counts = {file: sample_count(shapes) for file, shapes in _shapes_by_file(path).items()}
    return [(str(file.absolute()), row) for file, count in counts.items() for row in range(count)]


def arrays_at(
    places: Iterable[tuple[str, int]], inputs: Sequence[TensorSpec] = ()
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield some samples of `list_arrays`, each as a batch of one. One file is held at a time.

    With a model's `inputs`, a sample has their names and axes, and other arrays are left out.
    """
    for file, own in groupby(places, key=itemgetter(0)):
        yield from _read_samples(Path(file), (row for _, row in own), inputs)


def count_arrays(path: Path) -> int:
    """Count the samples that `read_arrays` yields, from the arrays' headers alone."""
    return sum(map(sample_count, _shapes_by_file(path).values()))


def read_arrays(path: Path, inputs: Sequence[TensorSpec] = ()) -> Iterator[dict[str, NDArray[Any]]]:
    """Return the samples of an .npz file or a folder of them, as `arrays_at` gives them."""
    # Not a generator itself, so that bad files are reported before the work starts.
    for file, shapes in _shapes_by_file(path).items():
        layouts(file, shapes, inputs)
    return arrays_at(list_arrays(path), inputs)


def array_names(path: Path) -> list[str]:
    return list(next(iter(_shapes_by_file(path).values())))


def unread_arrays(
    path: Path, inputs: Sequence[TensorSpec], kept: Collection[str] = ()
) -> str | None:
    """Return a warning that names the arrays that are neither read by an input nor kept."""
    names = array_names(path)
    read = arrays_for(path, names, inputs).values()
    if not (unread := [name for name in names if name not in read and name not in kept]):
        return None
    return (
        f"{path} has {listed(unread)}, which the model does not read. Its inputs are "
        f"{', '.join(spec.name for spec in inputs)}."
    )


def kept_arrays(places: Iterable[tuple[str, int]], keep: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each sample's values in the arrays that `--keep-columns` names.

    `all` stands for the arrays with one value for each sample, such as ids.
    """
    for name, own in groupby(places, key=itemgetter(0)):
        shapes = _shapes(file := Path(name))
        count = sample_count(shapes)
        if ALL_COLUMNS in keep:
            names = [array for array, shape in shapes.items() if shape in ((count,), (count, 1))]
        else:
            names = list(keep)
        if wrong := [array for array in names if shapes.get(array, ())[:1] != (count,)]:
            raise InputError(
                f"{file} has no array {listed(wrong)} with its {count:,} samples first.",
                f"Its arrays are {listed(shapes)}. Name some with --keep-columns.",
            )
        arrays = _read(file, names)
        yield from ({k: value[row].tolist() for k, value in arrays.items()} for _, row in own)


def _read(file: Path, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    with _open_archive(file) as archive:
        return {name: archive[name] for name in names}


def _read_samples(
    file: Path, rows: Iterable[int], inputs: Sequence[TensorSpec]
) -> Iterator[dict[str, NDArray[Any]]]:
    found = layouts(file, _shapes(file), inputs)
    arrays = _read(file, (layout.array for layout in found.values()))
    for layout in found.values():
        layout.check_order(file, arrays[layout.array])
    for index in rows:
        yield {name: layout.sample(arrays[layout.array], index) for name, layout in found.items()}


def _shapes_by_file(path: Path) -> dict[Path, Shapes]:
    """Return each .npz file in `path`, with the shapes of its arrays."""
    try:
        files = [path]
        if path.is_dir():
            visible = (own for own in path.iterdir() if not own.name.startswith("."))
            files = sorted(own for own in visible if own.suffix.lower() == ".npz")
    except OSError as error:
        raise unreadable(path, error) from error
    if not files:
        raise InputError(f"{path} holds no .npz files.", FORM)
    shapes = {file: _shapes(file) for file in files}
    for file, own in shapes.items():
        if own.keys() != shapes[files[0]].keys():
            raise InputError(
                f"{file} holds {', '.join(own)}, but {files[0]} holds "
                f"{', '.join(shapes[files[0]])}.",
                "Give every file the same arrays.",
            )
    return shapes


def _shapes(file: Path) -> Shapes:
    with _open_archive(file) as npz:
        assert npz.zip
        members = [member for member in npz.zip.infolist() if member.filename.endswith(".npy")]
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB.",
                "Split it into a folder of smaller .npz files.",
            )
        shapes = dict(_read_header(file, npz.zip, member) for member in members)
    if shapes and not any(shapes.values()):
        name = next(iter(shapes))
        raise InputError(f"The array {name!r} in {file} has no axis for the samples.", FORM)
    if not shapes or not sample_count(shapes):
        raise InputError(f"{file} holds no samples.", FORM)
    return shapes


def _read_header(
    file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[str, tuple[int, ...]]:
    """Return an array's name and shape, without reading its values."""
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
    if dtype.kind not in "biufU":
        raise InputError(
            f"The array {name!r} in {file} holds {dtype.name} values, not numbers or texts.",
            "Save numeric arrays, padded to one shape, and texts with `.astype(str)`. Pickled "
            "objects are never loaded.",
        )
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
        raise ValueError(f"the array {name!r} does not fit its shape")
    return name, shape


@contextmanager
def _open_archive(file: Path) -> Iterator[NpzFile]:
    stream = open_binary(file)
    try:
        with stream, NpzFile(stream, allow_pickle=False) as archive:
            yield archive
    except _DAMAGE as error:
        raise InputError(f"{file} is damaged or not an .npz file: {error}.", FORM) from error
