"""Calling Optimum Intel, which is OpenVINO GenAI's converter."""

import shutil
from pathlib import Path

from toolkit.backends.engines.openvino_genai import BACKEND, QUANTIZED_FILE
from toolkit.backends.engines.openvino_whisper import DETECTOR_FILE
from toolkit.builds.environments import add_on
from toolkit.convert.engines.conversion import Conversion, Converter, Weights

# Each of these asks for torch, which the torch build lends to them.
_PACKAGES = ("optimum-intel==2.4.0", "optimum==2.3.1", "silero-vad==6.3")
_DETECTOR = "silero_vad/data/silero_vad_16k_sequence.onnx"
_TASKS = {"decoder": "text-generation", "whisper": "automatic-speech-recognition"}
_WIDER = {
    "nothing": ["--all-layers", "--ratio=1"],
    "output": ["--ratio=1"],
    "sensitive": ["--ratio=0.7"],
}
# Importing openvino or nncf sends a usage event, unless their telemetry module cannot be imported.
_COMMAND = (
    "import sys; sys.modules['openvino_telemetry'] = None; "
    "from optimum.commands.optimum_cli import main; main()"
)
_KEPT = ("*.xml", "*.bin", "config.json", "generation_config.json", "preprocessor_config.json")


def _convert(job: Conversion) -> None:
    weights, built = job.weights, job.scratch / "built"
    options = [f"--task={_TASKS[job.kind]}-with-past", "--library=transformers"]
    options += [f"--weight-format={ {'float': 'fp32'}.get(weights.variant, weights.variant) }"]
    if weights.wider:
        options += [f"--group-size={weights.group_size}", "--group-size-fallback=adjust"]
        options += _WIDER[weights.wider]
    # A language model is given token ids.
    options += [] if job.kind == "whisper" else ["--disable-convert-tokenizer"]
    command = ["-c", _COMMAND, "export", "openvino", f"--model={job.checkpoint}", *options, built]
    job.run_python(command, [*job.tools, *job.engine_paths])
    job.folder.mkdir()
    for file in {file for pattern in _KEPT for file in built.glob(pattern)}:
        shutil.move(file, job.folder)
    if weights.variant != "float":
        shutil.move(built / QUANTIZED_FILE, job.folder)
    if job.kind == "whisper":
        shutil.copyfile(job.tools[-1] / _DETECTOR, job.folder / DETECTOR_FILE)


def _tools() -> list[Path]:
    return [add_on(BACKEND.build, requirement) for requirement in _PACKAGES]


CONVERTER = Converter(
    _convert,
    {
        "per row": Weights("int8"),
        "g32 sensitive": Weights("int4", 32, "sensitive"),
        "g32 output": Weights("int4", 32, "output"),
        "g64 nothing": Weights("int4", 64, "nothing"),
    },
    defaults=("per row", "g32 output"),
    tools=_tools,
)
