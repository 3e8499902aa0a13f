"""Export a model as sentence-transformers' guide says, in int8 for ONNX Runtime or OpenVINO.

    python export_for_search_peers.py onnx|openvino CLASS CHECKPOINT OUTPUT CALIBRATION_FOLDER

The calibration folder has a train.jsonl with a `text` on each line. It uses none of toolkit's code.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

# Telemetry must be off before any peer is imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1"}
sys.modules["openvino_telemetry"] = None

backend, kind, checkpoint, output, calibration = sys.argv[1:]
library = import_module("sentence_transformers")
model = getattr(library, kind)(checkpoint, backend=backend, device="cpu")
model.save_pretrained(output)
if backend == "onnx":
    flags = Path("/proc/cpuinfo").read_text().split()
    level = next((own for own in ("avx512_vnni", "avx2") if own in flags), "arm64")
    library.export_dynamic_quantized_onnx_model(model, level, output, file_suffix="quantized")
else:
    data = calibration, "default", "train", "text"
    library.export_static_quantized_openvino_model(model, None, output, *data)
