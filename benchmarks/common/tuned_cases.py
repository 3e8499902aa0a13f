"""A model with its data, its peers and its tuned Bundles, for `tuned.py`."""

import csv
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from common.processes import measure_command
from common.ratios import PROGRAMS, print_heading, verdict
from common.sides import ModelSide, plain_export, python_with, save_batches, time_sides

import toolkit
from toolkit.agreement.recording import Recording
from toolkit.bundle import Bundle, open_bundle
from toolkit.data import Columns
from toolkit.results.records import Score
from toolkit.tasks import task_of
from toolkit.tuning.gate import score

SEED = 2026
PEERS = ("onnxruntime", "onnxruntime-per-channel", "olive", "nncf")
MAX_MEMORY = 8e9
SENTIMENTS = ("negative", "positive")


@dataclass
class Case:
    """A model, with the half of its data that `tune` is given and the half that scores it."""

    name: str
    data: Path
    work: Path

    def __post_init__(self) -> None:
        self.float = toolkit.get(self.name, variant="float").bundle
        self.task, self.is_text = task_of(self.float), self.float.info.text is not None
        self.is_zero_shot = self.task.name == "zero-shot-classification"
        options = {"candidate_labels": SENTIMENTS} if self.is_zero_shot else {}
        scored = self.data / ("sst2/dev.tsv" if self.is_text else "imagenet/val")
        examples = self.task.read(scored, Columns(), options)
        order, half = examples.random_order(SEED), len(examples) // 2
        self.given, self.unseen = (
            examples.take(sorted(rows)) for rows in (order[:half], order[half:])
        )
        self.labels = self.task.expected(self.unseen, None)

    def file(self, name: str) -> Path:
        return self.work / f"{self.name}-{name}"

    @cached_property
    def inputs(self) -> Path:
        """The unseen half, a sample to a batch. A zero-shot model is given the texts."""
        if self.is_zero_shot:
            rows = ({"text": text, "labels": SENTIMENTS} for text in self.unseen.inputs)
            return save_batches(self.file("unseen.npz"), rows)
        return save_batches(self.file("unseen.npz"), self.task.processor.single_rows(self.unseen))

    @cached_property
    def plain(self) -> ModelSide:
        if self.is_zero_shot:
            return self.side(self.float)
        return ModelSide("onnxruntime", plain_export(self.name, self.inputs, self.work))

    def side(self, bundle: Bundle) -> ModelSide:
        backend = bundle.info.tuning.backend if bundle.info.tuning else "onnxruntime"
        return ModelSide(
            f"{'zero-shot' if self.is_zero_shot else 'toolkit'}:{backend}", bundle.path
        )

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
    def peers(self) -> dict[str, ModelSide]:
        """No peer quantizes a zero-shot pipeline, so that is compared with toolkit's own int8."""
        if self.is_zero_shot:
            return {"int8": self.side(toolkit.get(self.name, variant="int8").bundle)}
        # ONNX Runtime's calibrator keeps every activation, so the peers get fewer images.
        source, count = ("sst2/train.tsv", 300) if self.is_text else ("imagenet/calib", 128)
        few = self.task.read(self.data / source, Columns()).sample(count)
        samples, made = save_batches(self.file("few.npz"), self.task.processor.single_rows(few)), {}
        for peer in PEERS:
            runtime, suffix = ("openvino", "xml") if peer == "nncf" else ("onnxruntime", "onnx")
            made[peer] = side = ModelSide(runtime, self.file(f"{peer}.{suffix}"))
            if not side.model.exists():
                program = peers_python(self.work), PROGRAMS / "quantize_with_peer.py"
                command = [*program, peer, self.plain.model, samples, side.model]
                with self.file(f"{peer}.log").open("w") as log:
                    subprocess.run(command, stdout=log, stderr=log, check=True)
        return made

    def fastest_peer(self, max_drop: float) -> str:
        """Name the fastest peer within the drop, or the most accurate one if none is."""
        print_heading(f"{self.name}: the peers, fastest first")
        names = list(self.peers)
        if len(names) > 1:
            few = self.task.processor.single_rows(self.unseen.sample(16 if self.is_text else 1))
            times = time_sides(self.peers, save_batches(self.file("timed.npz"), few), 5, 0.1)
            names.sort(key=lambda name: statistics.median(times[name]))
        drops = {}
        for name in names:
            found = self.print_score(name, self.cached_answers(name, self.peers[name]))
            drops[name] = found.drop.value
            if found.drop.value <= max_drop:
                break
        return min(drops, key=drops.__getitem__)

    def write_given_half(self) -> Path:
        given = self.file("given.tsv" if self.is_text else "given.txt")
        rows = zip(self.given.inputs, self.given.labels, strict=True)
        with given.open("w", newline="") as stream:
            if self.is_text:
                csv.writer(stream, delimiter="\t").writerows([("sentence", "label"), *rows])
            else:
                stream.writelines(f"{path} {label}\n" for path, label in rows)
        return given

    def tune(self, label: str, options: Sequence[object]) -> tuple[Bundle, bool]:
        """Return the tuned Bundle, and whether `tune` kept to its budget and to MAX_MEMORY."""
        folder = self.work / f"{label}-tuned"
        if not folder.exists():
            command = [sys.executable, "-m", "toolkit", "tune", self.name, "--output", folder]
            command += ["--candidate-labels", ",".join(SENTIMENTS)] if self.is_zero_shot else []
            command += ["--data", self.write_given_half(), *options]
            with (self.work / f"{label}.log").open("w") as log:
                usage = measure_command(command, log=log)
            (folder / "cost.json").write_text(json.dumps([usage.peak_bytes, usage.seconds]))
        bundle = open_bundle(folder)
        evidence = bundle.info.tuning.evidence
        peak, seconds = json.loads((folder / "cost.json").read_text())
        fits = peak < MAX_MEMORY and seconds <= evidence["budget_seconds"]
        print_heading(f"{label}: tune")
        print(
            f"  {seconds:.0f} s of {evidence['budget_seconds']:.0f}, peak memory "
            f"{peak / 1e9:.1f} GB of 8: {verdict(fits)}"
        )
        for row in evidence["candidates"]:
            if row["frontier"] or row["status"] == "chosen":
                stages = (f"{own['name']} {own['share']:.0%}" for own in row["stages"])
                print(
                    f"  {row['name']:<48}{row['backend']:<13}{row['speedup']['value']:5.2f}x float",
                    f"agreement {row['search']['agreement']:.1f}",
                    *stages,
                    row["status"],
                    sep=", ",
                )
        return bundle, fits


def peers_python(work: Path) -> Path:
    return python_with(work / "peers", "-r", str(PROGRAMS / "peers.txt"))
