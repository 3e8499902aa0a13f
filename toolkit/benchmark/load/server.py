"""`toolkit bench --url`: load a server, and find the highest rate that it answers in time."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import usual_setting
from toolkit.benchmark.load.clients import Call, Client, connected
from toolkit.benchmark.load.traffic import MAX_OPEN_REQUESTS, Traffic, closed_loop, poisson
from toolkit.bundle import TEXT
from toolkit.errors import InputError, SystemFault
from toolkit.hardware import detect
from toolkit.protocol.tensors import DTYPES, MAX_ELEMENTS
from toolkit.results.records import BenchResult, BenchRow, Load, timed_row, with_speedups
from toolkit.results.statistics import clear_winner

MAX_RATE = 100_000

_WINDOWS = 8
_SATURATING_CLIENTS, _HALVINGS = 16, 6
_WARM_UP_SECONDS = 0.3
_DEFAULT_LENGTH = 128


@dataclass(frozen=True)
class Demand:
    """What is asked of the server."""

    url: str
    api_key: str | None
    concurrency: Sequence[int]
    rate: Sequence[float]
    max_p99_ms: float | None
    seconds: float
    timeout: float
    shapes: Mapping[str, Sequence[int]]

    def __post_init__(self) -> None:
        limit = [] if self.max_p99_ms is None else [self.max_p99_ms]
        bounds = (
            ("--concurrency", self.concurrency, MAX_OPEN_REQUESTS),
            ("--rate", self.rate, MAX_RATE),
        )
        for option, values, most in (*bounds, ("--max-p99-ms", limit, 1e9)):
            for value in values:
                if not (isinstance(value, int | float) and 0 < value <= most):
                    raise InputError(
                        f"{option} cannot be {value!r}.", f"Keep it above 0, and up to {most:,.0f}."
                    )


def bench_url(
    names: Sequence[str],
    demand: Demand,
    batches: Sequence[int | None],
    lengths: Sequence[int | None],
) -> BenchResult:
    if not all(map(find_spec, ("aiohttp", "grpc", "orjson"))):
        raise SystemFault(
            "--url needs HTTP and gRPC clients, which this environment lacks.",
            'Install toolkit with its extra: `pip install ".[serve]"` in its folder.',
        )

    async def run() -> list[BenchRow]:
        async with connected(demand.url, demand.api_key, demand.timeout) as client:
            jobs = product(names or await _only_model(client), lengths, batches)
            return [row for job in jobs async for row in _rows(client, demand, *job)]

    rows = tuple(with_speedups(_in_own_loop(run())))
    if all(row.error for row in rows):
        raise SystemFault(f"No request was answered: {rows[0].error}", "Look at the server's log.")
    passing = {at: row for at, row in enumerate(rows) if row.load and row.load.within_limit}
    best = max(passing, key=lambda at: passing[at].throughput or 0, default=None)
    if demand.max_p99_ms is None:
        best = clear_winner(
            {at: row.round_throughputs for at, row in enumerate(rows) if row.speedup}
        )
    rate = max(
        (row.load.rate for row in passing.values() if row.load and row.load.rate), default=None
    )
    return BenchResult(
        machine=detect(),
        runner="url",
        winner=best,
        rows=rows,
        max_p99_ms=demand.max_p99_ms,
        max_rate=rate,
    )


def _in_own_loop(work: Any) -> list[BenchRow]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return list(asyncio.run(work))
    # A notebook's thread has a loop already.
    with ThreadPoolExecutor(1) as pool:
        return list(pool.submit(copy_context().run, asyncio.run, work).result())


async def _only_model(client: Client) -> list[str]:
    names = list(dict.fromkeys(await client.names()))
    if len(names) != 1:
        raise InputError(
            f"The server has {', '.join(names[:20]) or 'no model'}.", "Name the MODEL to call."
        )
    return names


async def _rows(
    client: Client, demand: Demand, name: str, length: int | None, batch: int | None
) -> AsyncIterator[BenchRow]:
    inputs, rows = _made_up(await client.metadata(name), demand.shapes, batch or 1, length)
    call = await client.caller(name, inputs)
    base = BenchRow(
        model=name,
        backend=client.protocol,
        variant="served",
        batch=rows,
        seq_len=length,
        threads=None,
        instances=None,
    )
    run = partial(_row, call, base, demand)
    await closed_loop(call, 1, _WARM_UP_SECONDS)
    for clients in demand.concurrency or [1] * (not demand.rate and demand.max_p99_ms is None):
        yield await run(clients, None)
    for rate in demand.rate:
        yield await run(None, rate)
    if demand.max_p99_ms is None or demand.rate or demand.concurrency:
        return
    with progress.step("Finding its capacity"):
        flat_out = await closed_loop(call, _SATURATING_CLIENTS, min(demand.seconds, 2))
    low, high = 0.0, min(1.1 * max(len(flat_out.ends), 1) / flat_out.seconds, MAX_RATE)
    for _ in range(_HALVINGS):
        yield (row := await run(None, rate := float(f"{(low + high) / 2:.3g}")))
        low, high = (rate, high) if row.load and row.load.within_limit else (low, rate)


async def _row(
    call: Call, base: BenchRow, demand: Demand, clients: int | None, rate: float | None
) -> BenchRow:
    how = f"{rate:g} requests a second" if rate else f"{clients} at a time"
    with progress.step(f"Calling {base.model}, {how}"):
        traffic: Traffic = await (
            poisson(call, rate, demand.seconds)
            if rate
            else closed_loop(call, clients or 1, demand.seconds)
        )
    count = len(traffic.latencies) + traffic.failures
    load = Load(
        clients, rate, count, traffic.failures, traffic.first_failure, round(traffic.cpu, 3), None
    )
    if not traffic.latencies:
        return replace(base, load=load, error=traffic.first_failure or "No request came due.")
    answers = np.histogram(traffic.ends, _WINDOWS, (0, traffic.seconds))[0]
    row = timed_row(
        base, traffic.latencies, (answers * base.batch * _WINDOWS / traffic.seconds).tolist()
    )
    if demand.max_p99_ms is not None and row.latency_ms:
        load = replace(
            load, within_limit=not traffic.failures and row.latency_ms.p99 <= demand.max_p99_ms
        )
    return replace(row, load=load)


def _made_up(
    metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], batch: int, length: int | None
) -> tuple[Tensors, int]:
    """Return inputs, and how many samples they hold.

    Whole numbers are 1, which is a valid token and an open mask; token types are 0.
    """
    try:
        ports = {
            own["name"]: (DTYPES[own["datatype"]], list(map(int, own["shape"])))
            for own in metadata["inputs"]
        }
    except (LookupError, TypeError, ValueError):
        ports = {}
    ports = ports or {name: ("float32", [-1] * len(shape)) for name, shape in shapes.items()}
    if not ports or not ports.keys() >= shapes.keys():
        raise InputError(
            f"The server lists the model's inputs as: {', '.join(ports) or 'none'}.",
            "Give each with --shape.",
        )
    has_free_batch = any(declared[:1] == [-1] for _, declared in ports.values())
    random, tensors = np.random.default_rng(0), {}
    for name, (dtype, declared) in ports.items():
        axis = _batch_axis(declared, has_free_batch)
        given = [*declared[:1], *shapes[name][1:]] if name in shapes else declared
        shape = [batch if at == axis else size for at, size in enumerate(given)]
        if len(shape) == 2 and shape[1] < 0 and "int" in dtype:
            shape[1] = length or _DEFAULT_LENGTH
        if min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"The input {name} is {shape}: not fixed, or too large.",
                f"Give its size with --shape {name}=1x...",
            )
        values = (
            random.standard_normal(shape)
            if "float" in dtype
            else np.full(shape, usual_setting(name) or int("type" not in name))
        )
        tensors[name] = np.full(shape, "a") if dtype == TEXT else values.astype(dtype)
    first = next(iter(tensors.values()))
    return tensors, batch if has_free_batch else len(first) if first.ndim > 1 else 1


def _batch_axis(declared: Sequence[int], has_free_batch: bool) -> int | None:
    """The protocol does not name axes. A state's batch is taken to be its first free one."""
    free = (axis for axis, size in enumerate(declared) if size < 0)
    return next(free, None) if has_free_batch else None
