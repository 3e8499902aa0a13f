"""Triton's model configuration and raw requests, and the repositories that `get` writes for it."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS, NO_PORTS, ask, request
from toolkit.bundle import Bundle, Tuning, write_info
from toolkit.errors import InputError
from toolkit.hardware import detect
from toolkit.serving.model_config import read_config

RAW = {"Inference-Header-Content-Length": "0"}
WEIGHTS = np.arange(8, dtype=np.float32).reshape(4, 2)


def one_node(operator, inputs, outputs, **attributes):
    node = tiny.node(operator, list(inputs), list(outputs), **attributes)
    return tiny.build([node], inputs, outputs, {})


MODELS = {
    "reshaped": (
        tiny.dense(WEIGHTS),
        'max_batch_size: 4 input [{name: "x" dims: [2, 2] reshape: {shape: [4]}}]\n'
        'output [{name: "y" dims: [2, 1] reshape {shape: [2]}}]',
    ),
    "whole": (
        one_node("Neg", {"x": [1, 3, "n"]}, {"y": [1, 3, "n"]}),
        'max_batch_size: 0 input [{name: "x" dims: [3, -1] reshape {shape: [1, 3, -1]}}]\n'
        'output [{name: "y" dims: [3, -1, 1] reshape {shape: [1, 3, -1]}}]',
    ),
    "values": (
        one_node("Neg", {"x": ["batch"]}, {"y": ["batch"]}),
        'max_batch_size: 4 input [{name: "x" dims: [1] reshape: {shape: [ ]}}]\n'
        'output [{name: "y" dims: [1] reshape: {shape: [ ]}}]',
    ),
    "single": (tiny.dense(WEIGHTS), 'max_batch_size: 0 input [{name: "x" dims: [-1, 4]}]'),
    "brackets": (
        one_node("Sub", {"args[0]": ["batch", 2], "args[1]": ["batch", 2]}, {"y[0]": ["batch", 2]}),
        "max_batch_size: 3 model_warmup # it's skipped [\n [{name: 'a[0]'}]\n"
        "input [{name: \"args[0]\" dims [2]}, {name: 'args[1]' dims: [2]}] output [{name: 'y[0]'}]",
    ),
    "free": (
        one_node("Neg", {"x": ["batch", "a", "b"]}, {"y": ["batch", "a", "b"]}),
        'max_batch_size: 2 input [{name: "x" dims: [-1, -1]}]',
    ),
    "plain": (tiny.dense(WEIGHTS), ""),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, (model, config) in MODELS.items():
        (root / name / "1").mkdir(parents=True)
        tiny.save(model, root / name / "1/model.onnx")
        (root / name / "config.pbtxt").write_text(config)
    with toolkit.Server(repository=root, instances=1, threads=1, **ANY_PORTS) as server:
        assert sorted(server.models) == sorted(MODELS)
        yield server.url


def answer(url, name, **inputs):
    status, found = ask(url, f"/v2/models/{name}/infer", request(**inputs))
    assert status == 200, found
    (output,) = found["outputs"]
    return np.reshape(output["data"], output["shape"]).tolist()


def raw_answer(url, name, value):
    asked = Request(f"{url}/v2/models/{name}/infer", value.tobytes(), RAW)
    with build_opener(ProxyHandler({})).open(asked) as response:
        body, length = response.read(), int(response.headers["Inference-Header-Content-Length"])
    (output,) = json.loads(body[:length])["outputs"]
    return np.frombuffer(body[length:], np.float32).reshape(output["shape"]).tolist()


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_clients_use_dims_and_the_model_gets_the_reshape(url):
    expected = (counting(3, 4) @ WEIGHTS)[..., None]
    assert answer(url, "reshaped", x=counting(3, 2, 2)) == expected.tolist()
    assert answer(url, "whole", x=counting(3, 5)) == (-counting(3, 5, 1)).tolist()
    assert answer(url, "values", x=counting(3, 1)) == (-counting(3, 1)).tolist()
    found = ask(url, "/v2/models/reshaped")[1]
    assert (found["inputs"][0]["shape"], found["outputs"][0]["shape"]) == ([-1, 2, 2], [-1, 2, 1])
    status, found = ask(url, "/v2/models/reshaped/infer", request(x=counting(3, 4)))
    assert (status, "must be [-1, 2, 2]" in found["error"]) == (400, True)


def test_max_batch_size_limits_the_rows_that_are_joined(url):
    def joined(name):
        return ask(url, f"/v2/models/{name}/config")[1]["parameters"]["dynamic_batch"]

    found = [joined(name)["string_value"] for name in ("single", "brackets", "reshaped")]
    assert found == ["1", "3", "4"]
    assert answer(url, "single", x=counting(3, 4)) == (counting(3, 4) @ WEIGHTS).tolist()


def test_names_may_have_brackets(url):
    inputs = {"args[0]": 3 * counting(1, 2), "args[1]": counting(1, 2)}
    assert answer(url, "brackets", **inputs) == [[0, 2]]


def test_a_raw_request_gets_its_shape_from_the_model(url):
    assert raw_answer(url, "reshaped", counting(4)) == [[[28], [34]]]
    assert raw_answer(url, "whole", counting(6)) == (-counting(3, 2, 1)).tolist()
    for name in ("single", "plain"):
        assert raw_answer(url, name, counting(8)) == (counting(2, 4) @ WEIGHTS).tolist()


@pytest.mark.parametrize(
    ("name", "size", "phrase"),
    [
        ("reshaped", 32, "takes 16"),
        ("plain", 20, "a multiple of 16"),
        ("plain", 0, "has 0 bytes"),
        ("brackets", 16, "holds one input"),
        ("free", 16, "cannot be worked out"),
    ],
)
def test_a_raw_request_that_is_ambiguous_or_cut_short_is_refused(url, name, size, phrase):
    status, found = ask(url, f"/v2/models/{name}/infer", bytes(size), RAW)
    assert (status, phrase in found["error"]) == (400, True), found


@pytest.mark.parametrize(
    "text",
    [
        "dims: [4] reshape {shape: [5]}",
        "dims: [-1, 2] reshape {shape: [2, -1]}",
        "dims: [-1] reshape {shape: [1]}",
        "dims: [0] reshape {shape: [0]}",
    ],
)
def test_an_impossible_reshape_is_refused_when_it_is_read(tmp_path, text):
    (tmp_path / "config.pbtxt").write_text(f'input [{{name: "x" {text}}}]')
    with pytest.raises(InputError, match=r"input.0: the dims .* of x cannot be reshaped"):
        read_config(tmp_path)


def test_numbered_names_go_by_their_numbers_and_a_layout_is_cut_to_fit(tmp_path, caplog):
    (tmp_path / "net/1").mkdir(parents=True)
    shapes = {"a": ["batch", 2], "b": ["batch", 2]}
    tiny.save(one_node("Sub", shapes, {"y": ["batch", 2]}), tmp_path / "net/1/model.onnx")
    (tmp_path / "net/config.pbtxt").write_text(
        'max_batch_size: 2 input [{name: "INPUT__1"}, {name: "INPUT__0"}]\n'
        "instance_group [{count: 5000}, {count: 3 kind: KIND_GPU gpus: [0]}]\n"
        'parameters [{key: "intra_op_thread_count" value: {string_value: "5000"}}]'
    )
    with toolkit.Server(repository=tmp_path, **ANY_PORTS) as server:
        inputs = {"INPUT__0": 3 * counting(1, 2), "INPUT__1": counting(1, 2)}
        assert answer(server.url, "net", **inputs) == [[0, 2]]
        config = ask(server.url, "/v2/models/net/config")[1]
    assert config["instance_group"][0]["count"] == 1
    assert "asks for more than" in caplog.text
    assert config["parameters"]["threads"]["string_value"] == str(detect().usable_cpus)


def tuned_copy(bundle, folder, **settings):
    usual = {"goal": "throughput", "backend": "onnxruntime", "threads": 1, "instances": 1}
    tuning = Tuning(**usual | settings, machine="a CPU", machine_kind="other", is_widest=False)
    bundle.copy_files(folder)
    write_info(folder, info := bundle.info.model_copy(update={"tuning": tuning}))
    return Bundle(folder, info)


def test_serve_reads_back_what_get_writes(cli, colours, colour_bundle, tmp_path):
    instances = min(detect().usable_cpus, 2)
    tuned = tuned_copy(colour_bundle, tmp_path / "tuned", instances=instances, batch=16)
    root = tmp_path / "models"
    options = "get", tuned.path, "--format", "triton", "--output", root
    found = cli(*options, "--json").json
    assert (found["format"], found["path"]) == ("triton", str(root))
    assert found["model_file"] == str(root / "colours/1/model.onnx")
    assert (root / "colours/labels.txt").read_text() == "red\ngreen\nblue\n"
    cli(*options).refused(2, "colours already exists", "--force")
    scaled = one_node("Mul", {"x": [2], "factor": []}, {"y": [2]})
    toolkit.get(tiny.save(scaled, tmp_path / "scaled.onnx"), format="triton", output=root)
    assert cli(*options, "--force").code == 0

    with toolkit.Server(repository=root, **ANY_PORTS) as server:
        config = ask(server.url, "/v2/models/colours/config")[1]
        (found,) = server.predict("colours", [colours.data / "green/01.png"]).result()
        assert answer(server.url, "scaled", x=counting(2), factor=counting(1) + 3) == [0, 3]
    assert found[0]["label"] == "green"
    assert config["instance_group"][0]["count"] == instances
    settings = {key: own["string_value"] for key, own in config["parameters"].items()}
    assert (settings["threads"], settings["dynamic_batch"]) == ("1", "16")


def test_rows_that_affect_each_other_are_never_joined(tmp_path):
    model = one_node("Softmax", {"x": ["batch", 2]}, {"y": ["batch", 2]}, axis=0)
    toolkit.get(tiny.save(model, tmp_path / "a net.onnx"), format="triton", output=tmp_path / "out")
    config = read_config(tmp_path / "out/a-net")
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 2])
    with toolkit.Server(repository=tmp_path / "out", **NO_PORTS) as server:
        assert server.models == ["a-net"]


def test_what_triton_cannot_hold_is_refused(colour_bundle, cascade_bundle, tmp_path):
    for output, phrase in ((None, "needs --output"), (tmp_path / "a.zip", "cannot be a model rep")):
        with pytest.raises(InputError, match=phrase):
            toolkit.get(colour_bundle.path, format="triton", output=output)
    with pytest.raises(InputError, match="is a cascade"):
        toolkit.get(cascade_bundle.path, format="triton", output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


PARSE = """
import json, sys
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

