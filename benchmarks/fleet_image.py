"""The size and speed of an image for three x86 CPUs, against one for this CPU alone.

    python benchmarks/fleet_image.py [MODEL]

It needs a container engine on an x86 machine. MODEL takes images, and is resnet50 by default.
"""

import io
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection

from common.ratios import Samples, interleave, print_heading, print_medians, print_ratio, verdict
from PIL import Image

import toolkit
from toolkit.execution.engine import Engine, connect

TARGETS = ["zen3", "zen4", "sapphirerapids"]
MAX_SIZE_RATIO, MAX_TIME_RATIO = 1.3, 1.03
RUNS, ROUNDS, REQUESTS = 8, 8, 10


@contextmanager
def serving(engine: Engine, image: str) -> Iterator[int]:
    """Run an image's own command on loopback, and yield its HTTP port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = engine.client.images.get(image).attrs["Config"]["Cmd"]
    command += ["--host=127.0.0.1", f"--http-port={port}", "--grpc-port=0"]
    options = {"detach": True, "network_mode": "host", "healthcheck": {"Test": ["NONE"]}}
    container = engine.client.containers.run(image, command, **options)
    try:
        yield port
    finally:
        container.remove(force=True)


def wait_for(port: int) -> None:
    for _ in range(1200):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as link:
            link.request("GET", "/v2/health/ready")
            if link.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise TimeoutError("the server did not become ready")


def latency(port: int, photo: bytes) -> float:
    seconds = []
    with closing(HTTPConnection("127.0.0.1", port)) as link:
        for _ in range(REQUESTS):
            began = time.perf_counter()
            link.request("POST", "/v1/models/m:predict", photo, {"Content-Type": "image/jpeg"})
            response = link.getresponse()
            answer = response.read()
            seconds.append(time.perf_counter() - began)
            assert response.status == 200, answer
    return statistics.median(seconds)


def main(model: str) -> bool:
    single = toolkit.build({"m": model}, variant="int8")
    fleet = toolkit.build({"m": model}, variant="int8", target=TARGETS)
    print_heading(f"int8 for {', '.join(TARGETS)}, against int8 for this CPU")
    ratio = fleet.size_bytes / single.size_bytes
    print(
        f"  size: {fleet.size_bytes / 1e6:.0f} MB against {single.size_bytes / 1e6:.0f} MB, "
        f"{ratio:.3f}  at most {MAX_SIZE_RATIO}: {verdict(ratio <= MAX_SIZE_RATIO)}"
    )
    Image.effect_noise((256, 256), 64).convert("RGB").save(photo := io.BytesIO(), "JPEG")
    sides = {"single": single.id, "copy": single.id, "fleet": fleet.id}
    times: Samples = {name: [] for name in sides}
    # Memory layout makes one process a few percent faster than another for as long as it runs, so
    # each run starts new ones.
    for _ in range(RUNS):
        with connect() as engine, ExitStack() as stack:
            ports = {name: stack.enter_context(serving(engine, own)) for name, own in sides.items()}
            for port in ports.values():
                wait_for(port)
            measures = {
                name: partial(latency, own, photo.getvalue()) for name, own in ports.items()
            }
            for name, found in interleave(measures, ROUNDS).items():
                times[name].append(statistics.median(found))
    print_medians(times)
    is_fast = print_ratio(
        "a request's latency", times["fleet"], times["single"], at_most=MAX_TIME_RATIO
    )
    print_ratio("control: the single image against its copy", times["copy"], times["single"])
    return is_fast and ratio <= MAX_SIZE_RATIO


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1] if sys.argv[1:] else "resnet50"))
