"""Saving what `run` finds in photos as pictures: drawings, and masks."""

import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.data import Examples, as_image
from toolkit.errors import InputError
from toolkit.files import check_parents, write_atomically
from toolkit.tasks import Prediction, Task
from toolkit.tasks.image_segmentation import ImageSegmentation, masks_in
from toolkit.tasks.vision.mask_layouts import as_png
from toolkit.tasks.vision.photo_task import PhotoTask

_JPEG_QUALITY = 92


@dataclass
class Pictures:
    """The folders that --draw and --masks name. A picture is named after its photo."""

    drawings: Path | None
    masks: Path | None
    _stems: set[str] = field(default_factory=set)

    def check(self, task: type[Task], examples: Examples) -> None:
        """Refuse a task that has no such pictures, and a folder that holds any of the photos."""
        wanted = ("--draw", self.drawings, PhotoTask), ("--masks", self.masks, ImageSegmentation)
        for flag, folder, kind in wanted:
            if folder is None:
                continue
            if not issubclass(task, kind):
                raise InputError(f"{task.name} has nothing for {flag} to save.", "Leave it out.")
            check_parents(folder / "photo")
            sources = {Path(own).parent for own in examples.inputs}
            if folder.exists() and any(map(folder.samefile, filter(os.path.isdir, sources))):
                raise InputError(
                    f"{folder} holds the photos themselves.", f"Give {flag} another folder."
                )

    def save(self, task: Task, examples: Examples, predictions: list[Prediction]) -> None:
        """Write the pictures, and put their paths in the predictions."""
        if not (isinstance(task, PhotoTask) and (self.drawings or self.masks)):
            return
        self.check(type(task), examples)
        for source, prediction in zip(examples.inputs, predictions, strict=True):
            stem = self._unused_stem(Path(source).stem)
            if self.drawings:
                stream = io.BytesIO()
                task.draw(as_image(source), prediction).save(stream, "JPEG", quality=_JPEG_QUALITY)
                write_atomically(path := self.drawings / f"{stem}.jpg", stream.getvalue())
                prediction["drawing"] = str(path)
            for found in masks_in(prediction) if self.masks else ():
                assert self.masks
                inner = re.sub(r"\W", "_", found.get("name", ""))
                write_atomically(path := self.masks / inner / f"{stem}.png", as_png(found["mask"]))
                found["mask"] = str(path)

    def _unused_stem(self, stem: str) -> str:
        """Number the photos that have the same name in different folders."""
        name, copy = stem, 1
        while name.casefold() in self._stems:
            name = f"{stem}-{(copy := copy + 1)}"
        self._stems.add(name.casefold())
        return name