configs = [text_format.Parse(open(path).read(), ModelConfig()) for path in sys.argv[1:]]
plain = [json_format.MessageToDict(own, preserving_proto_field_name=True) for own in configs]
print(json.dumps(plain))
"""


def test_tritons_own_schema_takes_the_configuration(in_clients, colour_bundle, tmp_path, caplog):
    name = 'é "y"[0]\\'
    sums = one_node("ReduceMax", {"x": ["batch", 2]}, {name: ["batch"]}, axes=[1], keepdims=0)
    toolkit.get(tiny.save(sums, tmp_path / "sums.onnx"), format="triton", output=tmp_path / "a")
    layout = {"threads": 4, "instances": 3, "batch": 16}
    tuned = tuned_copy(colour_bundle, tmp_path / "tuned", **layout)
    toolkit.get(tuned.path, format="triton", output=tmp_path / "b")
    tuned = tuned_copy(colour_bundle, tmp_path / "other", backend="openvino", **layout)
    toolkit.get(tuned.path, format="triton", output=tmp_path / "c")
    assert "may compute in bf16" in caplog.text

    files = sorted(tmp_path.glob("*/*/config.pbtxt"))
    untuned, runtime, openvino = json.loads(in_clients(PARSE, *files))
    assert untuned["output"] == [
        {"name": name, "data_type": "TYPE_FP32", "dims": ["1"], "reshape": {}}
    ]
    scores = {"name": "scores", "data_type": "TYPE_FP32", "dims": ["3"]}
    assert runtime == {
        "name": "colours",
        "backend": "onnxruntime",
        "default_model_filename": "model.onnx",
        "max_batch_size": 16,
        "input": [{"name": "photo", "data_type": "TYPE_FP32", "dims": ["3", "16", "16"]}],
        "output": [scores | {"label_filename": "labels.txt"}],
        "instance_group": [{"count": 3, "kind": "KIND_CPU"}],
        "dynamic_batching": {},
        "parameters": {"intra_op_thread_count": {"string_value": "4"}},
    }
    assert openvino["backend"] == "openvino"
    assert openvino["parameters"]["INFERENCE_NUM_THREADS"] == {"string_value": "12"}
    assert [read_config(file.parent).threads for file in files] == [None, 4, 4]
