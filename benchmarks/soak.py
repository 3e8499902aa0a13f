"""Twice the server's capacity, with a worker killed every minute: answers, errors and memory.

python benchmarks/soak.py [MINUTES]
"""

import asyncio
import itertools
import random
import sys
from collections import Counter
from contextlib import suppress

import aiohttp
import numpy as np
import psutil
from harness import heading
from servers import Running, ours
from sides import THREADS

import toolkit
from toolkit.benchmark.load.traffic import poisson
from toolkit.protocol.bodies import JSON_LENGTH, parse_object, read_body, write_body

PHOTOS = 16
MOST_GROWTH = 1.05


def memory(server: Running) -> int:
    front, total = psutil.Process(server.pid), 0
    for process in (front, *front.children()):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


async def soak(
    server: Running, cases: list[tuple], rate: float, minutes: int
) -> tuple[Counter, list[int]]:
    outcomes, sizes, turns = Counter(), [], itertools.cycle(cases)

    async def call() -> None:
        (body, headers), wanted = next(turns)
        try:
            async with session.post(
                f"http://{server.http}/v2/models/m/infer", data=body, headers=headers
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            outcomes[f"LOST ({type(error).__name__})"] += 1
            return
        if response.status == 200:
            found = read_body(content, response.headers.get(JSON_LENGTH), "outputs")[1]["logits"]
            outcomes["right" if np.allclose(found, wanted, atol=1e-4) else "WRONG"] += 1
        else:
            outcomes[str(response.status) if parse_object(content)["error"] else "UNEXPLAINED"] += 1

    async def harm() -> None:
        for _ in range(minutes):
            await asyncio.sleep(30)
            random.choice(psutil.Process(server.pid).children()).kill()
            await asyncio.sleep(29)
            sizes.append(memory(server))
            await asyncio.sleep(1)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(60)
    ) as session:
        traffic, _ = await asyncio.gather(poisson(call, rate, 60 * minutes), harm())
    return outcomes + Counter({"NOT SENT": traffic.failures}), sizes


def main(minutes: int) -> bool:
    heading(f"resnet50 int8 for {minutes} minutes at twice its capacity")
    photos = np.random.default_rng(0).normal(size=(PHOTOS, 1, 3, 224, 224)).astype(np.float32)
    with toolkit.load("resnet50", variant="int8") as model:
        inputs = [{"pixel_values": own} for own in photos]
        head = {"parameters": {"binary_data_output": True}}
        cases = [
            (write_body(head, "inputs", own, own), model.infer(own)["logits"]) for own in inputs
        ]
    with ours(model.bundle, f"--instances={THREADS}", "--threads=1") as server:
        capacity = toolkit.bench(url=server.http, concurrency=4 * THREADS).rows[0].throughput
        outcomes, sizes = asyncio.run(soak(server, cases, 2 * capacity, minutes))
    print(
        f"  capacity {capacity:.0f}/s; "
        + ", ".join(f"{n:,} {kind}" for kind, n in outcomes.items())
    )
    print(f"  memory after each minute, in MB: {', '.join(f'{size / 1e6:.0f}' for size in sizes)}")
    half = len(sizes) // 2
    growth = max(sizes[half:]) / max(sizes[:half])
    met = outcomes.keys() <= {"right", "429", "503"} and growth <= MOST_GROWTH
    print(f"  the second half's peak is {growth:.3f} of the first's: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    sys.exit(not main(max(int(sys.argv[1]) if sys.argv[1:] else 10, 2)))
