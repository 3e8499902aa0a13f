"""The plug-in that docs/add-a-task.md shows, used through the real commands."""

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet
import pytest
from onnx import numpy_helper

import toolkit
from tests import tiny
from tests.plugins.installing import files_on_page, installed
from tests.serving.servers import NO_PORTS
from toolkit.data import open_image
from toolkit.errors import InputError, Unsupported
from toolkit.processors.image_transforms import transform

FILES = files_on_page("add-a-task.md")
MODULE, TASK = "toolkit_image_regression.py", "image-regression"


@pytest.fixture
def plugin(tmp_path, home):
    with installed(FILES, tmp_path / "site"):
        yield


def first_score_only(source, path, factor=1.0):
    """Write the colour model with one output, which is its first class's score times `factor`."""
    model = onnx.load(source)
    (output,) = model.graph.output
    pick = np.array([[factor], [0], [0]], np.float32)
    model.graph.initializer.append(numpy_helper.from_array(pick, "pick"))
    model.graph.node.append(onnx.helper.make_node("MatMul", [output.name, "pick"], ["value"]))
    output.name, output.type.tensor_type.shape.dim[1].dim_value = "value", 1
    onnx.save(model, path)
    return path


def bundle_of(colours, path, factor=1.0):
    model, preprocess = (
        first_score_only(colours.model, path, factor),
        colours.description["preprocess"],
    )
    return toolkit.get(model, variant="float", task=TASK, preprocess=preprocess).bundle


@pytest.fixture
def regressor(plugin, colours, tmp_path):
    return bundle_of(colours, tmp_path / "redness.onnx")


@pytest.fixture
def right(regressor, colours):
    """Each image's path, with the value that ONNX Runtime gives for it by itself."""
    session = onnxruntime.InferenceSession(regressor.model_path)

    def value(path):
        pixels = transform(regressor.info.image, open_image(path)).transpose(2, 0, 1)[None]
        return session.run(None, {regressor.info.main_input.name: pixels})[0].item()

    return {str(path): value(path) for path in sorted(colours.data.rglob("*.png"))[::2]}


def test_run_prints_and_writes_its_typed_output(cli, regressor, right, tmp_path):
    output = tmp_path / "values.parquet"
    ran = cli("run", regressor.path, *right, "--task-option", "scale=10", "--output", output)
    assert ran.code == 0, ran.err
    table = pyarrow.parquet.read_table(output)
    assert table.schema.field("value").type == pyarrow.float64()
    assert table["value"].to_pylist() == pytest.approx([10 * v for v in right.values()], abs=1e-3)
    assert "  value: " in cli("run", regressor.path, next(iter(right))).out
    cli("run", regressor.path, *right, "--task-option", "scael=2").refused(2, "scale")


def test_eval_scores_it_and_can_fail(regressor, right, colours, tmp_path):
    (data := tmp_path / "values.csv").write_text(
        "image,label\n" + "".join(f"{path},{value:.4f}\n" for path, value in right.items())
    )
    (row,) = toolkit.evaluate(regressor.path, data).rows
    assert (row.metric, row.value) == ("within_a_tenth", 100)
    ruined = bundle_of(colours, tmp_path / "ruined.onnx", factor=-50)
    assert toolkit.evaluate(ruined.path, data).rows[0].value < 50


def test_bench_pipeline_and_server_take_it(regressor, right):
    (row,) = toolkit.bench(regressor.path, variant="float", duration=0.05).rows
    assert row.throughput > 0
    path, value = next(iter(right.items()))
    want = {"value": pytest.approx(value, abs=1e-4)}
    assert toolkit.pipeline(TASK, regressor.path)(path) == want
    with toolkit.Server([regressor.path], name="redness", **NO_PORTS) as server:
        assert server.predict("redness", [open_image(path)]).result() == [want]


def test_its_check_refuses_another_kind_of_model(plugin, colours):
    with pytest.raises(InputError, match="one number for each image"):
        toolkit.get(colours.model, task=TASK, preprocess=colours.description["preprocess"])


def test_an_image_cannot_hold_it(regressor):
    with pytest.raises(Unsupported, match="toolkit-image-regression"):
        toolkit.dockerfile(regressor.path, variant="float")


def test_a_task_can_call_a_second_component(colours, home, tmp_path):
    old = "for row, others in zip(output, other_outputs"
    new = "for row, others in zip(runner.run_component('triple', {'x': output})['y'], other_outputs"
    assert old in FILES[MODULE]
    images = sorted(colours.data.rglob("*.png"))[:3]
    with installed(FILES | {MODULE: FILES[MODULE].replace(old, new)}, tmp_path / "site"):
        tiny.save(tiny.dense(np.eye(1) * 3), tmp_path / "triple.onnx")
        triple = toolkit.get(tmp_path / "triple.onnx", variant="float").bundle
        single = bundle_of(colours, tmp_path / "redness.onnx")
        both = single.with_components(tmp_path / "both", {"triple": triple})
        found = [own["value"] for own in toolkit.pipeline(TASK, both.path)(images)]

        pixels = np.stack([transform(single.info.image, open_image(path)) for path in images])
        inputs = {single.info.main_input.name: pixels.transpose(0, 3, 1, 2)}
        want = 3 * onnxruntime.InferenceSession(single.model_path).run(None, inputs)[0].ravel()
        assert found == pytest.approx(want, abs=1e-4)

        rows = "".join(f"{path},{value}\n" for path, value in zip(images, want, strict=True))
        (tmp_path / "values.csv").write_text("image,label\n" + rows)
        assert toolkit.evaluate(both.path, tmp_path / "values.csv").rows[0].value == 100
