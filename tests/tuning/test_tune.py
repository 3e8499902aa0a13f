import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import toolkit
from tests import redundant, tiny
from tests.marks import two_cores
from tests.tuning.timings import (
    AMPLE_BUDGET,
    run_in_this_process,
    scripted_timings,
    without_training,
)
from tests.waiting import is_alive, wait_until
from toolkit.bundle import open_bundle
from toolkit.data import read_texts

# Each test is a whole run of tune. The other files in this folder test its parts quickly.
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _no_training():
    with without_training():
        yield


def command(twins, *options):
    calibration = ["--calibration", twins.model.with_name("unlabelled.txt")]
    data = ["--data", twins.data, *calibration]
    usual = ["--backend", "onnxruntime", "--budget", f"{AMPLE_BUDGET}s", "--no-cascade"]
    return ["tune", twins.model, *twins.flags, *data, *usual, *options]


def interrupt_after_plain_int8(arguments):
    program = [sys.executable, "-m", "toolkit", *map(str, arguments)]
    with psutil.Popen(program, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("int8 plain ") for line in process.stderr)
        wait_until(process.children)
        workers = process.children()
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.stderr.read()
    assert not any(map(is_alive, workers))


@pytest.fixture(scope="module")
def tuned(twins, tmp_path_factory):
    """The JSON of a run that was interrupted after its first trials, and started again."""
    folder = tmp_path_factory.mktemp("tuned")
    arguments = command(twins, "--max-drop", 3, "--output", folder / "out", "--json")
    with pytest.MonkeyPatch.context() as patch, scripted_timings():
        patch.setenv("TOOLKIT_HOME", str(folder / "home"))
        interrupt_after_plain_int8(arguments)
        assert not (folder / "out").exists()
        return run_in_this_process(*arguments).json


def test_it_resumes_from_finished_trials(tuned):
    resumed = {row["name"] for row in tuned["candidates"] if row["resumed"]}
    assert resumed == {"float", "int8 plain"}


def test_the_model_is_pruned_as_far_as_the_allowed_drop_permits(tuned):
    chosen = tuned["chosen"]
    assert chosen["variant"] == "pruned-int8"
    assert chosen["prune"] >= 0.4
    assert chosen["expected_drop"] <= 3
    faster = [row for row in tuned["candidates"] if (row["prune"] or 0) > chosen["prune"]]
    assert faster
    for row in faster:
        assert row["speedup"]["value"] > chosen["speedup"]["value"]
        assert row["status"] == "refused"
        assert "over 3" in row["reason"]


def test_the_confirmed_drop_is_that_of_the_bundle_on_rows_that_the_search_never_saw(tuned, twins):
    rows, data = tuned["split"]["confirm"], read_texts(twins.data)
    assert len(rows) == 300
    assert not set(rows) & set(tuned["split"]["search"])
    inputs, labels = (
        redundant.encode(list(data.take(rows).inputs)),
        np.int64(data.take(rows).labels),
    )
    before, after = (
        100 * np.mean(tiny.bare_run(path, inputs).argmax(1) == labels)
        for path in (twins.model, f"{tuned['path']}/model.onnx")
    )
    assert tuned["chosen"]["confirmed"]["drop"]["value"] == pytest.approx(before - after)
    assert before - after <= 3


def test_the_bundle_keeps_its_evidence(tuned):
    tuning = open_bundle(toolkit.get(tuned["path"]).path).info.tuning
    assert tuning.evidence == {
        k: v for k, v in tuned.items() if k not in ("schema", "path", "command")
    }


def with_settings(tuned, folder, **settings):
    path = toolkit.get(tuned["path"], output=folder / "copy").path
    document = json.loads((path / "bundle.json").read_text())
    document["tuning"] |= settings
    (path / "bundle.json").write_text(json.dumps(document))
    return path


@two_cores
def test_commands_use_the_settings(tuned, tmp_path, twins, caplog):
    settings = {"threads": 1, "instances": 2, "batch": 4}
    path = with_settings(tuned, tmp_path, goal="throughput", **settings)
    model = toolkit.load(path)
    (row,) = toolkit.bench(path, duration=0.1, seq_len=8).rows
    for user in (model, row):
        assert {name: getattr(user, name) for name in settings} == settings
        assert user.variant == tuned["chosen"]["variant"]
    (row,) = toolkit.bench(path, duration=0.1, seq_len=8, threads=2, batch=1).rows
    assert (row.threads, row.instances, row.batch) == (2, 1, 1)
    assert toolkit.evaluate(path, twins.data).rows[0].value > 80
    assert "elsewhere" not in caplog.text


