"""`/v1/embeddings` under load against Infinity, and the memory that embedding a corpus takes.

    python benchmarks/embedding_server.py DATA WORK

DATA holds scifact/, and WORK is the folder that `search.py` uses. The model is int8 minilm.
The side named `served` has a worker for each core.
"""

import asyncio
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common.processes import measure_command
from common.ratios import interleave, print_heading, print_medians, print_ratio
from common.search_cases import SearchCase
from common.search_sides import exported, for_infinity, peer_python, toolkit_side
from common.servers import infinity, toolkit_server
from common.sides import THREADS

import toolkit
from toolkit.bundle import Bundle

CLIENTS, ROUNDS, TEXTS = 16, 8, 256


def served_rate(address: str, texts: Sequence[str]) -> float:
    """Send each text in a request of its own, in base64 as OpenAI's client asks for it."""

    def request(text: str) -> bytes:
        body = json.dumps({"model": "m", "input": [text], "encoding_format": "base64"})
        head = f"Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        return f"POST /v1/embeddings HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()

    async def client(requests: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection(*address.split(":"))
        for own in requests:
            writer.write(own)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert head.split()[1] == b"200", body
        writer.close()

    async def load(requests: Iterator[bytes]) -> float:
        began = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*(client(requests) for _ in range(CLIENTS))), 120)
        return len(texts) / (time.perf_counter() - began)

    rate = asyncio.run(load(iter(list(map(request, texts)))))
    # Let the server's threads stop spinning before the next side starts.
    time.sleep(0.3)
    return rate


def under_load(bundle: Bundle, case: SearchCase, work: Path) -> bool:
    print_heading(f"minilm int8, {CLIENTS} clients, half queries and half documents")
    choose = random.Random(0)
    texts = [
        t
        for own in (case.queries, [*case.documents.values()])
        for t in choose.sample(own, TEXTS // 2)
    ]
    choose.shuffle(texts)
    python, model = peer_python(work, "peer-infinity"), exported("minilm", "onnx", False, work, [])
    with ExitStack() as stack:

        def in_process() -> "partial[float]":
            side = stack.enter_context(toolkit_side(bundle).running(work / "peers.log"))
            return partial(lambda: TEXTS / side.seconds([texts], 1)[0])

        def rate_of(server: object) -> "partial[float]":
            return partial(served_rate, stack.enter_context(server).http, texts)

        peers = {
            batch: rate_of(infinity(python, for_infinity(model), batch)) for batch in (1, 4, 32)
        }
        best = max(peers, key=lambda batch: peers[batch]())
        print(f"  Infinity is best with batches of {best}")
        sides = {"in process": in_process(), "copy": in_process(), "Infinity": peers[best]}
        sides["by default"] = rate_of(toolkit_server(bundle.path))
        layout = f"--instances={THREADS}", "--threads=1"
        sides["served"] = rate_of(toolkit_server(bundle.path, *layout))
        interleave(sides, 1)
        rates = interleave(sides, ROUNDS)
    print_medians(rates, "a second", 1)
    print_ratio("control: in process against its copy", rates["copy"], rates["in process"])
    print_ratio("the default layout against in process", rates["by default"], rates["in process"])
    bounds = {"in process": 0.9, "Infinity": 1.5}
    passed = [
        print_ratio(f"served against {name}", rates["served"], rates[name], at_least=least)
        for name, least in bounds.items()
    ]
    return all(passed)


def memory(bundle: Bundle, case: SearchCase) -> bool:
    """The texts are the documents' first sentences, so that many of them take little time."""
    print_heading("Peak memory of `run` to .npy")
    starts = [" ".join(own.split()[:12]) for own in case.documents.values()]

    def peak(count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            rows = ({"text": starts[at % len(starts)]} for at in range(count))
            (file := Path(folder, "texts.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            command = [sys.executable, "-m", "toolkit", "run", bundle.path, file]
            return measure_command([*command, "--output", file.with_suffix(".npy")]).peak_bytes

    sizes = {"few": 5000, "copy": 5000, "many": 50_000}
    peaks = interleave({name: partial(peak, count) for name, count in sizes.items()}, 3)
    print_medians(peaks, "MB", 1e-6)
    print_ratio("control: 5,000 against 5,000", peaks["copy"], peaks["few"])
    return print_ratio("50,000 texts against 5,000", peaks["many"], peaks["few"], at_most=1.2)


def main(data: Path, work: Path) -> bool:
    work.mkdir(parents=True, exist_ok=True)
    bundle = toolkit.get("minilm", variant="int8").bundle
    case = SearchCase(bundle, data / "scifact")
    return under_load(bundle, case, work) & memory(bundle, case)


if __name__ == "__main__":
    sys.exit(not main(*(Path(own).resolve() for own in sys.argv[1:])))
