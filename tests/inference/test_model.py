import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import toolkit
from tests import tiny, vision
from tests.marks import linux
from toolkit.backends import BACKENDS, Settings
from toolkit.bundle import Tuning, write_info
from toolkit.errors import InputError, SystemFault
from toolkit.hardware import detect
from toolkit.inference.model import threads_allowed
from toolkit.inference.remote import RemoteSession
from toolkit.inference.session_pool import SessionPool
from toolkit.models.tuned import machine_kind

INPUTS = tiny.tokens([2, 6, 9, 3], [2, 13, 3])


@pytest.fixture(scope="module")
def model(words):
    return toolkit.load(words.model, threads=1)


@pytest.fixture
def remote(text_bundle):
    session = RemoteSession(text_bundle, BACKENDS["onnxruntime"], Settings(1))
    yield session
    session.close()


def test_it_answers_as_a_bare_session_and_is_float_unless_asked(model, words):
    assert model.variant == "float"
    np.testing.assert_allclose(
        model.infer(INPUTS)["logits"], tiny.bare_run(words.model, INPUTS), atol=1e-5
    )


def test_lists_and_narrower_types_are_taken(model):
    given = {"input_ids": INPUTS["input_ids"].tolist(), "attention_mask": INPUTS["input_ids"] > 0}
    np.testing.assert_array_equal(model.infer(given)["logits"], model.infer(INPUTS)["logits"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (INPUTS["input_ids"], "not a dict"),
        ({"ids": INPUTS["input_ids"]}, "named ids.*takes input_ids"),
        (INPUTS | {"input_ids": np.ones((2, 4))}, "input_ids is float64"),
        (INPUTS | {"input_ids": np.ones(4, int)}, "input_ids is 4"),
        (INPUTS | {"input_ids": np.ones((0, 4), int)}, "input_ids is 0x4"),
        (tiny.tokens([2, 999]), "Could not run words"),
    ],
)
def test_bad_inputs(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model.infer(inputs)


def test_a_pool_opens_sessions_only_for_calls_that_overlap():
    both_inside = threading.Barrier(2)

    def infer(inputs):
        if inputs["waits"]:
            both_inside.wait(30)
        return inputs

    pool = SessionPool(lambda: SimpleNamespace(infer=infer), 2)
    for _ in range(3):
        pool.infer({"waits": False})
    assert len(pool.sessions) == 1
    calls = [{"waits": True, "number": number} for number in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(pool.infer, calls)) == calls
    assert len(pool.sessions) == 2


@pytest.mark.parametrize(
    "backend", ["onnxruntime-bind", pytest.param("openvino", marks=pytest.mark.real)]
)
def test_tuned_instances_share_a_list_of_photos(cli, tmp_path, backend):
    if threads_allowed(here := detect()) < 2:
        pytest.skip("it needs two cores")
    photos = list(map(str, vision.squares(tmp_path / "val", 24)))
    model = vision.cell_detector(tmp_path / "net.onnx")
    made = toolkit.get(model, variant="float", output=tmp_path / "tuned")
    settings = {"backend": backend, "threads": 1, "instances": 2, "batch": 1, "is_widest": False}
    tuning = Tuning(goal="throughput", machine="", machine_kind=machine_kind(here), **settings)
    write_info(made.path, made.bundle.info.model_copy(update={"tuning": tuning}))
    with toolkit.pipeline(model=made.path) as find:
        assert (find.model.backend, find.model.parallel_calls) == (backend, 2)
        assert find(photos) == (alone := list(map(find, photos))) and any(alone)
    found = cli("run", made.path, *photos, "--json").json["predictions"]
    assert [len(own["detections"]) for own in found] == list(map(len, alone))


@linux
def test_default_threads_follow_the_affinity_which_loading_leaves_alone(words):
    allowed = os.sched_getaffinity(0)
    toolkit.load(words.model)
    assert os.sched_getaffinity(0) == allowed
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert toolkit.load(words.model).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_worker_gives_each_thread_its_own_answer(remote, model):
    batches = [tiny.tokens(*[[2, *[4 + n % 12] * n, 3]] * (1 + n % 5)) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(remote.infer, batches))
    for batch, answer in zip(batches, answers, strict=True):
        np.testing.assert_array_equal(answer["logits"], model.infer(batch)["logits"])


def test_a_worker_outlives_a_bad_input_but_not_close(remote):
    with pytest.raises(InputError):
        remote.infer(tiny.tokens([999]))
    assert remote.infer(INPUTS)["logits"].shape == (2, 2)
    remote.close()
    assert not psutil.pid_exists(remote._worker._process.pid)


def test_a_dead_worker_is_an_error_not_a_hang(remote):
    os.kill(remote._worker._process.pid, signal.SIGABRT)
    with pytest.raises(SystemFault, match="crashed"):
        remote.infer(INPUTS)
    with pytest.raises(SystemFault, match="has ended"):
        remote.infer(INPUTS)
