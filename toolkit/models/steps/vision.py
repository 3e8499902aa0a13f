"""Steps that give a detector or a segmenter less to do. They change no weight."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle, seal
from toolkit.execution.ready import run_job
from toolkit.models.steps.step import Step, StepContext

_RUNTIME = "onnxruntime"


@dataclass(frozen=True)
class QuickDecoding(Step):
    """Decode a JPEG file at the smallest scale that is large enough for the model's input."""

    name, technique = "quick-decoding", "pruned"

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        settings = bundle.info.image
        assert settings
        image = settings.model_copy(update={"reduces_jpeg": True})
        bundle.copy_files(folder)
        return seal(
            folder, bundle.changed_to(bundle.info.variant).model_copy(update={"image": image})
        )


@dataclass(frozen=True)
class _GraphChange(Step):
    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        from toolkit.compression.jobs import RECIPE_VERSION

        return [RECIPE_VERSION, super().cache_key(bundle, context)]


@dataclass(frozen=True)
class SmallerInput(_GraphChange):
    """Resize photos to about `scale` times the sides that the model was made for."""

    name, technique = "smaller-input", "pruned"

    scale: float

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        from toolkit.compression.jobs import reduce_input_size

        title = f"Giving {bundle.info.name} a smaller input"
        return run_job(title, BACKENDS[_RUNTIME], reduce_input_size, bundle, folder, self.scale)


@dataclass(frozen=True)
class FewerDecoderLayers(_GraphChange):
    name, technique = "fewer-decoder-layers", "pruned"

    removed: int

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        from toolkit.compression.jobs import drop_decoder_layers

        title = f"Shortening the decoder of {bundle.info.name}"
        return run_job(title, BACKENDS[_RUNTIME], drop_decoder_layers, bundle, folder, self.removed)


@dataclass(frozen=True)
class FewerQueries(_GraphChange):
    name, technique = "fewer-queries", "pruned"

    kept: int

    @property
    def uses_calibration(self) -> bool:
        return True

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        from toolkit.compression.jobs import keep_best_queries

        assert context.samples
        job = bundle, folder, self.kept, context.samples
        return run_job(
            f"Ranking the queries of {bundle.info.name}",
            BACKENDS[_RUNTIME],
            keep_best_queries,
            *job,
        )
