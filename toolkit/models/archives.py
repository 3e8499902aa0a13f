"""Bundles outside the store: writing one to `--output`, and reading one from a zip."""

import os
import re
import shutil
import stat
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from toolkit import progress
from toolkit.bundle import INFO_FILE, TORCHSCRIPT, Bundle, BundleInfo, open_bundle, write_info
from toolkit.bundle.info import PATH_PATTERN
from toolkit.errors import InputError
from toolkit.files import check_parents, file_digest, home, staged, write_atomically
from toolkit.models.sources.zips import extract, is_within_limits, opened_zip
from toolkit.models.store import accuracy_of, stored, with_oldest_runtime
from toolkit.rendering import bundle_extras

_MODEL_SUFFIXES = {
    ".onnx": "onnx",
    ".pt2": "torch",
    ".pt": TORCHSCRIPT,
    ".pb": "tensorflow",
    ".tflite": "tflite",
}
_OTHER_FORMATS = (
    *(".gz", ".h5", ".hdf5", ".joblib", ".json", ".keras", ".pth", ".safetensors", ".skops"),
    *(".tar", ".tgz", ".xz"),
)


def format_of_output(output: Path) -> str | None:
    """Return the model format that an output's suffix names, or None for a folder or a zip."""
    return _MODEL_SUFFIXES.get(output.suffix.lower())


def check_output(
    output: Path, force: bool, inputs: Iterable[object], *, is_folder: bool = False
) -> None:
    """Refuse an output that would destroy something, before any work is done.

    `inputs` are the command's other arguments; any of them may be a path. With `is_folder`, the
    output's suffix names no format.
    """
    check_parents(output)
    if output.suffix.lower() in _OTHER_FORMATS and not is_folder:
        raise InputError(
            f"toolkit does not write {output.suffix} files.",
            "Name a folder, a .zip, or a bare .onnx, .pt2, .pt or .pb file.",
        )
    if not output.exists():
        return
    given = [Path(item) for item in inputs if isinstance(item, str | os.PathLike)]
    for kept in (Path.cwd(), Path.home(), home(), *filter(os.path.exists, given)):
        if kept.resolve().is_relative_to(output.resolve()):
            raise InputError(f"Replacing {output} would delete {kept}.", "Name another path.")
    if not output.is_dir() and not output.is_file():
        raise InputError(f"{output} is not a file or a folder.", "Name another path.")
    if not force and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} already exists.", "Add --force to replace it.")


def write_output(bundle: Bundle, output: Path) -> None:
    """Write a folder, a .zip, or the bare model file, as the suffix says."""
    bundle = with_oldest_runtime(bundle)
    bundle = Bundle(bundle.path, bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)}))
    if format_of_output(output):
        _check_fits_one_file(bundle.info, output)
    with staged(output.resolve()) as temporary:
        if format_of_output(output):
            shutil.copyfile(bundle.model_path, temporary)
        elif output.suffix.lower() != ".zip":
            _write_folder(bundle, temporary)
        elif not is_within_limits(_write_zip(bundle, temporary)):
            progress.warn(
                f"{output} is larger than the zips that toolkit unpacks. To use it, unpack it "
                "yourself and give the folder."
            )


def _write_folder(bundle: Bundle, folder: Path) -> None:
    bundle.copy_files(folder)
    write_info(folder, bundle.info)
    for name, text in bundle_extras(bundle.info).items():
        write_atomically(folder / name, text)
        (folder / name).chmod(_mode(name))


def _write_zip(bundle: Bundle, path: Path) -> list[int]:
    """Write the Bundle as a zip, and return the sizes of the files in it."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(INFO_FILE, bundle.info.model_dump_json(indent=2))
        for name in bundle.info.files:
            archive.write(bundle.path / name, name)
        for name, text in bundle_extras(bundle.info).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | _mode(name)) << 16
            archive.writestr(entry, text)
        return [member.file_size for member in archive.infolist()]


def _check_fits_one_file(info: BundleInfo, output: Path) -> None:
    if info.components or info.files_of(info.model_file).keys() != {info.model_file}:
        cause = "several components" if info.components else "its weights in files of their own"
        raise InputError(
            f"{info.name} has {cause}, so {output.name} alone could not hold it.",
            "Give --output a folder or a .zip.",
        )


def _mode(name: str) -> int:
    return 0o755 if name.endswith(".sh") else 0o644


def holds_a_bundle(path: Path) -> bool:
    with opened_zip(path) as archive:
        return any(PurePosixPath(name).name == INFO_FILE for name in archive.namelist())


def from_zip(path: Path) -> Bundle:
    """Return the Bundle in a zip, which is unpacked into the store the first time."""

    def unpack(folder: Path) -> Bundle:
        with opened_zip(path) as archive:
            extract(path, archive, _bundle_members(path, archive), folder)
        return open_bundle(folder, shown_as=path)

    return stored(path.stem, ["zip", file_digest(path)], unpack)


def _bundle_members(path: Path, archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    """Return the members that lie under the one `bundle.json`, by their paths in the Bundle."""
    files = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
    roots = [name.parent for name in files if name.name == INFO_FILE]
    if len(roots) != 1:
        raise InputError(
            f"{path} holds {len(roots)} Bundles, not one.",
            "Unpack it, and give the path of the model inside.",
        )
    inside = {n.relative_to(roots[0]): m for n, m in files.items() if n.is_relative_to(roots[0])}
    # A Bundle's files all match this pattern, and no path that matches can lead out of the folder.
    return {name: m for name, m in inside.items() if re.fullmatch(PATH_PATTERN, str(name))}
