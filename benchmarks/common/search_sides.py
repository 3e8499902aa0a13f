"""toolkit and its peers as embedders and rerankers, each in a process of its own."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common.ratios import PROGRAMS
from common.sides import THREADS, checkpoint_of, python_in_build, python_with

from toolkit.bundle import Bundle

_ONNX = "optimum-onnx[onnxruntime]==0.1.0", "transformers==4.57.6", "onnxruntime==1.32.0"
# optimum-onnx and optimum-intel cannot be installed together, and the first needs transformers 4.
_PACKAGES = {
    "peer-st": ("sentence-transformers[openvino]==6.3.0", "optimum-intel==2.4.0", "datasets"),
    "peer-st-onnx": ("sentence-transformers==5.1.2", "torch==2.14.1", *_ONNX),
    "peer-fastembed": ("fastembed==0.10.0", "onnxruntime==1.32.0"),
    "peer-infinity": ("infinity-emb[server,torch,optimum]==0.0.78", *_ONNX),
}
_ONNX_INT8 = "onnx/model_quantized.onnx"
_OPENVINO_INT8 = "openvino/openvino_model_qint8_quantized.xml"

# A list of texts, which for a reranker starts with the query.
Call = Sequence[str]


@dataclass(frozen=True)
class Running:
    process: "subprocess.Popen[str]"

    def seconds(self, calls: Sequence[Call], batch: int, save: Path | None = None) -> list[float]:
        request = {"calls": calls, "batch": batch, "save": save and str(save)}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def results(self, calls: Sequence[Call], batch: int) -> np.ndarray:
        """Return the vectors or the scores of all the calls, joined."""
        with tempfile.TemporaryDirectory() as folder:
            self.seconds(calls, batch, file := Path(folder, "results.npy"))
            return np.load(file)


@dataclass(frozen=True)
class SearchSide:
    python: Sequence[object]
    library: str
    model: Path
    reranks: bool
    file: str = ""

    @contextmanager
    def running(self, log: Path) -> Iterator[Running]:
        spec = {k: v for k, v in vars(self).items() if k != "python"} | {"threads": THREADS}
        command = *self.python, PROGRAMS / "run_search.py", json.dumps(spec, default=str)
        pipes = {"text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            log.open("a") as errors,
            subprocess.Popen(list(map(str, command)), stderr=errors, **pipes) as process,
        ):
            yield Running(process)


def toolkit_side(bundle: Bundle) -> SearchSide:
    tuning, reranks = bundle.info.tuning, bundle.info.task == "reranking"
    python = python_in_build(tuning.backend) if tuning else [sys.executable]
    return SearchSide(python, "toolkit", bundle.path, reranks)


def peer_python(work: Path, name: str) -> Path:
    return python_with(work / name, *_PACKAGES[name])


def exported(name: str, backend: str, reranks: bool, work: Path, texts: Sequence[str]) -> Path:
    """Return sentence-transformers' folder for a backend. OpenVINO calibrates on `texts`."""
    folder = work / f"{name}-{backend}"
    if not (folder / (_ONNX_INT8 if backend == "onnx" else _OPENVINO_INT8)).exists():
        python = peer_python(work, "peer-st-onnx" if backend == "onnx" else "peer-st")
        kind = "CrossEncoder" if reranks else "SentenceTransformer"
        with tempfile.TemporaryDirectory() as data, (work / "peers.log").open("a") as log:
            lines = (f"{json.dumps({'text': text})}\n" for text in texts)
            Path(data, "train.jsonl").write_text("".join(lines))
            program = PROGRAMS / "export_for_search_peers.py"
            command = [python, program, backend, kind, checkpoint_of(name), folder, data]
            subprocess.run(command, check=True, stdout=log, stderr=log)
    return folder


def for_infinity(onnx: Path) -> Path:
    """Infinity finds a local ONNX file only if it is not in a sub-folder."""
    folder = onnx.with_name(f"{onnx.name}-flat")
    shutil.copytree(onnx, folder, ignore=shutil.ignore_patterns("onnx"), dirs_exist_ok=True)
    shutil.copy(onnx / _ONNX_INT8, folder)
    return folder


def peers_of(name: str, reranks: bool, work: Path, texts: Sequence[str]) -> dict[str, SearchSide]:
    """Return every peer. fastembed and Infinity are given sentence-transformers' ONNX files."""
    onnx, openvino = (exported(name, own, reranks, work, texts) for own in ("onnx", "openvino"))
    library = "sentence-transformers"
    peers = {
        f"{library}, torch": ("peer-st", library, checkpoint_of(name), ""),
        f"{library}, ONNX int8": ("peer-st-onnx", library, onnx, _ONNX_INT8),
        f"{library}, OpenVINO int8": ("peer-st", library, openvino, _OPENVINO_INT8),
        "fastembed, float": ("peer-fastembed", "fastembed", onnx, "onnx/model.onnx"),
        "fastembed, int8": ("peer-fastembed", "fastembed", onnx, _ONNX_INT8),
        "Infinity, int8": ("peer-infinity", "infinity", for_infinity(onnx), ""),
    }
    return {
        title: SearchSide([peer_python(work, packages)], library, model, reranks, file)
        for title, (packages, library, model, file) in peers.items()
    }
