"""The input files that both commits are given. Each is written once, from DATA or from a seed."""

import csv
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from common.published_models import PUBLISHED_MODELS, image_arrays

from toolkit.files import staged

AMINO_ACIDS = list("ACDEFGHIKLMNPQRSTVWY")


@dataclass(frozen=True)
class Inputs:
    data: Path
    folder: Path

    def sentences(self, part: str, count: int) -> list[str]:
        """Return sentences of SST-2's `train` or `dev` part, repeated if there are too few."""
        lines = (self.data / f"sst2/{part}.tsv").read_text().splitlines()[1:]
        return [line.split("\t")[0] for line in islice(cycle(lines), count)]

    def sentence_table(self, count: int) -> Path:
        return self._table(f"sentences-{count}.csv", self.sentences("train", count))

    def protein_table(self, count: int) -> Path:
        random = np.random.default_rng(0)
        sizes = random.integers(10, 60, count)
        proteins = (" ".join(random.choice(AMINO_ACIDS, size)) for size in sizes)
        return self._table(f"proteins-{count}.csv", proteins)

    def calibration_images(self, count: int) -> Path:
        """Return a folder of ImageNet training images, spread evenly over the classes."""

        def write(folder: Path) -> None:
            files = sorted((self.data / "imagenet/calib").glob("*/*"))
            folder.mkdir()
            for file in files[:: len(files) // count][:count]:
                shutil.copy(file, folder)

        return self._written(f"images-{count}", write)

    def published_arrays(self, name: str, part: str, count: int) -> Path:
        """Return an .npz file of `calib` or `val` images, as a published model takes them."""
        model = PUBLISHED_MODELS[name]
        images = self.data / model.data_set / part
        return self._arrays(
            f"{name}-{part}-{count}.npz",
            lambda: {model.input_name: image_arrays(model, images, count)},
        )

    def random_rows(self, count: int, features: int) -> Path:
        return self._arrays(
            f"rows-{count}x{features}.npz",
            lambda: {"X": np.random.default_rng(1).normal(size=(count, features))},
        )

    def _table(self, name: str, texts: Iterable[str]) -> Path:
        def write(file: Path) -> None:
            with file.open("w", newline="") as stream:
                csv.writer(stream).writerows([text] for text in ("text", *texts))

        return self._written(name, write)

    def _arrays(self, name: str, make: Callable[[], dict[str, np.ndarray]]) -> Path:
        def write(file: Path) -> None:
            with file.open("wb") as stream:
                np.savez(stream, **make())

        return self._written(name, write)

    def _written(self, name: str, write: Callable[[Path], None]) -> Path:
        if not (path := self.folder / name).exists():
            with staged(path) as temporary:
                write(temporary)
        return path
