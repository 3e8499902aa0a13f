"""Bundles outside the store: writing one to `--output`, and reading one from a zip."""

import os
import shutil
import stat
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from toolkit.bundle import INFO_FILE, TORCHSCRIPT, Bundle, open_bundle, write_info
from toolkit.errors import InputError
from toolkit.files import check_parents, file_digest, home, staged, write_atomically
from toolkit.models.sources.zips import opened_zip
from toolkit.models.store import accuracy_of, stored
from toolkit.rendering import bundle_extras

_MODEL_SUFFIXES = {".onnx": "onnx", ".pt2": "torch", ".pt": TORCHSCRIPT, ".pb": "tensorflow"}
_OTHER_FORMATS = (
    *(".gz", ".h5", ".joblib", ".json", ".keras", ".pth", ".safetensors", ".skops"),
    *(".tar", ".tgz", ".xz"),
)


def format_of_output(output: Path) -> str | None:
    return _MODEL_SUFFIXES.get(output.suffix.lower())


def check_output(output: Path, force: bool, inputs: Iterable[object]) -> None:
    """Refuse, before any work is done, an output that would destroy something.

    `inputs` are the command's other arguments; any of them may be a path.
    """
    check_parents(output)
    if output.suffix.lower() in _OTHER_FORMATS:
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
    info = bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)})
    with staged(output.resolve()) as spare:
        if format_of_output(output):
            shutil.copyfile(bundle.model_path, spare)
        elif output.suffix.lower() == ".zip":
            with zipfile.ZipFile(spare, "w") as archive:
                archive.writestr(INFO_FILE, info.model_dump_json(indent=2))
                for name in info.files:
                    archive.write(bundle.path / name, name)
                for name, text in bundle_extras(info).items():
                    entry = zipfile.ZipInfo(name)
                    entry.external_attr = (stat.S_IFREG | _mode(name)) << 16
                    archive.writestr(entry, text)
        else:
            bundle.copy_files(spare)
            write_info(spare, info)
            for name, text in bundle_extras(info).items():
                write_atomically(spare / name, text)
                (spare / name).chmod(_mode(name))


def _mode(name: str) -> int:
    return 0o755 if name.endswith(".sh") else 0o644


def holds_a_bundle(path: Path) -> bool:
    with opened_zip(path) as archive:
        return any(PurePosixPath(name).name == INFO_FILE for name in archive.namelist())


def from_zip(path: Path) -> Bundle:
    def unpack(folder: Path) -> Bundle:
        with opened_zip(path) as archive:
            for member in _bundle_members(path, archive):
                # Only the last part of a name is used, so nothing lands outside the folder.
                target = folder / PurePosixPath(member.filename).name
                with archive.open(member) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
        return open_bundle(folder, shown_as=path)

    return stored(path.stem, ["zip", file_digest(path)], unpack)


def _bundle_members(path: Path, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
    roots = [name.parent for name in files if name.name == INFO_FILE]
    if len(roots) != 1:
        raise InputError(
            f"{path} holds {len(roots)} Bundles, not one.",
            "Unpack it, and give the path of the model inside.",
        )
    return [m for name, m in files.items() if name.parent == roots[0] and name.name != ".."]
