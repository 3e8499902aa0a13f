"""MLPerf LoadGen over `toolkit.load`, as an outside check of `toolkit bench`.

python benchmarks/loadgen.py

The runs are short and interleaved, so they are no MLPerf result.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
from harness import heading, interleave, report

import toolkit
from toolkit.benchmark.timing import settle
from toolkit.inference.model import Model

ROUNDS, SECONDS, SAMPLES = 10, 1.5, 16
FIGURES = {"SingleStream": r"50.00 percentile latency \(ns\)", "Offline": "Samples per second"}


def by_loadgen(model: Model, scenario: str, rate: float) -> float:
    """The median milliseconds a sample, or samples a second."""
    photos = np.random.default_rng(0).normal(size=(SAMPLES, 1, 3, 224, 224)).astype(np.float32)

    def answer(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            scores = model.infer({"pixel_values": photos[sample.index]})["logits"]
            done = loadgen.QuerySampleResponse(sample.id, scores.ctypes.data, scores.nbytes)
            loadgen.QuerySamplesComplete([done])

    settings, logging = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = (
        getattr(loadgen.TestScenario, scenario),
        loadgen.TestMode.PerformanceOnly,
    )
    settings.min_duration_ms, settings.min_query_count = int(1000 * SECONDS), 1
    settings.offline_expected_qps, settings.single_stream_expected_latency_ns = rate, 1e9 / rate
    system = loadgen.ConstructSUT(answer, lambda: None)
    library = loadgen.ConstructQSL(SAMPLES, SAMPLES, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        logging.log_output.outdir, logging.enable_trace = folder, False
        logging.log_output.copy_summary_to_stdout = False
        loadgen.StartTestWithLogSettings(system, library, settings, logging)
        summary = Path(folder, "mlperf_log_summary.txt").read_text()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    settle()
    figure = float(re.search(rf"{FIGURES[scenario]}\s*: ([\d.e+]+)", summary)[1])
    return figure / 1e6 if scenario == "SingleStream" else figure


def main() -> bool:
    heading("resnet50 int8: toolkit bench against MLPerf LoadGen")
    rows = {"bench": [], "copy": []}

    def by_bench(side: str) -> float:
        rows[side] += toolkit.bench("resnet50", variant="int8", duration=SECONDS).rows
        return rows[side][-1].throughput

    with toolkit.load("resnet50", variant="int8") as model:
        rate = toolkit.bench("resnet50", variant="int8", duration=0.5).rows[0].throughput
        measures = {side: lambda side=side: by_bench(side) for side in rows}
        measures |= {own: lambda own=own: by_loadgen(model, own, rate) for own in FIGURES}
        found = interleave(measures, ROUNDS)
    medians = [row.latency_ms.p50 for row in rows["bench"]]
    print(
        f"  bench {statistics.median(medians):.2f} ms and {statistics.median(found['bench']):.0f}/s"
    )
    report("control: bench against its copy", found["copy"], found["bench"])
    limits = {"at_least": 0.9, "at_most": 1.1}
    return all(
        [
            report("p50 against SingleStream's", medians, found["SingleStream"], **limits),
            report("throughput against Offline's", found["bench"], found["Offline"], **limits),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
