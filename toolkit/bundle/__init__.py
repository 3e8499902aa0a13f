"""A Bundle: a self-contained folder with a model, how to feed it, and `bundle.json`."""

from toolkit.bundle.evidence import Accuracy, Tuning
from toolkit.bundle.folder import Bundle, open_bundle, seal, write_info, write_labels
from toolkit.bundle.info import (
    BOOSTER_FILES,
    FORMAT_VERSION,
    INFO_FILE,
    LABELS_FILE,
    LIBRARY_NAMES,
    MAX_INFO_BYTES,
    MODEL_FILES,
    REFERENCE_FILE,
    SAVED_MODEL_FILE,
    TOKENIZER_FILE,
    TORCHSCRIPT,
    TORCHSCRIPT_FILE,
    WEIGHTS_SUFFIX,
    BundleInfo,
    FileName,
    Source,
)
from toolkit.bundle.output_kinds import OutputAgreement, OutputKind
from toolkit.bundle.processing import ImageSettings, Pooling, TableSettings, TextSettings
from toolkit.bundle.record import Record
from toolkit.bundle.tensors import TEXT, Quantized, TensorSpec
from toolkit.bundle.variants import (
    Pruning,
    Quantization,
    Repair,
    SelfCheck,
    Target,
    quantized_elsewhere,
)

__all__ = [
    "BOOSTER_FILES",
    "FORMAT_VERSION",
    "INFO_FILE",
    "LABELS_FILE",
    "LIBRARY_NAMES",
    "MAX_INFO_BYTES",
    "MODEL_FILES",
    "REFERENCE_FILE",
    "SAVED_MODEL_FILE",
    "TEXT",
    "TOKENIZER_FILE",
    "TORCHSCRIPT",
    "TORCHSCRIPT_FILE",
    "WEIGHTS_SUFFIX",
    "Accuracy",
    "Bundle",
    "BundleInfo",
    "FileName",
    "ImageSettings",
    "OutputAgreement",
    "OutputKind",
    "Pooling",
    "Pruning",
    "Quantization",
    "Quantized",
    "Record",
    "Repair",
    "SelfCheck",
    "Source",
    "TableSettings",
    "Target",
    "TensorSpec",
    "TextSettings",
    "Tuning",
    "open_bundle",
    "quantized_elsewhere",
    "seal",
    "write_info",
    "write_labels",
]
