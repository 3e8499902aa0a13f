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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import heading, interleave, python_with, report
from PIL import Image
from sides import THREADS, Side, print_medians, race, save_batches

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
Outputs = list[np.ndarray]


@dataclass(frozen=True)
class Published:
    input_name: str
    images: str
    size: tuple[int, int]
    prepare: Callable[[Image.Image], np.ndarray]
    parts: Callable[[Outputs], dict[str, np.ndarray]]


def rgb(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32).transpose(2, 0, 1)


MODELS = {
    "fastestdet": Published(
        "input.1",
        "coco",
        (352, 352),
        lambda image: rgb(image)[::-1] / 255,
        lambda o: {"objectness": o[0][:, :1], "boxes": o[0][:, 1:5], "classes": o[0][:, 5:]},
    ),
    "ultraface": Published(
        "input",
        "coco",
        (320, 240),
        lambda image: (rgb(image) - 127) / 128,
        lambda o: {"scores": o[0][..., 1], "boxes": o[1]},
    ),
    "twinlitenet": Published(
        "images",
        "camvid",
        (640, 360),
        lambda image: rgb(image) / 255,
        lambda o: {"road": o[0], "lanes": o[1]},
    ),
    "super-resolution": Published(
        "input",
        "coco",
        (224, 224),
        lambda image: rgb(image.convert("YCbCr"))[:1] / 255,
        lambda o: {"pixels": o[0]},
    ),
}


def arrays(model: Published, folder: Path) -> np.ndarray:
    files = sorted(folder.rglob("*.jpg"))
    images = (Image.open(own).convert("RGB").resize(model.size, Image.BILINEAR) for own in files)
    return np.stack([model.prepare(image) for image in images])


def snr_gain(right: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """Our SNR minus theirs in dB, with a 95% interval over the images."""
    errors = [((own - right) ** 2).reshape(len(right), -1).mean(1) for own in (theirs, ours)]
    draws = np.random.default_rng(0).integers(len(right), size=(2000, len(right)))
    gains = 10 * np.log10(errors[0][draws].mean(1) / errors[1][draws].mean(1))
    return 10 * np.log10(errors[0].mean() / errors[1].mean()), *np.percentile(gains, [2.5, 97.5])


def snr(right: np.ndarray, found: np.ndarray) -> float:
    return 10 * np.log10(right.var() / np.mean((right - found) ** 2))


def peer_sides(source: Path, batches: Path, folder: Path) -> Iterator[tuple[str, Side]]:
    pins = Path(__file__).with_name("peers.txt").read_text().split()
    python = python_with(folder / "quantizers", *(p for p in pins if p.startswith(PEER_PACKAGES)))
    for name, (peer, runtime, suffix) in PEERS.items():
        made = folder / f"{source.stem}-{peer}{suffix}"
        if not made.exists():
            command = [python, Path(__file__).with_name("peers.py"), peer, source, batches, made]
            subprocess.run(command, check=True, capture_output=True)
        yield name, Side(runtime, made)


def check_share(source: Path, calibration: Path) -> bool:
    """A cold `get`, against the same less all that its self-check does, which is timed alone."""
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
    rests = np.subtract(times["get"], times["check"]).tolist()
    return report("time of get, against get without its check", times["get"], rests, at_most=1.2)


def compare(name: str, data: Path, folder: Path) -> list[bool]:
    model, source = MODELS[name], data.parent / "models" / f"{name}.onnx"
    heading(f"{name}, {THREADS} threads")
    files = {}
    for part in ("calib", "val"):
        images = arrays(model, data / model.images / part)
        files[part] = folder / f"{name}-{part}.npz"
        np.savez(files[part], **{model.input_name: images})
        batches = [{model.input_name: image[None]} for image in images]
        files[f"{part} batches"] = save_batches(folder / f"{name}-{part}-batches.npz", batches)
    few = save_batches(folder / f"{name}-timing.npz", batches[:2])

    made = toolkit.get(source, variant="int8", calibration=files["calib"])
    ours = {f"toolkit on {own}": Side(f"toolkit:{own}", made.path) for own in BACKENDS}
    peers = dict(peer_sides(source, files["calib batches"], folder))
    floats = Side("onnxruntime", source)
    right = model.parts(floats.outputs(files["val batches"]))
    found = {n: model.parts(s.outputs(files["val batches"])) for n, s in (ours | peers).items()}
    closeness = {n: {p: snr(right[p], own[p]) for p in right} for n, own in found.items()}
    for side, figures in closeness.items():
        print(f"  {side:<24}{', '.join(f'{part} {db:.1f} dB' for part, db in figures.items())}")

    sides = {**ours, **peers, "float": floats}
    trial = race(ours, few, rounds=6, seconds=0.2)
    best = min(trial, key=lambda own: np.median(trial[own]))
    times = race(sides | {"copy": ours[best]}, few, rounds=30, seconds=0.15)
    print_medians(times)
    met = []
    for part in right:
        closest = max(peers, key=lambda own: closeness[own][part])
        gain, low, high = snr_gain(right[part], found[best][part], found[closest][part])
        met.append(bool(gain >= 0))
        label, verdict = f"{part}: dB over {closest}", "met" if met[-1] else "MISSED"
        print(f"  {label:<44}{gain:7.1f} ({low:.1f} to {high:.1f})  at least 0: {verdict}")
    for peer in peers:
        is_as_close = min(closeness[peer].values()) >= min(closeness[best].values()) - 1
        label = f"speed against {peer}" + ("" if is_as_close else " (not as close)")
        met.append(report(label, times[peer], times[best], at_least=1 if is_as_close else None))
    report("speed against ONNX Runtime float", times["float"], times[best])
    report("control: against its own copy", times["copy"], times[best])
    return [*met, check_share(source, files["calib"])]


def main(data: str, folder: str, *names: str) -> bool:
    Path(folder).mkdir(parents=True, exist_ok=True)
    met = [compare(name, Path(data).resolve(), Path(folder).absolute()) for name in names or MODELS]
    return all(map(all, met))


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
