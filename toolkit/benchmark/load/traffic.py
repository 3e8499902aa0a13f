"""Sending requests at a fixed concurrency or at random times, and timing each."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from toolkit.benchmark.load.clients import Call

# A request that is due while this many are unanswered counts as failed, and is not sent.
MAX_OPEN_REQUESTS = 900


@dataclass
class Traffic:
    """The outcome of one run of requests. Times are in seconds."""

    latencies: list[float] = field(default_factory=list)
    # When each answer came, counted from the start of the run.
    ends: list[float] = field(default_factory=list)
    failures: int = 0
    first_failure: str | None = None
    seconds: float = 0.0
    # The CPU that the generator itself used, in cores.
    cpu: float = 0.0
    began: float = field(default_factory=time.perf_counter)

    def add_failure(self, cause: str) -> None:
        self.failures += 1
        self.first_failure = self.first_failure or cause

    async def send(self, call: Call, due: float) -> None:
        if cause := await call():
            self.add_failure(cause)
        else:
            now = time.perf_counter()
            self.latencies.append(now - due)
            self.ends.append(now - self.began)


async def closed_loop(call: Call, clients: int, seconds: float) -> Traffic:
    """Run clients that each send their next request as soon as they have an answer."""

    async def client(traffic: Traffic) -> None:
        while (now := time.perf_counter()) < traffic.began + seconds:
            await traffic.send(call, now)

    return await _measure(
        lambda traffic: asyncio.gather(*(client(traffic) for _ in range(clients)))
    )


async def poisson(call: Call, rate: float, seconds: float) -> Traffic:
    """Send requests at random times, whether or not the earlier ones have been answered.

    Latency counts from when a request was due, so a stall shows in every request that it delays.
    """

    async def arrivals(traffic: Traffic) -> None:
        gaps, due = random.Random(0), traffic.began
        waiting: set[asyncio.Task[None]] = set()
        while (due := due + gaps.expovariate(rate)) < traffic.began + seconds:
            await asyncio.sleep(due - time.perf_counter())
            if len(waiting) >= MAX_OPEN_REQUESTS:
                traffic.add_failure(f"{MAX_OPEN_REQUESTS} requests were unanswered")
                continue
            waiting.add(task := asyncio.ensure_future(traffic.send(call, due)))
            task.add_done_callback(waiting.discard)
        await asyncio.gather(*waiting, asyncio.sleep(traffic.began + seconds - time.perf_counter()))

    return await _measure(arrivals)


async def _measure(send: Callable[[Traffic], Awaitable[object]]) -> Traffic:
    traffic, used = Traffic(), time.process_time()
    await send(traffic)
    traffic.seconds = time.perf_counter() - traffic.began
    traffic.cpu = (time.process_time() - used) / traffic.seconds
    return traffic
