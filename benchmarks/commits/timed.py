"""The kinds of timed benchmark: a Python call, a whole command, and a server.

Memory layout makes one process a few percent faster than another for as long as it runs. So every
round starts new processes and gives one sample for each side, and intervals are over the rounds.
"""

import json
import statistics
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil
from commits.checkouts import Checkout, Model
from commits.figures import Figure, Quantity, paired_figure
from common.processes import measure_command, process_tree, resident_bytes
from common.servers import toolkit_server

import toolkit

Sides = Mapping[str, Checkout]
# For each quantity, the value that each side had.
Round = dict[Quantity, dict[str, float]]

TIME, CPU_TIME = Quantity("time", "ms"), Quantity("CPU time", "ms")
PEAK_MEMORY, MEMORY = Quantity("peak memory", "MB"), Quantity("memory", "MB")

# A benchmark ends early once it has so many rounds, and intervals no wider than this.
_ENOUGH_ROUNDS, _NARROW_INTERVAL = 6, 1.02
_TURN_SECONDS, _ROUND_SECONDS = 0.06, 2.0
_LOAD_SECONDS, _SATURATING_CLIENTS = 0.4, 8


@dataclass(frozen=True)
class Timed(ABC):
    name: str
    # How long to go on starting rounds. There are always at least two.
    seconds: float

    @abstractmethod
    def warm_up(self, checkout: Checkout) -> None:
        """Make the models, install the builds, and let toolkit run its one-time checks."""

    @abstractmethod
    def run_round(self, sides: Sides) -> Round:
        """Measure each side once, in the order given."""

    def prepare(self, base: Checkout, new: Checkout) -> None:
        for checkout in (base, new):
            if not (marker := checkout.result_file("warmed up", self.name)).exists():
                self.warm_up(checkout)
                marker.touch()

    def measure(self, base: Checkout, new: Checkout, scale: float) -> list[Figure]:
        """Run rounds until the intervals are narrow, or `scale` times `seconds` have passed."""
        sides = {"base": base, "new": new, "control": base}
        samples: dict[Quantity, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        began, orders, rounds = time.monotonic(), balanced_orders(list(sides)), 0
        while True:
            for quantity, values in self.run_round({n: sides[n] for n in next(orders)}).items():
                for side, value in values.items():
                    samples[quantity][side].append(value)
            rounds += 1
            if rounds < 2:
                continue
            figures = [
                paired_figure(self.name, *item, f"{rounds} rounds") for item in samples.items()
            ]
            is_narrow = all(f.ratio.high / f.ratio.low <= _NARROW_INTERVAL for f in figures)
            after_next_round = (time.monotonic() - began) * (rounds + 1) / rounds
            if after_next_round > scale * self.seconds or (is_narrow and rounds >= _ENOUGH_ROUNDS):
                return figures


def balanced_orders(names: list[str]) -> Iterator[list[str]]:
    """Yield orders in which each name comes first, and follows each other name, equally often."""
    rotations = [names[start:] + names[:start] for start in range(len(names))]
    return cycle([*rotations, *(order[::-1] for order in rotations)])


@dataclass(frozen=True)
class Call(Timed):
    """The time of a call in a running process. The sides take short turns."""

    # A job in `programs/run_commit.py`, and its arguments.
    job: str
    arguments: Mapping[str, Any]

    def warm_up(self, checkout: Checkout) -> None:
        checkout.run(checkout.job(self.job, self.arguments))

    def run_round(self, sides: Sides) -> Round:
        times: dict[str, list[float]] = {side: [] for side in sides}
        with ExitStack() as stack:
            callers = {
                side: stack.enter_context(_Caller(checkout, self.job, self.arguments))
                for side, checkout in sides.items()
            }
            for caller in callers.values():
                caller.wait_until_ready()
            deadline, orders = time.monotonic() + _ROUND_SECONDS, balanced_orders(list(sides))
            while time.monotonic() < deadline:
                for side in next(orders):
                    times[side].append(1000 * callers[side].take_turn())
        return {TIME: {side: statistics.geometric_mean(times[side]) for side in sides}}


class _Caller:
    """A process that times a call whenever it is given a turn."""

    def __init__(self, checkout: Checkout, job: str, arguments: Mapping[str, Any]) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            checkout.job(job, arguments),
            # When OpenBLAS's threads wake on one core, a matmul of 0.1 ms takes 8 ms.
            env={**checkout.env, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def wait_until_ready(self) -> None:
        self._read_line()

    def take_turn(self) -> float:
        print(_TURN_SECONDS, file=self._process.stdin, flush=True)
        return float(self._read_line())

    def _read_line(self) -> str:
        if line := self._process.stdout.readline():
            return line
        self._log.seek(0)
        raise subprocess.CalledProcessError(
            self._process.wait(), self._process.args, stderr=self._log.read()
        )

    def __enter__(self) -> "_Caller":
        return self

    def __exit__(self, *_: object) -> None:
        with self._log, self._process:
            for process in process_tree(self._process.pid):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@dataclass(frozen=True)
class Command(Timed):
    """The time and peak memory of a Python command, run in an empty folder."""

    arguments: Sequence[object]
    quantities: Sequence[Quantity] = (TIME, PEAK_MEMORY)
    # Whether it makes a model, which a store that is not empty would hold from the last round.
    makes_models: bool = False

    def warm_up(self, checkout: Checkout) -> None:
        if self.makes_models:
            # Putting the command together makes the float model that it starts from.
            checkout.python(*self.arguments)
        else:
            self.run_round({"": checkout})

    def run_round(self, sides: Sides) -> Round:
        found: Round = {quantity: {} for quantity in self.quantities}
        for side, checkout in sides.items():
            command = checkout.python(*self.arguments)
            with self._surroundings(checkout) as (env, folder):
                usage = measure_command(command, env, folder)
            values = {
                TIME: 1000 * usage.seconds,
                CPU_TIME: 1000 * usage.cpu_seconds,
                PEAK_MEMORY: usage.peak_bytes / 1e6,
            }
            for quantity in self.quantities:
                found[quantity][side] = values[quantity]
        return found

    @contextmanager
    def _surroundings(self, checkout: Checkout) -> Iterator[tuple[dict[str, str], Path]]:
        store = checkout.with_empty_store() if self.makes_models else nullcontext(checkout)
        with store as used, tempfile.TemporaryDirectory(dir=checkout.work) as folder:
            yield used.env, Path(folder)


@dataclass(frozen=True)
class Reported(Timed):
    """A figure that a command measures itself, and prints as JSON."""

    arguments: Sequence[object]
    quantity: Quantity
    read: Callable[[Any], float]

    def warm_up(self, checkout: Checkout) -> None:
        self.run_round({"": checkout})

    def run_round(self, sides: Sides) -> Round:
        printed = {side: c.run(c.python(*self.arguments, "--json")) for side, c in sides.items()}
        return {self.quantity: {side: self.read(json.loads(printed[side])) for side in sides}}


@dataclass(frozen=True)
class Serving(Timed):
    """A server's latency with one client, its throughput with eight, and its memory afterwards.

    The client is the same for every side: this checkout's `toolkit bench --url`.
    """

    model: Model

    def warm_up(self, checkout: Checkout) -> None:
        with toolkit_server(checkout.prepare(self.model).bundle, env=checkout.env):
            pass

    def run_round(self, sides: Sides) -> Round:
        found: Round = defaultdict(dict)
        with ExitStack() as stack:
            servers = {
                side: stack.enter_context(toolkit_server(c.prepare(self.model).bundle, env=c.env))
                for side, c in sides.items()
            }
            for protocol in ("HTTP", "gRPC"):
                latency = Quantity(f"{protocol} latency", "ms")
                throughput = Quantity(f"{protocol} throughput", "/s", higher_is_better=True)
                for side, server in servers.items():
                    url = f"http://{server.http}" if protocol == "HTTP" else f"grpc://{server.grpc}"
                    alone, saturated = toolkit.bench(
                        "m", url=url, concurrency=[1, _SATURATING_CLIENTS], duration=_LOAD_SECONDS
                    ).rows
                    if failure := alone.load.first_failure or saturated.load.first_failure:
                        raise toolkit.SystemFault(f"A request to the {side} side failed: {failure}")
                    found[latency][side] = alone.latency_ms.p50
                    found[throughput][side] = saturated.throughput
            for side, server in servers.items():
                found[MEMORY][side] = resident_bytes(process_tree(server.pid)) / 1e6
        return found
