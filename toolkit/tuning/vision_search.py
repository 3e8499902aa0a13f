"""The search over Recipes for a detector, a segmenter or an image encoder.

Most is gained by a smaller input and by quicker decoding. Neither needs a refit, so both are tried
on every model that passes, before the slow steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from toolkit.bundle import Bundle
from toolkit.data.images.decoding import reduced_image
from toolkit.errors import Unsupported
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.prune import Prune
from toolkit.models.steps.quantize import Quantize
from toolkit.models.steps.step import Step, StepContext
from toolkit.models.steps.vision import (
    FewerDecoderLayers,
    FewerQueries,
    QuickDecoding,
    SmallerInput,
)
from toolkit.processors.image_transforms import resized_size
from toolkit.tasks import task_of
from toolkit.tasks.object_detection import ObjectDetection
from toolkit.tasks.vision.photo_task import PhotoTask
from toolkit.tuning.search import Search
from toolkit.tuning.trials import Trial

_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_REMOVED_LAYERS, _QUERY_SHARES = (1, 2, 3), (0.8, 0.6)
_WEIGHT_RATIOS = (0.15, 0.3, 0.45)
# int8 may be slower than float for a model that takes less than this, so float is reduced too.
_SMALL_SECONDS = 0.1
_SEEN_PHOTOS = 16


@dataclass
class VisionSearch:
    search: Search
    context: StepContext
    # The photos to search on, and the seconds that float takes for one.
    photos: Sequence[object]
    sample_seconds: float
    notes: list[str]

    def run(self, source: Trial, plain: Trial) -> None:
        """Go on from the float model and from round-to-nearest int8."""
        if plain.refusal or self.sample_seconds < _SMALL_SECONDS:
            self._reduce(source)
        if not plain.refusal:
            self._reduce(plain)
        int8: list[Step] = []
        if plain.search:
            # A fitted model is nearer to float, which leaves more of the limit for the other steps.
            step = Quantize("fitted" if self.context.original.info.convolutional else "static")
            if not (fitted := self.search.try_steps([step], self.context)).refusal:
                int8 = [step]
                self._reduce(fitted)
        for ratio in _WEIGHT_RATIOS:
            if (pruned := self.search.try_steps([Prune(ratio), *int8], self.context)).refusal:
                return
            self._reduce(pruned)

    def _reduce(self, trial: Trial) -> None:
        assert trial.bundle
        if trial.bundle.info.image:
            trial = self._furthest(trial, map(SmallerInput, _SCALES))
            if self._decodes_less(trial):
                trial = self._furthest(trial, [QuickDecoding()])
        task = task_of(self.context.original)
        if not (isinstance(task, PhotoTask) or trial.positions):
            # An encoder that keeps its input may still do less with it.
            self.search.search_positions(trial)
        if (
            isinstance(task, ObjectDetection)
            and not task.info.processor
            and task.layout.format == "detr"
        ):
            queries = task.reference.outputs[task.layout.boxes].shape[1]
            trial = self._furthest(trial, map(FewerDecoderLayers, _REMOVED_LAYERS))
            self._furthest(trial, (FewerQueries(round(own * queries)) for own in _QUERY_SHARES))

    def _decodes_less(self, trial: Trial) -> bool:
        """Return whether quick decoding would reduce any of the first photos."""
        assert trial.bundle and trial.bundle.info.image
        needed = partial(resized_size, trial.bundle.info.image)
        decoded = (reduced_image(own, needed) for own in self.photos[:_SEEN_PHOTOS])
        return any(image.size != size for image, size in decoded)

    def _furthest(self, source: Trial, steps: Iterable[Step]) -> Trial:
        """Try each of ever stronger Steps on `source`, and return the last one that passes."""
        assert source.bundle
        best, titles = source, set[str]()
        for step in steps:
            try:
                bundle = apply_steps(source.bundle, [step], self.context)
            except Unsupported as error:
                self.notes.append(error.message)
                break
            # Two scales may round to one size.
            title = _title(step, bundle)
            if title in titles or (
                isinstance(step, SmallerInput) and title == _title(step, source.bundle)
            ):
                continue
            titles.add(title)
            trial = self.search.try_reduced(
                source, bundle, ", ".join(filter(None, [source.positions, title]))
            )
            if trial.refusal:
                break
            best = trial
        return best


def _title(step: Step, bundle: Bundle) -> str:
    match step:
        case FewerDecoderLayers(removed):
            return f"decoder shorter by {removed}"
        case FewerQueries(kept):
            return f"{kept} queries"
        case SmallerInput() if image := bundle.info.image:
            return f"{image.resize if image.longest else 'x'.join(map(str, image.size))} pixels"
    return "quick decoding"
