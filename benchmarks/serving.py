"""The server against the same model in process, and against MLServer.

python benchmarks/serving.py WORK_FOLDER [latency|resnet50|distilbert-sst2...]
"""

import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from common.ratios import PROGRAMS, interleave, print_heading, print_medians, print_ratio, verdict
from common.servers import MLServerSettings, RunningServer, instant_server, mlserver, toolkit_server
from common.sides import (
    THREADS,
    ModelSide,
    python_with,
    save_batches,
    time_sides,
)

import toolkit
from toolkit.benchmark.timing import timing_inputs
from toolkit.protocol.memory import keep_freed_memory

CLIENTS = 4 * THREADS
ROUNDS, SECONDS = 8, 1.5
# Its worker processes do not start on a later uvloop.
MLSERVER = "mlserver==1.7.1", "onnxruntime==1.32.0", "uvloop==0.21.0"


@dataclass(frozen=True)
class Client:
    python: Path
    kind: str
    address: str

    def command(self, inputs: Path) -> list[str]:
        script = PROGRAMS / "triton_client.py"
        return list(map(str, (self.python, script, self.kind, self.address, inputs)))


def latency(work: Path) -> bool:
    print_heading("resnet50 int8, one client on tritonclient")
    bundle = toolkit.get("resnet50", variant="int8").bundle
    inputs = save_batches(work / "image.npz", [timing_inputs(bundle, 1, None)])
    client = partial(Client, python_with(work / "client", "tritonclient[http,grpc]==2.75.0"))
    with (
        toolkit_server(bundle.path) as ours,
        instant_server(bundle.info.main_output.fixed(1)) as instant,
    ):
        sides = {
            "in process": ModelSide("toolkit", bundle.path),
            "copy": ModelSide("toolkit", bundle.path),
            "binary HTTP": client("http", ours.http),
            "client alone": client("http", instant.http),
            "gRPC": client("grpc", ours.grpc),
        }
        times = time_sides(sides, inputs, 20, 0.3)
        print_medians(times)
        own = times["in process"]
        for name in ("copy", "binary HTTP", "gRPC"):
            print_ratio(f"latency by {name}", times[name], own)
        print_ratio("the client's share by HTTP", times["client alone"], own)
        rest = [a - b for a, b in zip(times["binary HTTP"], times["client alone"], strict=True)]
        is_cheap = print_ratio("latency by HTTP, less the client's", rest, own, at_most=1.1)
        return is_cheap & is_idle(ours)


def is_idle(server: RunningServer) -> bool:
    processes = [front := psutil.Process(server.pid), *front.children()]
    time.sleep(1)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds := 10)
    share = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds
    print(f"  idle: {share:.2%} of a core  under 2%: {verdict(share < 0.02)}")
    return share < 0.02


def saturation(name: str, work: Path) -> bool:
    """Compare throughputs under full load. A short trial first finds each side's best settings."""
    print_heading(f"{name} int8, {CLIENTS} clients of `toolkit bench --url`")
    bundle, generator_cpu = toolkit.get(name, variant="int8").bundle, {}
    python, layouts = python_with(work / "mlserver", *MLSERVER), {(1, THREADS), (THREADS, 1)}

    def in_process(instances: int, threads: int) -> float:
        (row,) = toolkit.bench(
            bundle.path, instances=instances, threads=threads, duration=SECONDS
        ).rows
        return row.throughput

    def served(url: str) -> float:
        (row,) = toolkit.bench("m", url=url, concurrency=CLIENTS, duration=SECONDS).rows
        assert not row.load.failures, row.load.first_failure
        generator_cpu.setdefault(url, []).append(row.load.generator_cpu)
        return row.throughput

    with ExitStack() as stack:
        ours = {
            (n, t): stack.enter_context(
                toolkit_server(bundle.path, f"--instances={n}", f"--threads={t}")
            )
            for n, t in layouts
        }
        settings = [
            MLServerSettings(workers=0, threads=THREADS),
            MLServerSettings(workers=0, threads=THREADS, max_batch=4),
            MLServerSettings(workers=1, threads=THREADS),
            MLServerSettings(workers=THREADS, threads=1),
            MLServerSettings(workers=THREADS, threads=1, max_batch=2),
        ]
        # MLServer takes only JSON by HTTP, which is worth trying for tokens but not for images.
        protocols = ["grpc", "http"] if bundle.info.text else ["grpc"]
        peers = {each: stack.enter_context(mlserver(python, bundle, each)) for each in settings}
        choices = {
            "in process": {each: partial(in_process, *each) for each in layouts},
            "binary HTTP": {each: partial(served, f"http://{s.http}") for each, s in ours.items()},
            "gRPC": {each: partial(served, f"grpc://{s.grpc}") for each, s in ours.items()},
            "MLServer": {
                (each, kind): partial(served, f"{kind}://{getattr(server, kind)}")
                for each, server in peers.items()
                for kind in protocols
            },
        }
        best = {}
        for side, measures in choices.items():
            tried = {each: measure() for each, measure in measures.items()}
            each = max(tried, key=tried.get)
            best[side] = measures[each]
            print(f"  {side}: best with {each}", flush=True)
        rates = interleave({**best, "copy": best["in process"]}, ROUNDS)
    print_medians(rates, "a second", 1)
    print_ratio("control: in process against its copy", rates["copy"], rates["in process"])
    passed = []
    for side in ("binary HTTP", "gRPC"):
        passed.append(
            print_ratio(
                f"{side} against in process", rates[side], rates["in process"], at_least=0.85
            )
        )
        passed.append(
            print_ratio(f"{side} against MLServer", rates[side], rates["MLServer"], at_least=1)
        )
        share = statistics.median(generator_cpu[best[side].args[0]])
        print(f"  the load generator used {share:.0%} of a core")
    return all(passed)


if __name__ == "__main__":
    keep_freed_memory()
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    parts = sys.argv[2:] or ["latency", "resnet50", "distilbert-sst2"]
    passed = [latency(folder) if part == "latency" else saturation(part, folder) for part in parts]
    sys.exit(not all(passed))
