"""toolkit and its peers on photos, each in a process of its own."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from common.ratios import PROGRAMS
from common.running import Running, running
from common.sides import THREADS, checkpoint_of, python_in_build, python_with, save_batches
from common.vision_cases import VisionCase

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.convert.torch.export import export
from toolkit.convert.torch.request import ExportRequest
from toolkit.execution.ready import run_job
from toolkit.files import staged
from toolkit.models.sources.checkpoints import add_ons_for
from toolkit.tasks import task_of

_QUANTIZERS = "onnx==1.24.0", "onnxruntime==1.32.0", "openvino==2026.5.1", "nncf==3.4.0"
_OPENCV = "opencv-python-headless==4.12.0.88", "onnxruntime==1.32.0"
_PEERS = "onnxruntime per-channel", "onnxruntime by layer type", "nncf"


@dataclass(frozen=True)
class VisionSide:
    python: Sequence[object]
    kind: str
    model: Path
    # For a quantizer's model: the float Bundle whose processing it is given.
    source: Path | None = None

    def running(self, log: Path) -> AbstractContextManager[Running]:
        arguments = PROGRAMS / "run_vision.py", self.kind, self.model, self.source, THREADS
        return running([*self.python, *arguments], log)


def toolkit_side(bundle: Bundle) -> VisionSide:
    tuning = bundle.info.tuning
    return VisionSide(
        python_in_build(tuning.backend) if tuning else [sys.executable], "toolkit", bundle.path
    )


def peers_of(case: VisionCase, work: Path) -> dict[str, VisionSide]:
    if case.is_from_files:
        python = python_with(work / "peer-opencv", *_OPENCV)
        return {"OpenCV and ONNX Runtime": VisionSide([python], "opencv", Path(case.model))}
    plain = _plain_file(case, work)
    files = {"onnxruntime float": plain, "openvino float": plain}
    files |= {peer: own for peer in _PEERS if (own := _quantized(case, peer, plain, work))}
    runtimes = {peer: "onnxruntime" if "onnxruntime" in peer else "openvino" for peer in files}
    return {
        peer: VisionSide(python_in_build(runtime), runtime, files[peer], case.source.path)
        for peer, runtime in runtimes.items()
    }


def _plain_file(case: VisionCase, work: Path) -> Path:
    """Return the published file, or else torch's export with none of toolkit's optimizations."""
    if isinstance(case.model, Path):
        return case.model
    if not (folder := work / f"{case.name}-plain").exists():
        info, checkpoint = case.source.info, checkpoint_of(case.model)
        request = ExportRequest(info.name, info.task, info.source, "onnx")
        with staged(folder) as temporary:
            temporary.mkdir()
            job = checkpoint, temporary, request, add_ons_for(checkpoint)
            run_job("Exporting", BACKENDS["torch"], export, *job)
    return folder / "model.onnx"


def _quantized(case: VisionCase, peer: str, plain: Path, work: Path) -> Path | None:
    output = work / f"{case.name} {peer}.{'xml' if peer == 'nncf' else 'onnx'}"
    if not output.exists():
        task = task_of(case.source)
        photos = task.read(case.calibration, case.columns).sample(case.peer_photos)
        samples = save_batches(work / "samples.npz", task.processor.single_rows(photos))
        python = python_with(work / "peer-quantizers", *_QUANTIZERS)
        with (work / "peers.log").open("a") as log:
            command = [python, PROGRAMS / "quantize_with_peer.py", peer, plain, samples, output]
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                print(f"  {peer} fails on this model; peers.log says why.")
                return None
    return output
