"""Finding the models in a file or a folder, without loading any of them."""

import mmap
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from toolkit.bundle import LIBRARY_NAMES, SAVED_MODEL_FILE, TORCHSCRIPT
from toolkit.errors import InputError
from toolkit.models.sources import tflite_files
from toolkit.models.sources.boosters import format_of_pickle, library_of_file
from toolkit.models.sources.zips import opened_zip
from toolkit.techniques import variant_that_is

MAX_DEPTH, MAX_ENTRIES = 4, 10_000

_HDF5_SUFFIXES = (".h5", ".hdf5")
_KINDS = {
    ".onnx": "onnx",
    ".ubj": "xgboost",
    ".cbm": "catboost",
    ".pb": "tensorflow",
    ".graphdef": "tensorflow",
    ".keras": "tensorflow",
    **dict.fromkeys(_HDF5_SUFFIXES, "tensorflow"),
    ".tflite": "tflite",
    **dict.fromkeys((".skops", ".joblib", ".pkl", ".pickle"), "sklearn"),
}
_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".torchscript")
SUFFIXES = (*_KINDS, *_TORCH_SUFFIXES)
_TEXT_SUFFIXES = (".py", ".json")

# An operator's name, after the tag and the length that come before it in each format.
_INT8_OPERATORS = {
    "onnx": rb'"[\x05-\x20](DequantizeLinear|DynamicQuantize|QLinear|QGemm|MatMulNBits|\w+Integer)',
    "tensorflow": rb"\x12[\x08-\x50](_Mkl)?(Quantize|Dequantize|FakeQuant|UniformQuant|_?Vitis)",
}
# What quantization leaves in the code or the configuration inside a torch or Keras archive.
_INT8_WORDS = re.compile(rb"ops\.quantized|quantize_per_|int8_from_")


@dataclass(frozen=True)
class ModelFile:
    """A model on disk, which may be a file or a folder."""

    path: Path
    # A model format, TORCHSCRIPT, or "checkpoint" for a Hugging Face folder.
    kind: str
    # The path within the folder that the user gave, or empty if this is the only model there.
    name: str = ""

    @cached_property
    def format(self) -> str:
        if self.kind == "sklearn":
            return format_of_pickle(self.path)
        return {TORCHSCRIPT: "torch", "checkpoint": "onnx"}.get(self.kind, self.kind)

    @property
    def is_pickled(self) -> bool:
        return (
            self.kind in ("torch", TORCHSCRIPT, "sklearn") and self.path.suffix.lower() != ".skops"
        )

    @cached_property
    def variant(self) -> str:
        """The variant: int8 if the content shows it, and pruned if the name says so."""
        if self.kind in ("checkpoint", *LIBRARY_NAMES):
            return "float"
        is_pruned = re.search(r"(?<!un)prun", self.name, re.IGNORECASE)
        return variant_that_is(pruned=is_pruned, int8=self._is_quantized())

    def _is_quantized(self) -> bool:
        if self.kind == "tflite":
            return tflite_files.is_quantized(self.path)
        if self.path.suffix.lower() in (".keras", *_HDF5_SUFFIXES) and not _is_zip(self.path):
            return False
        if self.format == "torch" or self.path.suffix.lower() == ".keras":
            # torch reads its own weights, whatever their size. All of a Keras file gets unpacked.
            with opened_zip(self.path, _TEXT_SUFFIXES if self.format == "torch" else "") as archive:
                texts = (name for name in archive.namelist() if name.endswith(_TEXT_SUFFIXES))
                return any(_INT8_WORDS.search(archive.read(name)) for name in texts)
        file = self.path / SAVED_MODEL_FILE if self.path.is_dir() else self.path
        if not file.stat().st_size:
            return False
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
            return re.search(_INT8_OPERATORS[self.kind], data) is not None

    def files(self) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        return [self.path / SAVED_MODEL_FILE, *sorted((self.path / "variables").glob("*"))]


def _is_zip(path: Path) -> bool:
    """Whether a file starts as a zip does. One that is cut short is still reported as a zip."""
    with path.open("rb") as stream:
        return stream.read(2) == b"PK"


