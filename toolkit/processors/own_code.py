"""A user's own processor: a class in a Python file, with `preprocess` and `postprocess`."""

import hashlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
from PIL import Image

from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import BundleInfo, TensorSpec
from toolkit.data.text_files import open_binary
from toolkit.errors import InputError, first_words, suggest
from toolkit.processors.image_recipes import settings_from_line
from toolkit.processors.image_transforms import transform

OWN_TASKS = (
    "object-detection",
    "image-segmentation",
    "image-feature-extraction",
    "image-classification",
)


class OwnProcessor:
    """Runs the user's code, and turns whatever goes wrong in it into an InputError."""

    def __init__(self, file: Path, class_name: str) -> None:
        self.file, self.name = file, class_name
        with open_binary(file) as stream:
            source = stream.read()
        self.digest = hashlib.sha256(source).hexdigest()
        with self._running(f"Loading {file.name}"):
            module = _module(source, f"toolkit_processor_{self.digest[:16]}")
        classes = {k: own for k, own in vars(module).items() if isinstance(own, type)}
        if class_name not in classes:
            raise InputError(f"{file} has no class {class_name}.", suggest(class_name, classes))
        with self._running(f"{class_name}()"):
            self._instance = classes[class_name]()
        given = self.setting("preprocess")
        self._recipe = (
            settings_from_line(given, f"of {class_name}") if isinstance(given, str) else None
        )
        for method in ("postprocess",) if self._recipe else ("preprocess", "postprocess"):
            if not callable(self.setting(method)):
                raise InputError(f"{class_name} has no method {method}.", f"Add it in {file}.")
        if self.task not in OWN_TASKS:
            raise InputError(
                f"{class_name} does not say which task's results it returns.",
                f"Set its attribute `task` to one of {', '.join(OWN_TASKS)}.",
            )

    @classmethod
    def named(cls, text: str) -> Self:
        """Load the class that `--processor FILE.py:Class` names."""
        file, _, name = str(text).rpartition(":")
        if not (file and name.isidentifier()):
            raise InputError(f"--processor {text} names no class.", "Give it as FILE.py:Class.")
        return cls(Path(file).expanduser(), name)

    def setting(self, name: str, default: Any = None) -> Any:
        return getattr(self._instance, name, default)

    @property
    def task(self) -> str:
        return str(self.setting("task"))

    @property
    def labels(self) -> tuple[str, ...]:
        with self._running(f"Reading the labels of {self.name}"):
            names = self.setting("labels", ())
            if isinstance(names, Mapping):
                names = [names[index] for index in range(len(names))]
            return tuple(map(str, names or ()))

    def inputs(self, info: BundleInfo, image: Image.Image) -> Tensors:
        """Return a batch of one. An array that lacks the batch axis is given it."""
        with self._running(f"{self.name}.preprocess"):
            made = self._preprocess(info.main_input, image)
            given = made if isinstance(made, Mapping) else {info.main_input.name: made}
            arrays = {name: np.asarray(value) for name, value in given.items()}
        for spec in info.inputs:
            if spec.name in arrays and arrays[spec.name].ndim == len(spec.shape) - 1:
                arrays[spec.name] = arrays[spec.name][None]
        try:
            return arrays if (info.fixed_batch or 1) > 1 else conform(info, arrays)
        except InputError as error:
            cause = f"What {self.name}.preprocess returns does not fit the model."
            raise InputError(f"{cause} {error.message}", error.hint) from None

    def _preprocess(self, spec: TensorSpec, image: Image.Image) -> Any:
        if self._recipe is None:
            return self._instance.preprocess(image)
        pixels = transform(self._recipe, image)
        pixels = pixels if spec.size(3) == 3 else pixels.transpose(2, 0, 1)
        return np.ascontiguousarray(pixels.round() if spec.dtype == "uint8" else pixels, spec.dtype)

    def results(self, outputs: Tensors, image: Image.Image) -> Any:
        with self._running(f"{self.name}.postprocess"):
            return self._instance.postprocess(dict(outputs), image)

    @contextmanager
    def expecting(self, form: str) -> Iterator[None]:
        """Explain a failure to read what `results` gave, which should have this form."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"What {self.name}.postprocess returns is not understood: "
                f"{type(error).__name__}: {first_words(error)}.",
                f"Return {form}.",
            ) from error

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [own.lineno for own in frames if own.filename.startswith("toolkit_processor_")]
            hint = "Correct it."
            if isinstance(error, ImportError):
                hint = "A processor is one file, and can count only on NumPy and Pillow."
            raise InputError(
                f"{what} failed{f' at line {lines[-1]}' if lines else ''}: "
                f"{type(error).__name__}: {first_words(error)}.",
                hint,
            ) from error


@cache
def _module(source: bytes, name: str) -> ModuleType:
    """Run a file once. Importing it would leave a __pycache__ in the Bundle."""
    sys.modules[name] = module = ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
    return module
