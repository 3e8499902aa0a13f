import asyncio
import time

import pytest

import toolkit
from tests.serving.servers import ask
from toolkit.benchmark.load.traffic import poisson


def successes(server):
    (stats,) = ask(server.url, "/v2/models/words/stats")[1]["model_stats"]
    return stats["inference_stats"]["success"]["count"]


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_it_counts_what_the_server_counts(server, scheme):
    url, before = (
        server.url if scheme == "http" else f"grpc://{server.grpc_address}",
        successes(server),
    )
    result = toolkit.bench(
        "words", url=url, concurrency=[1, 3], rate=40, batch=2, seq_len=9, duration=0.5
    )
    assert [(r.backend, r.batch, r.load.concurrency, r.load.rate) for r in result.rows] == [
        (scheme, 2, 1, None),
        (scheme, 2, 3, None),
        (scheme, 2, None, 40),
    ]
    # The arrival times are seeded, so their number does not depend on the machine's speed.
    assert 10 <= result.rows[2].load.requests <= 35
    assert 0 < sum(row.load.requests for row in result.rows) < successes(server) - before


def test_latency_counts_from_when_a_request_was_due():
    stalls = [0.5]

    async def call():
        time.sleep(stalls.pop() if stalls else 0)

    traffic = asyncio.run(poisson(call, 100, 0.5))
    assert sum(latency > 0.1 for latency in traffic.latencies) > 20


def test_the_highest_rate_within_a_limit(cli, server):
    options = "bench", "colours", "--url", server.url, "--duration", "200ms"
    found = cli(*options, "--max-p99-ms", 5000, "--json").json
    assert found["max_rate"] == max(
        r["load"]["rate"] for r in found["rows"] if r["load"]["within_limit"]
    )
    ran = cli(*options, "--max-p99-ms", 0.001)
    ran.refused(1, "--max-p99-ms")
    assert "requests/s" in ran.out


def test_what_is_missing_is_named(cli, server, closed_port):
    cli("bench", "--url", server.url).refused(2, "colours, words")
    cli("bench", "nothing", "--url", server.url).refused(2, "No model named")
    cli("bench", "words", "--url", server.url, "--variant", "int8").refused(2, "--variant")
    cli("bench", "words", "--rate", 5).refused(2, "--url")
    cli("bench", "words", "--url", f"127.0.0.1:{closed_port}").refused(3, "does not answer")
