"""Writing a Bundle into a model repository for Triton, which is what `get --format triton` does.

The version's folder is the whole Bundle. Triton loads only its model file, and `serve` all of it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, TensorSpec, write_info
from toolkit.errors import InputError, Unsupported
from toolkit.execution.ready import run_job
from toolkit.files import check_parents, staged
from toolkit.models.archives import check_output, format_of_output
from toolkit.models.names import served_name
from toolkit.models.store import accuracy_of
from toolkit.protocol.shapes import FREE
from toolkit.protocol.tensors import DATATYPES
from toolkit.serving.model_config import THREADS_OF_ALL, THREADS_OF_EACH
from toolkit.serving.model_worker import load_model
from toolkit.tasks import task_type_of
from toolkit.tasks.common.retrieval import SearchTask

VERSION = "1"

_LABELS_FILE = "labels.txt"
_UNTUNED_BATCH = 8


def check_repository(output: Path | None) -> Path:
    """Refuse an --output that cannot be a repository, before any work is done."""
    if output is None:
        raise InputError("--format triton needs --output.", "Name the repository's folder.")
    if format_of_output(output) or output.suffix.lower() == ".zip" or output.is_file():
        raise InputError(f"{output} cannot be a model repository.", "Give --output a folder.")
    check_parents(output)
    return output


def write_model(bundle: Bundle, repository: Path, force: bool, inputs: Iterable[object]) -> Path:
    """Add the model to a repository, whose other models stay, and return the model's folder.

    `inputs` are the command's other arguments, none of which may be replaced.
    """
    from google.protobuf import json_format, text_format

    from toolkit.protocol.messages import message

    _check_one_graph(bundle.info)
    folder = repository / served_name(bundle.info.name)
    check_output(folder, force, inputs, is_folder=True)
    config = _config(bundle, folder.name)
    labels, main = bundle.labels(), bundle.info.main_output
    with staged(folder.resolve()) as staging:
        bundle.copy_files(staging / VERSION)
        info = bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)})
        write_info(staging / VERSION, info)
        if labels and main.fixed(-1) == len(labels):
            lines = "".join(f"{' '.join(label.splitlines())}\n" for label in labels)
            (staging / _LABELS_FILE).write_text(lines, encoding="utf-8")
            config["output"][info.outputs.index(main)]["label_filename"] = _LABELS_FILE
        parsed = json_format.ParseDict(config, message("ConfigFile")())
        text = text_format.MessageToString(parsed, use_short_repeated_primitives=True)
        (staging / "config.pbtxt").write_text(text, encoding="utf-8")
    return folder


def _check_one_graph(info: BundleInfo) -> None:
    if info.cascade or info.rescoring:
        raise Unsupported(
            f"{info.name} is a cascade, whose stages Triton cannot run.",
            "Tune it with --no-cascade, or serve it with `toolkit serve`.",
        )
    if info.components or info.generation:
        raise not_one_graph(info.name)


def not_one_graph(name: str) -> Unsupported:
    return Unsupported(
        f"{name} is not one ONNX graph, so it has no triton format.",
        "Serve it with `toolkit serve`.",
    )


def _config(bundle: Bundle, name: str) -> dict[str, Any]:
    info, tuning = bundle.info, bundle.info.tuning
    batch, case = _max_batch_size(bundle), read_cases(bundle.path)[0]
    backend, parameters = _backend_and_parameters(info)
    config: dict[str, Any] = {
        "name": name,
        "backend": backend,
        "default_model_filename": info.model_file,
        "max_batch_size": batch,
        "input": [_tensor(own, case.inputs[own.name].ndim, batch) for own in info.inputs],
        "output": [_tensor(own, case.outputs[own.name].ndim, batch) for own in info.outputs],
        "instance_group": [{"count": tuning.instances if tuning else 1, "kind": "KIND_CPU"}],
        "parameters": {key: {"string_value": str(value)} for key, value in parameters.items()},
    }
    return config | ({"dynamic_batching": {}} if batch > 1 else {})


def _max_batch_size(bundle: Bundle) -> int:
    """Return the most rows to run at once, or 0 if Triton must not join requests."""
    info = bundle.info
    specs = (*info.inputs, *info.outputs)
    if not info.is_batch_first or any(not spec.shape or spec.fixed(0) for spec in specs):
        return 0
    if info.quantization and info.quantization.rows_singly:
        return 1
    # Triton joins rows without the test that `serve` makes, so that test is made now.
    backend = BACKENDS["openvino" if info.variant == "bf16" else "onnxruntime"]
    title = f"Testing whether {info.name} can be batched"
    if not run_job(title, backend, load_model, bundle, backend.name, 1).can_batch:
        progress.note(
            f"A row's answer from {info.name} may depend on the other rows of its batch, so "
            "Triton is told not to join requests (max_batch_size: 0)."
        )
        return 0
    # A search model is tuned on whole calls, which say nothing of a batch size.
    if info.tuning and not issubclass(task_type_of(info), SearchTask):
        return info.tuning.batch
    return _UNTUNED_BATCH


def _backend_and_parameters(info: BundleInfo) -> tuple[str, dict[str, object]]:
    tuning = info.tuning
    if info.variant == "bf16" or (tuning and tuning.backend == "openvino"):
        parameters: dict[str, object] = {}
        if tuning:
            # Its instances share one compiled model, which needs a stream for each.
            threads = tuning.threads * tuning.instances
            parameters = {"NUM_STREAMS": tuning.instances, THREADS_OF_ALL: threads}
        if info.variant == "bf16":
            return "openvino", parameters | {"HINT_BF16": "YES"}
        progress.warn(
            "Triton's OpenVINO backend may compute in bf16 on a CPU that has it, which was not "
            "measured. Check the accuracy there, or tune with --backend onnxruntime."
        )
        return "openvino", parameters
    if tuning and tuning.backend != "onnxruntime":
        progress.warn(
            f"{info.name} was tuned on {tuning.backend}, and Triton will run it on ONNX Runtime. "
            "For settings that were measured on that, tune with --backend onnxruntime."
        )
    return "onnxruntime", {THREADS_OF_EACH: tuning.threads} if tuning else {}


def _tensor(spec: TensorSpec, rank: int, max_batch_size: int) -> dict[str, Any]:
    """Describe a tensor. `rank` is that of its reference value, since a graph may not give one."""
    dims = [spec.fixed(axis) or FREE for axis in range(rank)][1 if max_batch_size else 0 :]
    data_type = f"TYPE_{DATATYPES[spec.dtype].replace('BYTES', 'STRING')}"
    # Triton has no empty dims. One value for each row needs a reshape, and a scalar must have none.
    reshape: dict[str, Any] = {"reshape": {}} if max_batch_size and not dims else {}
    return {"name": spec.name, "data_type": data_type, "dims": dims or [1], **reshape}
