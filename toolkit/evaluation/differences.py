"""The photos on which a variant differs most from its baseline, drawn for a report."""

import base64
import heapq
import io
from collections.abc import Sequence
from pathlib import Path

from toolkit.data import as_image
from toolkit.evaluation.dataset import Dataset
from toolkit.results.records import Difference
from toolkit.tasks import Answer, Task
from toolkit.tasks.vision.photo_task import PhotoTask

_PHOTOS, _LONGEST_SIDE, _JPEG_QUALITY = 4, 560, 75


def largest_differences(
    task: Task, answers: Sequence[Answer], baseline: Sequence[Answer], examples: Dataset
) -> tuple[Difference, ...]:
    if not isinstance(task, PhotoTask):
        return ()
    photos = (photo for chunk in examples for photo in chunk.inputs)
    cases = (
        (task.difference(a, b), photo, a, b)
        for photo, a, b in zip(photos, answers, baseline, strict=True)
    )
    return tuple(
        Difference(Path(photo).name, _drawn(task, photo, theirs), _drawn(task, photo, ours))
        for distance, photo, ours, theirs in heapq.nlargest(_PHOTOS, cases, lambda own: own[0])
        if distance > 0
    )


def _drawn(task: PhotoTask, photo: str, answer: Answer) -> str:
    image, stream = as_image(photo), io.BytesIO()
    width = image.width
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    drawing = task.draw(image, task.as_prediction(answer), image.width / width)
    drawing.save(stream, "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(stream.getvalue()).decode()
