"""int8 of four published ONNX files against ONNX Runtime's quantizer and NNCF.

    python benchmarks/published.py DATA FOLDER [MODEL...]

DATA holds `coco/` and `camvid/`, and the files are in `models/` beside it. FOLDER keeps the peers'
environment and their models between runs. Every side is calibrated on the same images and scored on
others. Closeness is the signal-to-noise ratio against ONNX Runtime's float answers, worked out here
without toolkit's code.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common.published_models import PUBLISHED_MODELS, image_arrays, snr
from common.ratios import PROGRAMS, interleave, print_heading, print_medians, print_ratio, verdict
from common.sides import (
    THREADS,
    ModelSide,
    python_with,
    save_batches,
    time_sides,
)

import toolkit
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.samples import read_calibration
from toolkit.compression.quantization.check import Reference, split
from toolkit.data import Columns
from toolkit.graph.storage import load_model

PEERS = {
    "ORT default": ("onnxruntime", "onnxruntime", ".onnx"),
    "ORT per-channel": ("onnxruntime-per-channel", "onnxruntime", ".onnx"),
    "NNCF": ("nncf", "openvino", ".xml"),
}
PEER_PACKAGES = ("onnx", "onnxruntime", "openvino", "nncf")
BACKENDS = ("onnxruntime", "openvino")


def snr_gain(
    reference: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> tuple[float, float, float]:
    """Return our SNR minus theirs in dB, with a 95% interval over the images."""
    errors = [
        ((side - reference) ** 2).reshape(len(reference), -1).mean(1) for side in (theirs, ours)
    ]
    draws = np.random.default_rng(0).integers(len(reference), size=(2000, len(reference)))
    gains = 10 * np.log10(errors[0][draws].mean(1) / errors[1][draws].mean(1))
    return 10 * np.log10(errors[0].mean() / errors[1].mean()), *np.percentile(gains, [2.5, 97.5])


def peer_sides(source: Path, batches: Path, folder: Path) -> Iterator[tuple[str, ModelSide]]:
    pins = (PROGRAMS / "peers.txt").read_text().split()
    python = python_with(folder / "quantizers", *(p for p in pins if p.startswith(PEER_PACKAGES)))
    for name, (peer, runtime, suffix) in PEERS.items():
        made = folder / f"{source.stem}-{peer}{suffix}"
        if not made.exists():
            command = [python, PROGRAMS / "quantize_with_peer.py", peer, source, batches, made]
            subprocess.run(command, check=True, capture_output=True)
        yield name, ModelSide(runtime, made)


def time_self_check(source: Path, calibration: Path) -> bool:
    """Time `get` with an empty store, and its self-check alone, to find what the check adds."""
    bundle = toolkit.get(source, variant="float").bundle
    made = load_model(toolkit.get(source, variant="int8", calibration=calibration).model_file)
    context = CalibrationContext(bundle, read_calibration(calibration, bundle, Columns()))

    def get() -> float:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-m", "toolkit", "get", source, "--calibration", calibration]
            began = time.perf_counter()
            environment = os.environ | {"TOOLKIT_HOME": home}
            subprocess.run(command, env=environment, capture_output=True, check=True)
            return time.perf_counter() - began

    def check() -> float:
        began = time.perf_counter()
        held_back = split(context.calibration, context.flops).checking
        reference = Reference(bundle, context.model, held_back, None)
        reference.faults(reference.compare(made), None)
        return time.perf_counter() - began

    times = interleave({"get": get, "check": check}, 3)
    without_check = np.subtract(times["get"], times["check"]).tolist()
    return print_ratio(
        "time of get, against get without its check", times["get"], without_check, at_most=1.2
    )


def compare(name: str, data: Path, folder: Path) -> list[bool]:
    model, source = PUBLISHED_MODELS[name], data.parent / "models" / f"{name}.onnx"
    print_heading(f"{name}, {THREADS} threads")
    files = {}
    for part in ("calib", "val"):
        images = image_arrays(model, data / model.data_set / part)
        files[part] = folder / f"{name}-{part}.npz"
        np.savez(files[part], **{model.input_name: images})
        batches = [{model.input_name: image[None]} for image in images]
        files[f"{part} batches"] = save_batches(folder / f"{name}-{part}-batches.npz", batches)
    few = save_batches(folder / f"{name}-timing.npz", batches[:2])

    made = toolkit.get(source, variant="int8", calibration=files["calib"])
    ours = {f"toolkit on {name}": ModelSide(f"toolkit:{name}", made.path) for name in BACKENDS}
    peers = dict(peer_sides(source, files["calib batches"], folder))
    floats = ModelSide("onnxruntime", source)
    reference = model.parts(floats.outputs(files["val batches"]))
    found = {n: model.parts(s.outputs(files["val batches"])) for n, s in (ours | peers).items()}
    closeness = {n: {p: snr(reference[p], side[p]) for p in reference} for n, side in found.items()}
    for side, figures in closeness.items():
        print(f"  {side:<24}{', '.join(f'{part} {db:.1f} dB' for part, db in figures.items())}")

    sides = {**ours, **peers, "float": floats}
    trial = time_sides(ours, few, rounds=6, seconds=0.2)
    best = min(trial, key=lambda side: np.median(trial[side]))
    times = time_sides(sides | {"copy": ours[best]}, few, rounds=30, seconds=0.15)
    print_medians(times)
    passed = []
    for part in reference:
        closest = max(peers, key=lambda side: closeness[side][part])
        gain, low, high = snr_gain(reference[part], found[best][part], found[closest][part])
        passed.append(bool(gain >= 0))
        label = f"{part}: dB over {closest}"
        print(
            f"  {label:<44}{gain:7.1f} ({low:.1f} to {high:.1f})  at least 0: {verdict(gain >= 0)}"
        )
    for peer in peers:
        is_as_close = min(closeness[peer].values()) >= min(closeness[best].values()) - 1
        label = f"speed against {peer}" + ("" if is_as_close else " (not as close)")
        passed.append(
            print_ratio(label, times[peer], times[best], at_least=1 if is_as_close else None)
        )
    print_ratio("speed against ONNX Runtime float", times["float"], times[best])
    print_ratio("control: against its own copy", times["copy"], times[best])
    return [*passed, time_self_check(source, files["calib"])]


def main(data: str, folder: str, *names: str) -> bool:
    Path(folder).mkdir(parents=True, exist_ok=True)
    passed = [
        compare(name, Path(data).resolve(), Path(folder).absolute())
        for name in names or PUBLISHED_MODELS
    ]
    return all(map(all, passed))


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
