"""Batching, overload and dying workers, through the queue alone."""

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS, NO_PORTS, ask, request, slow_net, slowly, workers_of
from tests.waiting import wait_until
from toolkit.errors import InputError, SystemFault

ONE = {"instances": 1, "threads": 1}
ENDLESS = 10**12


def stats(server, name):
    return ask(server.url, f"/v2/models/{name}/stats")[1]["model_stats"][0]


def queued_up(server, submit):
    """Stop the worker meanwhile, so that the requests are sure to wait together."""
    (worker,) = workers_of()
    worker.suspend()
    futures = submit()
    ask(server.url, "/v2/health/live")
    worker.resume()
    return futures


def test_waiting_requests_share_batches_and_keep_their_own_answers(words):
    random = np.random.default_rng(0)
    inputs = [tiny.tokens(*random.integers(1, 15, (1 + at % 2, 3 + at % 3))) for at in range(30)]
    inputs[7] = tiny.tokens([2, 9999, 3, 4], [2, 5, 3, 4])
    with toolkit.Server(
        words.model, max_batch=8, **ONE, **ANY_PORTS, **words.description
    ) as server:
        futures = queued_up(server, lambda: [server.submit("words", own) for own in inputs])
        for at, future in enumerate(futures):
            if at == 7:
                assert isinstance(future.exception(), InputError)
            else:
                np.testing.assert_allclose(
                    future.result()["logits"], tiny.bare_run(words.model, inputs[at]), atol=1e-5
                )
        found = stats(server, "words")
        assert found["execution_count"] < 12
        assert max(own["batch_size"] for own in found["batch_stats"]) == 8

        texts = [
            ["a good film"],
            ["dull", "not funny"],
            [{"text": "a", "text_pair": "film"}],
            ["warm"],
        ]
        alone = [server.predict("words", own).result() for own in texts]
        futures = queued_up(server, lambda: [server.predict("words", own) for own in texts])
        for future, wanted in zip(futures, alone, strict=True):
            assert future.result() == [
                {**own, "score": pytest.approx(own["score"], abs=1e-5)} for own in wanted
            ]


def test_rows_that_affect_each_other_are_never_joined(tmp_path):
    nodes = [tiny.node("Softmax", ["x"], ["y"], axis=0)]
    path = tiny.save(tiny.build(nodes, {"x": ["n", 2]}, {"y": ["n", 2]}, {}), tmp_path / "mix.onnx")
    with toolkit.Server(path, max_batch=8, **ONE, **ANY_PORTS) as server:
        futures = queued_up(
            server, lambda: [server.submit("mix", {"x": [[1.0, at]]}) for at in range(6)]
        )
        assert [future.result()["y"].tolist() for future in futures] == [[[1, 1]]] * 6


def test_overload_is_refused_and_a_dead_worker_fails_only_its_own(tmp_path):
    with toolkit.Server(
        slow_net(tmp_path / "slow.onnx"), max_queue=2, **ONE, **ANY_PORTS
    ) as server:
        stuck, *waiting = (server.submit("slow", slowly(steps)) for steps in (ENDLESS, 3, 4))
        status, body = ask(server.url, "/v2/models/slow/infer", request(**slowly(1)))
        assert (status, "2 requests waiting" in body["error"]) == (429, True)
        workers_of()[0].kill()
        assert "died" in stuck.exception().message
        assert [future.result()["y"][0, 0] for future in waiting] == [3, 4]
        assert ask(server.url, "/v2/health/ready")[0] == 200
        (idle,) = workers_of()
        idle.kill()
        wait_until(lambda: workers_of() not in ([], [idle]))
        assert server.submit("slow", slowly(5)).result()["y"][0, 0] == 5
    assert not workers_of()


def test_a_hung_worker_is_replaced(tmp_path):
    with toolkit.Server(slow_net(tmp_path / "slow.onnx"), timeout=1, **ONE, **NO_PORTS) as server:
        with pytest.raises(SystemFault, match="no answer in 1 s"):
            server.submit("slow", slowly(ENDLESS)).result()
        assert server.submit("slow", slowly(2)).result()["y"][0, 0] == 2


def test_a_tuned_bundle_sets_the_layout_and_the_batch(colour_bundle, tmp_path):
    from toolkit.bundle import Tuning, write_info
    from toolkit.models.tuned import machine_kind

    here = toolkit.detect()
    count = min(here.usable_cpus, 2)
    made = toolkit.get(colour_bundle.path, variant="float", output=tmp_path / "tuned")
    settings = {
        "backend": "numpy",
        "threads": 1,
        "instances": count,
        "batch": 5,
        "is_widest": False,
    }
    tuning = Tuning(goal="throughput", machine="", machine_kind=machine_kind(here), **settings)
    write_info(made.path, made.bundle.info.model_copy(update={"tuning": tuning}))
    with toolkit.Server(made.path, **ANY_PORTS) as server:
        config = ask(server.url, "/v2/models/colours/config")[1]
        assert (config["backend"], config["parameters"]["dynamic_batch"]) == (
            "numpy",
            {"string_value": "5"},
        )
        cores = [tuple(own.cpu_affinity()) for own in workers_of()]
        assert (len(set(cores)), {len(own) for own in cores}) == (count, {1})
