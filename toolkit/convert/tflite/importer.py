"""Importing a .tflite file as a Bundle. This runs in the litert build."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import Settings
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.litert import LitertSession, Port
from toolkit.bundle import MODEL_FILES, Bundle, TensorSpec, seal, write_labels
from toolkit.convert.describe import Description
from toolkit.convert.importing import import_native
from toolkit.data import read_class_names
from toolkit.errors import InputError

_MAX_LABEL_BYTES = 16 << 20
_KEEP_VALUES = ("CAST", "DEQUANTIZE", "QUANTIZE", "RESHAPE", "SQUEEZE")


def import_tflite(path: Path, folder: Path, description: Description, variant: str) -> Bundle:
    """Make a Bundle in `folder` of a user's .tflite file, which is kept as it is."""
    from ai_edge_litert import schema_py_generated as schema

    try:
        session = LitertSession(path, Settings(1))
    except ValueError as error:
        raise InputError(
            f"{path} is damaged, or is not a model that LiteRT can read.",
            "Convert or download it again.",
        ) from error
    with blaming_the_model(f"load {path}"):
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    _check_operators(model, path)
    inputs = [_input_spec(name, port) for name, port in session.inputs.items()]
    probabilities = set(_probabilities(model))
    scores = [at for at, own in enumerate(session.outputs.values()) if own.tensor in probabilities]
    copy = shutil.copyfile(path, folder / MODEL_FILES["tflite"])
    bundle = import_native(
        path, copy, "litert", inputs, description, variant=variant, scores=scores
    )
    return bundle if description.labels else _with_packed_labels(bundle, path)


def _check_operators(model: Any, path: Path) -> None:
    """Refuse the operators of TensorFlow and of the Edge TPU, which need a library of their own."""
    names = {
        (code.customCode or b"").decode(errors="replace") for code in model.operatorCodes or ()
    }
    if found := sorted(name for name in names if name.startswith(("Flex", "edgetpu"))):
        raise InputError(
            f"{path} has the operator {', '.join(found[:5])}, which LiteRT does not have.",
            "Give the model that it was converted from, or convert that with TFLITE_BUILTINS only.",
        )


def _input_spec(name: str, port: Port) -> TensorSpec:
    if port.dtype.kind not in "biuf":
        raise InputError(
            f"The model's {name!r} is not a tensor of numbers.", "Convert it with numeric inputs."
        )
    shape = (size if size > 0 else "?" if at else "batch" for at, size in enumerate(port.shape))
    return TensorSpec(
        name=name,
        dtype="float32" if port.quantized else port.dtype.name,
        shape=tuple(shape),
        batch_axis=0 if port.shape else None,
        quantized=port.quantized,
    )


def _probabilities(model: Any) -> Iterator[str]:
    """Yield the names of the tensors that hold what a softmax or a sigmoid gave."""
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    keeping = {getattr(BuiltinOperator, name) for name in _KEEP_VALUES}
    for graph in model.subgraphs:
        found = set()
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            kind = max(code.builtinCode, code.deprecatedBuiltinCode)
            is_kept = kind in keeping and operator.inputs[0] in found
            if is_kept or kind in (BuiltinOperator.SOFTMAX, BuiltinOperator.LOGISTIC):
                found.add(operator.outputs[0])
        yield from ((graph.tensors[index].name or b"").decode() for index in found)


def _with_packed_labels(bundle: Bundle, path: Path) -> Bundle:
    """Take the labels from the zip at the file's end: the first list with a name for each class."""
    output, unfit = bundle.info.main_output, []
    if not zipfile.is_zipfile(path):
        return bundle
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        for member in archive.infolist():
            name = member.filename
            if not name.lower().endswith((".txt", ".csv")) or "vocab" in name.lower():
                continue
            try:
                with archive.open(member) as stream:
                    Path(scratch, "labels.txt").write_bytes(stream.read(_MAX_LABEL_BYTES))
                labels = read_class_names(Path(scratch, "labels.txt"))
            except (InputError, zipfile.BadZipFile):
                labels = ()
            if len(labels) == output.fixed(-1) or (len(labels), output.fixed(-1)) == (2, 1):
                write_labels(bundle.path, labels)
                return seal(bundle.path, bundle.info)
            unfit.append(name)
    if unfit:
        progress.warn(
            f"{unfit[0]} in {path.name} is not used, as it does not have one name for each class "
            f"of the output {output}. Give --labels or --output-name if you need the names."
        )
    return bundle
