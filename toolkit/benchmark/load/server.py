"""`toolkit bench --url`: load-test a server, and find the highest rate that it answers in time."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from toolkit import progress
from toolkit.benchmark.load.clients import Call, Client
from toolkit.benchmark.load.inputs import synthetic_inputs
from toolkit.benchmark.load.traffic import MAX_OPEN_REQUESTS, closed_loop, poisson
from toolkit.errors import InputError, SystemFault
from toolkit.hardware import detect
from toolkit.protocol import require_serve_extra
from toolkit.results.records import BenchResult, BenchRow, Load, timed_row, with_speedups
from toolkit.results.statistics import clear_winner

MAX_RATE = 100_000

# Throughput is counted in this many equal parts of a run, to estimate its variation.
_WINDOWS = 8
_SATURATING_CLIENTS, _BISECTION_STEPS = 16, 6
_WARM_UP_SECONDS = 0.3


@dataclass(frozen=True)
class Demand:
    """The server to test, and the loads to put on it."""

    url: str
    api_key: str | None
    concurrency: Sequence[int]
    rate: Sequence[float]
    max_p99_ms: float | None
    seconds: float
    timeout: float
    shapes: Mapping[str, Sequence[int]]

    def __post_init__(self) -> None:
        for option, values, limit in (
            ("--concurrency", self.concurrency, MAX_OPEN_REQUESTS),
            ("--rate", self.rate, MAX_RATE),
            ("--max-p99-ms", [] if self.max_p99_ms is None else [self.max_p99_ms], 1e9),
        ):
            for value in values:
                if not (isinstance(value, int | float) and 0 < value <= limit):
                    hint = f"Keep it above 0, and up to {limit:,.0f}."
                    raise InputError(f"{option} cannot be {value!r}.", hint)


def bench_url(
    names: Sequence[str],
    demand: Demand,
    batches: Sequence[int | None],
    lengths: Sequence[int | None],
) -> BenchResult:
    """Measure each named model, or the server's only one, at each batch size, length and load."""
    require_serve_extra("--url")

    async def measure_all() -> list[BenchRow]:
        client = _connect(demand)
        try:
            jobs = product(names or [await _only_model(client)], lengths, batches)
            return [row for job in jobs async for row in _measure_model(client, demand, *job)]
        finally:
            await client.close()

    rows = tuple(with_speedups(_run_in_new_loop(measure_all())))
    if all(row.error for row in rows):
        raise SystemFault(f"No request was answered: {rows[0].error}", "Look at the server's log.")
    passing = {i: row.load for i, row in enumerate(rows) if row.load and row.load.within_limit}
    if demand.max_p99_ms is None:
        winner = clear_winner(
            {i: row.round_throughputs for i, row in enumerate(rows) if row.speedup}
        )
    else:
        winner = max(passing, key=lambda i: rows[i].throughput or 0, default=None)
    return BenchResult(
        machine=detect(),
        runner="url",
        winner=winner,
        rows=rows,
        max_p99_ms=demand.max_p99_ms,
        max_rate=max((load.rate for load in passing.values() if load.rate), default=None),
    )


def _run_in_new_loop(work: Coroutine[Any, Any, list[BenchRow]]) -> list[BenchRow]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    # This thread has an event loop already, as in a notebook.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, lambda: asyncio.run(work)).result()


def _connect(demand: Demand) -> Client:
    """Return a client for the URL's scheme, importing only the library that it needs."""
    try:
        url = urlsplit(demand.url if "://" in demand.url else f"http://{demand.url}")
        scheme = url.scheme if url.hostname and url.port != 0 else None
    except ValueError:
        scheme = None
    headers = {"authorization": f"Bearer {demand.api_key}"} if demand.api_key else {}
    if scheme in ("http", "https"):
        from toolkit.benchmark.load.http_client import HttpClient

        return HttpClient(url, headers, demand.timeout)
    if scheme in ("grpc", "grpcs"):
        from toolkit.benchmark.load.grpc_client import GrpcClient

        return GrpcClient(url, headers, demand.timeout)
    raise InputError(
        f"--url cannot be {demand.url!r}.", "Give http://HOST:PORT or grpc://HOST:PORT."
    )


async def _only_model(client: Client) -> str:
    names = list(dict.fromkeys(await client.ready_models()))
    if len(names) != 1:
        raise InputError(
            f"The server has {', '.join(names[:20]) or 'no model'}.", "Name the MODEL to call."
        )
    return names[0]


async def _measure_model(
    client: Client, demand: Demand, name: str, length: int | None, batch: int | None
) -> AsyncIterator[BenchRow]:
    """Yield a row for each load that was asked for, or for each step of the search for a rate."""
    metadata = await client.model_metadata(name)
    inputs, samples = synthetic_inputs(metadata, demand.shapes, batch or 1, length)
    call = await client.prepare_call(name, inputs)
    base = BenchRow(
        model=name,
        backend=client.protocol,
        variant="served",
        batch=samples,
        seq_len=length,
        threads=None,
        instances=None,
    )
    await closed_loop(call, 1, _WARM_UP_SECONDS)
    if demand.concurrency or demand.rate:
        for clients in demand.concurrency:
            yield await _measure_load(call, base, demand, clients=clients)
        for rate in demand.rate:
            yield await _measure_load(call, base, demand, rate=rate)
    elif demand.max_p99_ms is None:
        yield await _measure_load(call, base, demand, clients=1)
    else:
        with progress.step("Finding its capacity"):
            saturated = await closed_loop(call, _SATURATING_CLIENTS, min(demand.seconds, 2))
        low, high = 0.0, min(1.1 * max(len(saturated.ends), 1) / saturated.seconds, MAX_RATE)
        for _ in range(_BISECTION_STEPS):
            rate = float(f"{(low + high) / 2:.3g}")
            row = await _measure_load(call, base, demand, rate=rate)
            low, high = (rate, high) if row.load and row.load.within_limit else (low, rate)
            yield row


async def _measure_load(
    call: Call,
    base: BenchRow,
    demand: Demand,
    clients: int | None = None,
    rate: float | None = None,
) -> BenchRow:
    """Fill in a row by sending requests at a rate, or else from a number of clients."""
    if rate:
        with progress.step(f"Calling {base.model}, {rate:g} requests a second"):
            traffic = await poisson(call, rate, demand.seconds)
    else:
        with progress.step(f"Calling {base.model}, {clients} at a time"):
            traffic = await closed_loop(call, clients or 1, demand.seconds)
    count = len(traffic.latencies) + traffic.failures
    load = Load(
        clients, rate, count, traffic.failures, traffic.first_failure, round(traffic.cpu, 3), None
    )
    if not traffic.latencies:
        return replace(base, load=load, error=traffic.first_failure or "No request came due.")
    answers, _ = np.histogram(traffic.ends, _WINDOWS, (0, traffic.seconds))
    throughputs = answers * base.batch * _WINDOWS / traffic.seconds
    row = timed_row(base, traffic.latencies, throughputs.tolist())
    if demand.max_p99_ms is not None and row.latency_ms:
        is_within = not traffic.failures and row.latency_ms.p99 <= demand.max_p99_ms
        load = replace(load, within_limit=is_within)
    return replace(row, load=load)