def models_at(path: Path, shown_as: Path) -> list[ModelFile]:
    """Return the models at a path, or raise an error that says why there is none."""
    path = path.absolute()
    path = path.parent if path.name == SAVED_MODEL_FILE else path
    if kind := _kind_of(path) or (library_of_file(path) if path.is_file() else None):
        return [ModelFile(path, kind)]
    found = _without_by_products(list(_models_in(path))) if path.is_dir() else []
    if found:
        return found if len(found) > 1 else [ModelFile(found[0].path, found[0].kind)]
    if (path / "config.json").is_file():
        return [ModelFile(path, "checkpoint")]
    suffix = path.suffix.lower()
    if suffix in (*_TORCH_SUFFIXES, ".safetensors", ".ckpt"):
        raise InputError(
            f"{shown_as} is not TorchScript or a torch.export program. It may hold weights alone.",
            "Save the model with torch.export.save or torch.jit.save, or give the weights to a zoo "
            "entry with --weights.",
        )
    if suffix in (".json", ".txt", ".model", ".bst"):
        raise InputError(
            f"{shown_as} is not a model that toolkit can read.",
            "For boosted trees, give what save_model writes: .json or .ubj for XGBoost, .txt for "
            "LightGBM, or .cbm for CatBoost. A dump lacks some of the model.",
        )
    raise InputError(
        f"{shown_as} is not a model that toolkit can read.",
        "Give an .onnx, .pb, .keras, .h5, .tflite, .pt, .pt2, .skops or .joblib file, a "
        "SavedModel, a Hugging Face folder, a Bundle, or a folder or zip that holds them.",
    )


def _without_by_products(files: list[ModelFile]) -> list[ModelFile]:
    """Take .tflite files only if there is no model that they came from, and .h5 files last of all.

    An .h5 file may hold only weights, or data.
    """

    def rank(file: ModelFile) -> int:
        is_hdf5 = file.path.suffix.lower() in _HDF5_SUFFIXES
        return 2 if is_hdf5 else int(file.kind == "tflite")

    files = [own for own in files if not own.name.endswith((".weights.h5", "tf_model.h5"))]
    return [file for file in files if rank(file) == min(map(rank, files))]


def _models_in(root: Path) -> Iterator[ModelFile]:
    seen = 0
    for folder, folders, files in os.walk(root):
        if (seen := seen + len(folders) + len(files)) > MAX_ENTRIES:
            raise InputError(
                f"{root} holds over {MAX_ENTRIES:,} files to look through.",
                "Give the path of the model inside.",
            )
        names = sorted(n for n in (*folders, *files) if not n.startswith((".", "__MACOSX")))
        kinds = {name: _kind_of(Path(folder, name)) for name in names}
        is_deep = len(Path(folder).relative_to(root).parts) >= MAX_DEPTH
        folders[:] = [n for n in names if n in folders and not kinds[n] and not is_deep]
        # Beside a neural network, a pickle is more likely to hold its labels or its settings.
        has_network = bool(set(kinds.values()) - {None, *LIBRARY_NAMES})
        for name, kind in kinds.items():
            if kind and not (has_network and name.endswith((".pkl", ".pickle"))):
                path = Path(folder, name)
                yield ModelFile(path, kind, str(path.relative_to(root)))


def _kind_of(path: Path) -> str | None:
    """Return the `ModelFile.kind` of a path, or None if it is not a model."""
    if path.is_dir():
        if (path / SAVED_MODEL_FILE).is_file():
            return "tensorflow"
        has_weights = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
        return "checkpoint" if has_weights else None
    if not path.is_file():
        return None
    if path.suffix.lower() in (".json", ".txt"):
        return library_of_file(path)
    if path.suffix.lower() not in _TORCH_SUFFIXES:
        return _KINDS.get(path.suffix.lower())
    if not zipfile.is_zipfile(path):
        return None
    with opened_zip(path, _TEXT_SUFFIXES) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        return TORCHSCRIPT
    return "torch" if "archive_format" in names else None
