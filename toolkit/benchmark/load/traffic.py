"""Sending requests at a fixed concurrency or at random times, and timing each."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from toolkit.benchmark.load.clients import Call

# A request that is due while so many are unanswered counts as failed, and is not sent.
MAX_OPEN_REQUESTS = 900


@dataclass
class Traffic:
    latencies: list[float] = field(default_factory=list)
    # When each answer came, from the start.
    ends: list[float] = field(default_factory=list)
    failures: int = 0
    first_failure: str | None = None
    seconds: float = 0.0
    # What the generator itself used, in cores.
    cpu: float = 0.0
    began: float = field(default_factory=time.perf_counter)

    def fail(self, cause: str) -> None:
        self.failures, self.first_failure = self.failures + 1, self.first_failure or cause

    async def time(self, call: Call, due: float) -> None:
        if cause := await call():
            self.fail(cause)
        else:
            self.latencies.append((now := time.perf_counter()) - due)
            self.ends.append(now - self.began)


async def closed_loop(call: Call, clients: int, seconds: float) -> Traffic:
    """Each client sends its next request as soon as it has an answer."""

    async def client(traffic: Traffic) -> None:
        while (now := time.perf_counter()) < traffic.began + seconds:
            await traffic.time(call, now)

    return await _measured(
        lambda traffic: asyncio.gather(*(client(traffic) for _ in range(clients)))
    )


async def poisson(call: Call, rate: float, seconds: float) -> Traffic:
    """Latency counts from when a request was due, so a stall shows in all those that it delays."""

    async def arrivals(traffic: Traffic) -> None:
        gaps, due = random.Random(0), traffic.began
        waiting: set[asyncio.Task[None]] = set()
        while (due := due + gaps.expovariate(rate)) < traffic.began + seconds:
            await asyncio.sleep(due - time.perf_counter())
            if len(waiting) >= MAX_OPEN_REQUESTS:
                traffic.fail(f"{MAX_OPEN_REQUESTS} requests were unanswered")
                continue
            waiting.add(task := asyncio.ensure_future(traffic.time(call, due)))
            task.add_done_callback(waiting.discard)
        await asyncio.gather(*waiting, asyncio.sleep(traffic.began + seconds - time.perf_counter()))

    return await _measured(arrivals)


async def _measured(send: Callable[[Traffic], Awaitable[object]]) -> Traffic:
    traffic, used = Traffic(), time.process_time()
    await send(traffic)
    traffic.seconds = time.perf_counter() - traffic.began
    traffic.cpu = (time.process_time() - used) / traffic.seconds
    return traffic
