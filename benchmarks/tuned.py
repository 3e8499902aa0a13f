"""The speed of `tune` and of fitted int8 against ONNX Runtime's quantizer, Olive and NNCF.

    python benchmarks/tuned.py DATA WORK [MODEL...]

DATA holds imagenet/ and sst2/. WORK keeps the peers' environment, their models and the tuned
Bundles; what is there is not made again. Every side calibrates on train.tsv or calib. `tune` gets
a seeded half of dev.tsv or val, and every side is scored on the other half.
"""

import csv
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from common.processes import measure_command
from common.ratios import PROGRAMS, print_heading, print_medians, print_ratio, verdict
from common.sides import (
    THREADS,
    ModelSide,
    plain_export,
    python_with,
    save_batches,
    time_sides,
)
from programs.timing import repeat

import toolkit
from toolkit.agreement.recording import Recording
from toolkit.benchmark.timing import timing_inputs
from toolkit.bundle import Bundle, open_bundle
from toolkit.compression.costs import count_flops
from toolkit.data import Columns
from toolkit.graph.runtime import trace_shapes
from toolkit.graph.storage import load_model
from toolkit.results.records import Score
from toolkit.tasks import task_of
from toolkit.tuning.gate import score

SEED = 2026
PEERS = ("onnxruntime", "onnxruntime-per-channel", "olive", "nncf")
MAX_MEMORY = 8e9


@dataclass
class Case:
    """A model, with the half of its data that `tune` is given and the half that scores it."""

    name: str
    data: Path
    work: Path

    def __post_init__(self) -> None:
        self.float = toolkit.get(self.name, variant="float").bundle
        self.task, self.is_text = task_of(self.float), self.float.info.text is not None
        parts = (
            ("sst2/train.tsv", "sst2/dev.tsv")
            if self.is_text
            else ("imagenet/calib", "imagenet/val")
        )
        self.calibration, scored = (self.data / part for part in parts)
        examples = self.task.read(scored, Columns())
        order, half = examples.random_order(SEED), len(examples) // 2
        self.given, self.unseen = (
            examples.take(sorted(rows)) for rows in (order[:half], order[half:])
        )
        self.inputs = save_batches(
            self.file("unseen.npz"), self.task.processor.single_rows(self.unseen)
        )
        self.labels = self.task.expected(self.unseen, None)

    def file(self, name: str) -> Path:
        return self.work / f"{self.name}-{name}"

    @cached_property
    def plain(self) -> ModelSide:
        return ModelSide("onnxruntime", plain_export(self.name, self.inputs, self.work))

    def cached_answers(self, label: str, side: ModelSide) -> list[int]:
        if not (file := self.file(f"{label}.json")).exists():
            file.write_text(json.dumps(side.answers(self.inputs)))
        return json.loads(file.read_text())

    def print_score(self, label: str, answers: list[int]) -> Score:
        floats = self.cached_answers("float", self.plain)
        sides = (Recording([[a] for a in side], (), []) for side in (answers, floats))
        found = score(self.task, *sides, self.labels)
        print(
            f"  {label:<26}{found.baseline:.1f} -> {found.value:.1f} on {found.samples}, drop "
            f"{found.drop.value:.2f} ({found.drop.low:.2f} to {found.drop.high:.2f}), agreement "
            f"{found.agreement:.1f}",
            flush=True,
        )
        return found

    @cached_property
    def peers(self) -> dict[str, tuple[ModelSide, Score]]:
        print_heading(f"{self.name}: the peers")
        # ONNX Runtime's calibrator keeps every activation, so the peers get fewer images.
        few = self.task.read(self.calibration, Columns()).sample(300 if self.is_text else 128)
        samples, made = save_batches(self.file("few.npz"), self.task.processor.single_rows(few)), {}
        for peer in PEERS:
            runtime, suffix = ("openvino", "xml") if peer == "nncf" else ("onnxruntime", "onnx")
            side = ModelSide(runtime, self.file(f"{peer}.{suffix}"))
            if not side.model.exists():
                command = [
                    peers_python(self.work),
                    PROGRAMS / "quantize_with_peer.py",
                    peer,
                    self.plain.model,
                ]
                with self.file(f"{peer}.log").open("w") as log:
                    subprocess.run(
                        [*command, samples, side.model], stdout=log, stderr=log, check=True
                    )
            made[peer] = side, self.print_score(peer, self.cached_answers(peer, side))
        return made

    def write_given_half(self) -> Path:
        given = self.file("given.tsv" if self.is_text else "given.txt")
        rows = zip(self.given.inputs, self.given.labels, strict=True)
        with given.open("w", newline="") as stream:
            if self.is_text:
                csv.writer(stream, delimiter="\t").writerows([("sentence", "label"), *rows])
            else:
                stream.writelines(f"{path} {label}\n" for path, label in rows)
        return given

    def tune(self, max_drop: float) -> tuple[Bundle, bool]:
        """Return the tuned Bundle, and whether `tune` stayed within MAX_MEMORY."""
        folder = self.file(f"tuned-{max_drop}")
        if not folder.exists():
            command = [sys.executable, "-m", "toolkit", "tune", self.name, "--output", folder]
            command += ["--data", self.write_given_half(), "--calibration", self.calibration]
            usage = measure_command([*command, "--max-drop", max_drop, "--budget", "15m"])
            (folder / "cost.json").write_text(json.dumps([usage.peak_bytes, usage.seconds]))
        bundle = open_bundle(folder)
        peak, seconds = json.loads((folder / "cost.json").read_text())
        print_heading(f"{self.name}: tune --max-drop {max_drop}")
        print(
            f"  {seconds:.0f} s of 900, peak memory {peak / 1e9:.1f} GB  "
            f"at most 8: {verdict(peak < MAX_MEMORY)}"
        )
        for row in bundle.info.tuning.evidence["candidates"]:
            if row["frontier"] or row["status"] == "chosen":
                print(
                    f"  {row['name']:<40}{row['backend']:<13}"
                    f"{row['speedup']['value']:5.2f}x float, "
                    f"agreement {row['search']['agreement']:.1f}, {row['status']}"
                )
        return bundle, peak < MAX_MEMORY

    def against_peers(self, bundle: Bundle, backend: str, max_drop: float, at_least: float) -> bool:
        peers, ours = self.peers, ModelSide(f"toolkit:{backend}", bundle.path)
        print_heading(f"{self.name} {bundle.info.variant} on {backend}, {THREADS} threads")
        passed = [self.print_score("toolkit", ours.answers(self.inputs)).drop.value <= max_drop]
        print(f"  a drop of at most {max_drop}: {verdict(passed[0])}")
        within = [name for name, (_, found) in peers.items() if found.drop.value <= max_drop]
        within = within or [min(peers, key=lambda name: peers[name][1].drop.value)]
        loads = {"an image": [timing_inputs(bundle, 1, None)]}
        if self.is_text:
            sentences = list(self.task.processor.single_rows(self.unseen.sample(32)))
            loads = {"128 tokens": [timing_inputs(bundle, 1, 128)], "real sentences": sentences}
        for label, batches in loads.items():
            sides = {"toolkit": ours, "copy": ours} | {name: peers[name][0] for name in within}
            times = time_sides(sides, save_batches(self.file("timed.npz"), batches), 20, 0.2)
            print_medians(times)
            peer = min(within, key=lambda name: statistics.geometric_mean(times[name]))
            passed.append(
                print_ratio(
                    f"{label}: against {peer}", times[peer], times["toolkit"], at_least=at_least
                )
            )
            print_ratio("control: against its own copy", times["copy"], times["toolkit"])
            model, counts = load_model(bundle.model_path), []
            for batch in batches:
                trace_shapes(model, batch)
                counts.append(count_flops(model))
            flops = statistics.fmean(counts)
            rate, peak = flops / statistics.median(times["toolkit"]), int8_peak()
            print(
                f"  {rate / 1e9:.0f} GOP/s, {rate / peak:.0%} of the int8 peak of {peak / 1e9:.0f}"
            )
        return all(passed)

    def tuned_against_peers(self, max_drop: float, at_least: float) -> bool:
        bundle, fits = self.tune(max_drop)
        return self.against_peers(bundle, bundle.info.tuning.backend, max_drop, at_least) and fits


