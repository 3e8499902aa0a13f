"""What `tune` and fitted int8 gain over ONNX Runtime's quantizer, Olive and NNCF.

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
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from harness import heading, python_with, report
from memory import peak_bytes
from sides import THREADS, Side, plain_export, print_medians, race, save_batches

import toolkit
from toolkit.agreement.recording import Recording
from toolkit.backends import Settings
from toolkit.backends.onnxruntime import open_session
from toolkit.benchmark.timing import repeat, timing_inputs
from toolkit.bundle import Bundle, open_bundle
from toolkit.compression.costs import count_flops
from toolkit.data import Columns
from toolkit.graph.runtime import trace_shapes
from toolkit.graph.storage import load_model
from toolkit.results.records import Score
from toolkit.tasks import task_of
from toolkit.tuning.gate import score

HERE = Path(__file__).parent
SEED = 2026
PEERS = ("onnxruntime", "onnxruntime-per-channel", "olive", "nncf")
MAX_MEMORY = 8e9


@dataclass
class Case:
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
    def plain(self) -> Side:
        return Side("onnxruntime", plain_export(self.name, self.inputs, self.work))

    def kept_answers(self, label: str, side: Side) -> list[int]:
        if not (file := self.file(f"{label}.json")).exists():
            file.write_text(json.dumps(side.answers(self.inputs)))
        return json.loads(file.read_text())

    def scored(self, label: str, answers: list[int]) -> Score:
        floats = self.kept_answers("float", self.plain)
        sides = (Recording([[a] for a in own], (), []) for own in (answers, floats))
        found = score(self.task, *sides, self.labels)
        print(
            f"  {label:<26}{found.baseline:.1f} -> {found.value:.1f} on {found.samples}, drop "
            f"{found.drop.value:.2f} ({found.drop.low:.2f} to {found.drop.high:.2f}), agreement "
            f"{found.agreement:.1f}",
            flush=True,
        )
        return found

    @cached_property
    def peers(self) -> dict[str, tuple[Side, Score]]:
        heading(f"{self.name}: the peers")
        # ONNX Runtime's calibrator keeps every activation, so the peers get fewer photos.
        few = self.task.read(self.calibration, Columns()).sample(300 if self.is_text else 128)
        samples, made = save_batches(self.file("few.npz"), self.task.processor.single_rows(few)), {}
        for peer in PEERS:
            runtime, suffix = ("openvino", "xml") if peer == "nncf" else ("onnxruntime", "onnx")
            side = Side(runtime, self.file(f"{peer}.{suffix}"))
            if not side.model.exists():
                command = [peers_python(self.work), HERE / "peers.py", peer, self.plain.model]
                with self.file(f"{peer}.log").open("w") as log:
                    subprocess.run(
                        [*command, samples, side.model], stdout=log, stderr=log, check=True
                    )
            made[peer] = side, self.scored(peer, self.kept_answers(peer, side))
        return made

    def tuned(self, max_drop: float) -> tuple[Bundle, bool]:
        """The Bundle, and whether `tune` kept within its memory."""
        folder, given = (
            self.file(f"tuned-{max_drop}"),
            self.file("given.tsv" if self.is_text else "given.txt"),
        )
        if not folder.exists():
            with given.open("w", newline="") as stream:
                rows = zip(self.given.inputs, self.given.labels, strict=True)
                if self.is_text:
                    csv.writer(stream, delimiter="\t").writerows([("sentence", "label"), *rows])
                else:
                    stream.writelines(f"{path} {label}\n" for path, label in rows)
            options = ["--data", given, "--calibration", self.calibration, "--max-drop", max_drop]
            began = time.monotonic()
            options += ["--budget", "15m", "--output", folder]
            with self.file("tune.log").open("w") as log:
                peak = peak_bytes("tune", self.name, *options, every=0.5, log=log)
            (folder / "cost.json").write_text(json.dumps([peak, time.monotonic() - began]))
        bundle, (peak, seconds) = (
            open_bundle(folder),
            json.loads((folder / "cost.json").read_text()),
        )
        heading(f"{self.name}: tune --max-drop {max_drop}")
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
        peers, ours = self.peers, Side(f"toolkit:{backend}", bundle.path)
        heading(f"{self.name} {bundle.info.variant} on {backend}, {THREADS} threads")
        met = [self.scored("toolkit", ours.answers(self.inputs)).drop.value <= max_drop]
        print(f"  a drop of at most {max_drop}: {verdict(met[0])}")
        within = [name for name, (_, found) in peers.items() if found.drop.value <= max_drop]
        within = within or [min(peers, key=lambda name: peers[name][1].drop.value)]
        loads = {"a photo": [timing_inputs(bundle, 1, None)]}
        if self.is_text:
            sentences = list(self.task.processor.single_rows(self.unseen.sample(32)))
            loads = {"128 tokens": [timing_inputs(bundle, 1, 128)], "real sentences": sentences}
        for label, batches in loads.items():
            sides = {"toolkit": ours, "copy": ours} | {name: peers[name][0] for name in within}
            times = race(sides, save_batches(self.file("timed.npz"), batches), 20, 0.2)
            print_medians(times)
            peer = min(within, key=lambda name: statistics.geometric_mean(times[name]))
            met.append(
                report(f"{label}: against {peer}", times[peer], times["toolkit"], at_least=at_least)
            )
            report("control: against its own copy", times["copy"], times["toolkit"])
            model, counts = load_model(bundle.model_path), []
            for batch in batches:
                trace_shapes(model, batch)
                counts.append(count_flops(model))
            flops = statistics.fmean(counts)
            rate, peak = flops / statistics.median(times["toolkit"]), int8_peak()
            print(
                f"  {rate / 1e9:.0f} GOP/s, {rate / peak:.0%} of the int8 peak of {peak / 1e9:.0f}"
            )
        return all(met)

    def tuned_against_peers(self, max_drop: float, at_least: float) -> bool:
        bundle, fits = self.tuned(max_drop)
        return self.against_peers(bundle, bundle.info.tuning.backend, max_drop, at_least) and fits


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def peers_python(work: Path) -> Path:
    return python_with(work / "peers", "-r", str(HERE / "peers.txt"))


def int8_peak() -> float:
    """Operations a second in one large uint8 x int8 product on ONNX Runtime, at its best."""
    side, helper = 2048, onnx.helper
    weights = onnx.numpy_helper.from_array(np.ones((side, side), np.int8), "w")
    x, y = (
        helper.make_tensor_value_info(n, kind, [side, side]) for n, kind in (("x", 2), ("y", 6))
    )
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "peak", [x], [y], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session, rows = (
        open_session(model.SerializeToString(), Settings(THREADS)),
        np.ones((side, side), np.uint8),
    )
    return 2 * side**3 / min(repeat(lambda: session.infer({"x": rows}), 1, 5)[0])


def resnet50(case: Case) -> bool:
    pruned = case.tuned_against_peers(3, 1.25)
    int8 = toolkit.get(case.name, variant="int8", calibration=case.calibration)
    rows = toolkit.bench(int8, backend="onnxruntime,openvino", duration=3).rows
    backend = max(rows, key=lambda row: row.throughput).backend
    return case.against_peers(int8.bundle, backend, 0.5, 1) and pruned


TARGETS = {
    "distilbert-sst2": lambda case: case.tuned_against_peers(1, 2.2),
    "resnet50": resnet50,
    "vit-base": lambda case: case.tuned_against_peers(1, 1.2),
}


def main(data: Path, work: Path, names: list[str]) -> bool:
    work.mkdir(parents=True, exist_ok=True)
    met = [TARGETS[name](Case(name, data, work)) for name in names or TARGETS]
    return all(met)


if __name__ == "__main__":
    sys.exit(
        0 if main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]) else 1
    )
