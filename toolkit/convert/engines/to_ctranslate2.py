"""Calling CTranslate2's converter."""

import shutil

from toolkit.bundle import TOKENIZER_FILE
from toolkit.convert.engines.conversion import PARAGRAPH, Conversion, Converter, Weights
from toolkit.convert.engines.smoothing import MODEL_TYPES, smooth_output_layer


def _convert(job: Conversion) -> None:
    from ctranslate2.converters import transformers

    if type(job.model.config).__name__ not in transformers._MODEL_LOADERS:
        raise job.lacks_architecture()
    if text := job.weights.calibration:
        smooth_output_layer(job.model, job.tokenizer, text.split(PARAGRAPH))
    converter = transformers.TransformersConverter(str(job.checkpoint))
    converter.load_model = lambda *_, **__: job.model
    is_float = job.weights.variant == "float"
    converter.convert(str(job.folder), quantization="float32" if is_float else "int8")
    if job.kind == "whisper":
        job.tokenizer.backend_tokenizer.save(str(job.folder / TOKENIZER_FILE))
        shutil.copy(job.checkpoint / "preprocessor_config.json", job.folder)


CONVERTER = Converter(
    _convert,
    {"per row": Weights("int8")},
    ("per row",),
    takes_calibration=lambda _, model_type, variant: (
        model_type in MODEL_TYPES and variant == "int8"
    ),
)
