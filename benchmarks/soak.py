"""A server's answers, errors and memory at twice its capacity, with a worker killed every minute.

python benchmarks/soak.py [MINUTES]
"""

import asyncio
import itertools
import random
import sys
from collections import Counter

import aiohttp
import numpy as np
import psutil
from common.processes import process_tree, resident_bytes
from common.ratios import print_heading, verdict
from common.servers import RunningServer, toolkit_server
from common.sides import (
    THREADS,
)

import toolkit
from toolkit.benchmark.load.traffic import poisson
from toolkit.protocol.bodies import JSON_LENGTH, parse_object, read_body, write_body

IMAGES = 16
MAX_GROWTH = 1.05


async def soak(
    server: RunningServer, cases: list[tuple], rate: float, minutes: int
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

    async def kill_workers() -> None:
        for _ in range(minutes):
            await asyncio.sleep(30)
            random.choice(psutil.Process(server.pid).children()).kill()
            await asyncio.sleep(29)
            sizes.append(resident_bytes(process_tree(server.pid)))
            await asyncio.sleep(1)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(60)
    ) as session:
        traffic, _ = await asyncio.gather(poisson(call, rate, 60 * minutes), kill_workers())
    return outcomes + Counter({"NOT SENT": traffic.failures}), sizes


def main(minutes: int) -> bool:
    print_heading(f"resnet50 int8 for {minutes} minutes at twice its capacity")
    images = np.random.default_rng(0).normal(size=(IMAGES, 1, 3, 224, 224)).astype(np.float32)
    with toolkit.load("resnet50", variant="int8") as model:
        inputs = [{"pixel_values": image} for image in images]
        head = {"parameters": {"binary_data_output": True}}
        cases = [
            (write_body(head, "inputs", batch, batch), model.infer(batch)["logits"])
            for batch in inputs
        ]
    with toolkit_server(model.bundle.path, f"--instances={THREADS}", "--threads=1") as server:
        capacity = toolkit.bench(url=server.http, concurrency=4 * THREADS).rows[0].throughput
        outcomes, sizes = asyncio.run(soak(server, cases, 2 * capacity, minutes))
    print(
        f"  capacity {capacity:.0f}/s; "
        + ", ".join(f"{n:,} {kind}" for kind, n in outcomes.items())
    )
    print(f"  memory after each minute, in MB: {', '.join(f'{size / 1e6:.0f}' for size in sizes)}")
    half = len(sizes) // 2
    growth = max(sizes[half:]) / max(sizes[:half])
    passed = outcomes.keys() <= {"right", "429", "503"} and growth <= MAX_GROWTH
    print(f"  the second half's peak is {growth:.3f} of the first's: {verdict(passed)}")
    return passed


if __name__ == "__main__":
    sys.exit(not main(max(int(sys.argv[1]) if sys.argv[1:] else 10, 2)))
