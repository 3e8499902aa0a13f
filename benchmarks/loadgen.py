"""MLPerf LoadGen over `toolkit.load`, as an outside check of `toolkit bench`.

python benchmarks/loadgen.py

The runs are short and interleaved, so they are no MLPerf result.
"""

import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
from common.ratios import interleave, print_heading, print_ratio
from programs.timing import wait_until_idle

import toolkit
from toolkit.inference.model import Model

ROUNDS, SECONDS, SAMPLES = 10, 1.5, 16
FIGURES = {"SingleStream": r"50.00 percentile latency \(ns\)", "Offline": "Samples per second"}


def run_loadgen(model: Model, scenario: str, rate: float) -> float:
    """Return SingleStream's median latency in ms, or Offline's samples a second."""
    images = np.random.default_rng(0).normal(size=(SAMPLES, 1, 3, 224, 224)).astype(np.float32)

    def answer(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            scores = model.infer({"pixel_values": images[sample.index]})["logits"]
            done = loadgen.QuerySampleResponse(sample.id, scores.ctypes.data, scores.nbytes)
            loadgen.QuerySamplesComplete([done])

    settings, logging = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario = getattr(loadgen.TestScenario, scenario)
    settings.mode = loadgen.TestMode.PerformanceOnly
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
    wait_until_idle()
    figure = float(re.search(rf"{FIGURES[scenario]}\s*: ([\d.e+]+)", summary)[1])
    return figure / 1e6 if scenario == "SingleStream" else figure


def main() -> bool:
    print_heading("resnet50 int8: toolkit bench against MLPerf LoadGen")
    rows = {"bench": [], "copy": []}

    def run_bench(side: str) -> float:
        rows[side] += toolkit.bench("resnet50", variant="int8", duration=SECONDS).rows
        return rows[side][-1].throughput

    with toolkit.load("resnet50", variant="int8") as model:
        rate = toolkit.bench("resnet50", variant="int8", duration=0.5).rows[0].throughput
        measures = {side: partial(run_bench, side) for side in rows}
        measures |= {name: partial(run_loadgen, model, name, rate) for name in FIGURES}
        found = interleave(measures, ROUNDS)
    medians = [row.latency_ms.p50 for row in rows["bench"]]
    print(
        f"  bench {statistics.median(medians):.2f} ms and {statistics.median(found['bench']):.0f}/s"
    )
    print_ratio("control: bench against its copy", found["copy"], found["bench"])
    limits = {"at_least": 0.9, "at_most": 1.1}
    return all(
        [
            print_ratio("p50 against SingleStream's", medians, found["SingleStream"], **limits),
            print_ratio("throughput against Offline's", found["bench"], found["Offline"], **limits),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