def peers_python(work: Path) -> Path:
    return python_with(work / "peers", "-r", str(PROGRAMS / "peers.txt"))


def int8_peak() -> float:
    """Return the operations a second of one large int8 matmul on ONNX Runtime, at its fastest."""
    # Imported only after toolkit, which turns its telemetry off.
    import onnxruntime

    side, helper = 2048, onnx.helper
    weights = onnx.numpy_helper.from_array(np.ones((side, side), np.int8), "w")
    x, y = (
        helper.make_tensor_value_info(n, kind, [side, side]) for n, kind in (("x", 2), ("y", 6))
    )
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "peak", [x], [y], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    rows = np.ones((side, side), np.uint8)
    return 2 * side**3 / min(repeat(lambda: session.run(None, {"x": rows}), 1, at_least=5))


def resnet50(case: Case) -> bool:
    pruned = case.tuned_against_peers(3, 1.25)
    int8 = toolkit.get(case.name, variant="int8", calibration=case.calibration)
    rows = toolkit.bench(int8, backend="onnxruntime,openvino", duration=3).rows
    backend = max(rows, key=lambda row: row.throughput).backend
    return case.against_peers(int8.bundle, backend, 0.5, 1) and pruned


COMPARISONS = {
    "distilbert-sst2": lambda case: case.tuned_against_peers(1, 2.2),
    "resnet50": resnet50,
    "vit-base": lambda case: case.tuned_against_peers(1, 1.2),
}


def main(data: Path, work: Path, names: list[str]) -> bool:
    work.mkdir(parents=True, exist_ok=True)
    passed = [COMPARISONS[name](Case(name, data, work)) for name in names or COMPARISONS]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]))
