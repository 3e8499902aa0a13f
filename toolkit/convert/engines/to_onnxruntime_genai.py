"""Calling ONNX Runtime GenAI's model builder."""

import shutil
import sys
from pathlib import Path

from toolkit.backends.engines.onnxruntime_genai import CONFIG_FILE
from toolkit.convert.engines.conversion import Conversion, Converter, Weights

_METHODS = {"nothing": "k_quant", "output": "k_quant_last", "sensitive": "k_quant_mixed"}


def _convert(job: Conversion) -> int:
    import onnxruntime_genai

    onnxruntime_genai.disable_telemetry_events()
    # The builder imports its neighbours as if it were run as a script.
    sys.path.append(str(Path(onnxruntime_genai.__file__).with_name("models")))
    from onnxruntime_genai.models import builder

    weights, built = job.weights, job.scratch / "built"
    options = ["hf_token=false", "hf_remote=false"]
    options += [f"block_size={weights.group_size}"] if weights.group_size else []
    options += [f"algo_config={_METHODS[weights.wider]}"] if weights.wider else []
    precision = {"float": "fp32"}.get(weights.variant, weights.variant)
    given = None, str(job.checkpoint), str(built), precision, "cpu", str(job.scratch / "cache")
    try:
        builder.create_model(*given, **builder.parse_extra_options(*given, options))
    except NotImplementedError as error:
        raise job.lacks_architecture() from error
    job.folder.mkdir()
    for file in (built / CONFIG_FILE, *built.glob("*.onnx*")):
        shutil.move(file, job.folder)
    return _table_bytes(job.folder / "model.onnx")


def _table_bytes(file: Path) -> int:
    """In int8 the builder keeps a float copy of the embeddings, even if the output shares them."""
    import onnx_ir

    return sum(
        value.const_value.nbytes
        for value in onnx_ir.load(file).graph.initializers.values()
        if value.const_value is not None
        and all(use.node.op_type.startswith("Gather") for use in value.uses())
    )


CONVERTER = Converter(
    _convert,
    {
        "g128": Weights("int8", 128),
        "g32": Weights("int8", 32),
        "g32 sensitive": Weights("int4", 32, "sensitive"),
        "g32 output": Weights("int4", 32, "output"),
        "g64 nothing": Weights("int4", 64, "nothing"),
    },
    defaults=("g128", "g32 output"),
)