def test_an_image_gets_the_tuned_backend(tuned, tmp_path):
    path = with_settings(tuned, tmp_path, backend="openvino")
    assert 'TOOLKIT_BACKEND="openvino"' in toolkit.dockerfile(path)
    assert 'TOOLKIT_BACKEND="onnxruntime"' in toolkit.dockerfile(path, backend="onnxruntime")


def test_another_machine_refits_the_layout_and_says_so(tuned, tmp_path, caplog):
    big = {"machine": "a 96-core machine", "machine_kind": "other", "is_widest": False}
    path = with_settings(tuned, tmp_path, goal="throughput", threads=1, instances=96, **big)
    model = toolkit.load(path)
    machine = toolkit.detect()
    assert (model.threads, model.instances) == (1, min(machine.usable_cpus, machine.physical_cores))
    assert "from elsewhere: a 96-core machine" in caplog.text


def test_an_impossible_latency_exits_1_with_the_best_reached(twins, cli, tmp_path):
    limits = ["--goal", "throughput", "--max-p99-ms", 0.0001, "--strict"]
    ran = cli(*command(twins, *limits, "--output", tmp_path / "out.zip"))
    ran.refused(1, "--max-p99-ms 0.0001", "the best reached is")
    assert "too small to tell" in ran.out
    assert max(len(line) for line in ran.out.splitlines() if "Bundle:" not in line) <= 100
    assert toolkit.load(tmp_path / "out.zip").variant == "float"


def test_the_batch_of_a_bundle_that_is_int8_already_grows_up_to_the_latency_limit(twins):
    int8 = toolkit.get(twins.model, variant="int8", **twins.description)
    options = {"budget": AMPLE_BUDGET, "backend": "onnxruntime"}
    # By the script, a batch of 4 takes 10 ms, and a batch of 8 takes 14.
    with scripted_timings(also_run=True):
        result = toolkit.tune(int8, twins.data, goal="throughput", max_p99_ms=12, **options)
    assert result.passed
    assert {row.variant for row in result.candidates} == {"int8"}
    assert {row.batch for row in result.candidates} == {1, 2, 4, 8}
    assert toolkit.load(result).batch == result.chosen.batch == 4


def test_no_time_still_gives_a_usable_bundle(twins):
    result = toolkit.tune(twins.model, twins.data, budget=0.01, **twins.description)
    assert (result.chosen.variant, result.chosen.speedup) == ("float", None)
    assert "The time ran out" in " ".join(result.notes)
    assert toolkit.load(result).infer(redundant.encode(["good"]))["logits"].shape == (1, 2)


def test_unlabelled_data_another_target_and_nothing_to_prune(colours, tmp_path, caplog):
    weights = {"w": np.random.default_rng(0).normal(0, 0.001, (768, 16))}
    weights["w"][:, :3] += np.repeat(np.eye(3), 256, 0) / 50
    nodes = [
        tiny.node("Flatten", ["image"], ["flat"]),
        tiny.node("MatMul", ["flat", "w"], ["y"]),
    ]
    net = tiny.build(nodes, {"image": ["batch", 3, 16, 16]}, {"y": ["batch", 16]}, weights)
    for index in range(36):
        tiny.write_photo(tmp_path / "images" / f"{index}.png", tiny.COLOURS[index % 3], index)
    with scripted_timings():
        result = toolkit.tune(
            tiny.save(net, tmp_path / "flat.onnx"),
            tmp_path / "images",
            preprocess=colours.description["preprocess"],
            target="zen2",
            backend="onnxruntime",
            budget=AMPLE_BUDGET,
        )
    assert "flat (made of" in caplog.text
    assert "Tuning goes on without pruning" in caplog.text
    assert (result.metric, result.target, result.timings_from_elsewhere) == (
        "agreement",
        "zen2",
        True,
    )
    assert len(result.split.calibration) == 12
    assert {row.search.agreement for row in result.candidates if row.variant == "int8"} == {100}
    assert result.chosen.variant == "int8"
    assert toolkit.load(result).bundle.info.quantization.weight_bits == 7


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--goal", "latncy"], "'latency'"),
        (["--max-drop", "-1"], "from 0 up"),
        (["--max-p99-ms", "0"], "above 0"),
        (["--budget", "15"], "unit"),
        (["--output", "model.onnx"], "settings"),
        (["--backend", "torch"], "cannot be tuned on torch"),
    ],
)
def test_bad_requests(twins, cli, options, phrase):
    cli(*command(twins, *options)).refused(2, phrase)
