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
from harness import heading, interleave, python_with, report
from servers import Running, mlserver, ours
from sides import THREADS, Side, print_medians, race, save_batches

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
        script = Path(__file__).with_name("triton_side.py")
        return list(map(str, (self.python, script, self.kind, self.address, inputs)))


def latency(work: Path) -> bool:
    heading("resnet50 int8, one client on tritonclient")
    bundle = toolkit.get("resnet50", variant="int8").bundle
    inputs = save_batches(work / "photo.npz", [timing_inputs(bundle, 1, None)])
    client = partial(Client, python_with(work / "client", "tritonclient[http,grpc]==2.75.0"))
    with (
        ours(bundle) as own,
        mlserver(python_with(work / "mlserver", *MLSERVER), bundle, 0, THREADS) as peer,
    ):
        sides = {
            "in process": Side("toolkit", bundle.path),
            "copy": Side("toolkit", bundle.path),
            "binary HTTP": client("http", own.http),
            "gRPC": client("grpc", own.grpc),
            "MLServer, gRPC": client("grpc", peer.grpc),
        }
        times = race(sides, inputs, 20, 0.3)
        print_medians(times)
        met = [
            report(f"latency by {name}", times[name], times["in process"], at_most=most)
            for name, most in (
                ("copy", None),
                ("binary HTTP", 1.15),
                ("gRPC", 1.15),
                ("MLServer, gRPC", None),
            )
        ]
        return all([*met, is_idle(own)])


def is_idle(server: Running) -> bool:
    processes = [front := psutil.Process(server.pid), *front.children()]
    time.sleep(1)
    before = sum(sum(own.cpu_times()[:2]) for own in processes)
    time.sleep(seconds := 10)
    share = (sum(sum(own.cpu_times()[:2]) for own in processes) - before) / seconds
    print(f"  idle: {share:.2%} of a core  under 2%: {'met' if share < 0.02 else 'MISSED'}")
    return share < 0.02


def saturation(name: str, work: Path) -> bool:
    """Every side has its best layout, as a short try of each finds it."""
    heading(f"{name} int8, {CLIENTS} clients of `toolkit bench --url`")
    bundle, own_cpu = toolkit.get(name, variant="int8").bundle, {}
    python, layouts = python_with(work / "mlserver", *MLSERVER), {(1, THREADS), (THREADS, 1)}

    def in_process(instances: int, threads: int) -> float:
        (row,) = toolkit.bench(
            bundle.path, instances=instances, threads=threads, duration=SECONDS
        ).rows
        return row.throughput

    def served(url: str) -> float:
        (row,) = toolkit.bench("m", url=url, concurrency=CLIENTS, duration=SECONDS).rows
        assert not row.load.failures, row.load.first_failure
        own_cpu.setdefault(url, []).append(row.load.generator_cpu)
        return row.throughput

    with ExitStack() as stack:
        own = {
            (n, t): stack.enter_context(ours(bundle, f"--instances={n}", f"--threads={t}"))
            for n, t in layouts
        }
        settings = [
            (0, THREADS, 0),
            (0, THREADS, 4),
            (1, THREADS, 0),
            (THREADS, 1, 0),
            (THREADS, 1, 2),
        ]
        peers = {each: stack.enter_context(mlserver(python, bundle, *each)) for each in settings}
        choices = {
            "in process": {each: partial(in_process, *each) for each in layouts},
            "binary HTTP": {each: partial(served, f"http://{s.http}") for each, s in own.items()},
            "gRPC": {each: partial(served, f"grpc://{s.grpc}") for each, s in own.items()},
            "MLServer": {
                (*each, kind): partial(served, f"{kind}://{getattr(server, kind)}")
                for each, server in peers.items()
                for kind in ["grpc", *["http"] * (bundle.info.text is not None)]
            },
        }
        best = {}
        for side, measures in choices.items():
            tried = interleave(measures, 1)
            best[side] = measures[each := max(tried, key=lambda key, tried=tried: sum(tried[key]))]
            print(f"  {side}: best with {each}", flush=True)
        rates = interleave({**best, "copy": best["in process"]}, ROUNDS)
    print("  " + ", ".join(f"{side} {statistics.median(own):.0f}/s" for side, own in rates.items()))
    report("control: in process against its copy", rates["copy"], rates["in process"])
    met = []
    for side in ("binary HTTP", "gRPC"):
        met.append(
            report(f"{side} against in process", rates[side], rates["in process"], at_least=0.85)
        )
        met.append(report(f"{side} against MLServer", rates[side], rates["MLServer"], at_least=1))
        print(f"  the load generator used {statistics.median(own_cpu[best[side].args[0]]):.0%} CPU")
    return all(met)


if __name__ == "__main__":
    keep_freed_memory()
    (folder := Path(sys.argv[1]).absolute()).mkdir(parents=True, exist_ok=True)
    parts = sys.argv[2:] or ["latency", "resnet50", "distilbert-sst2"]
    results = [latency(folder) if own == "latency" else saturation(own, folder) for own in parts]
    sys.exit(not all(results))
