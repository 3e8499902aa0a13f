import errno
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from toolkit.errors import SystemFault, disk_full, explain, first_words, full_traceback
from toolkit.files import staged


def graph(body, ir_version=8, opset=17):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]> '
        f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}"
    ).SerializeToString()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (graph("y = Relu(x)", ir_version=99), "Unsupported model IR version: 99"),
        (graph("y = Relu(x)", opset=99), "Opset 99 is under development"),
        (graph("s = Constant<value=int64[2]{3,5}>() y = Reshape(x, s)"), "requested shape:{3,5}"),
        (graph("s = Constant<value=float[2,1]{3,5}>() y = Add(x, s)"), "broadcast an axis"),
    ],
    ids=["version", "opset", "reshape", "broadcast"],
)
def test_onnx_runtimes_cause_is_shown_without_its_source(model, cause):
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        onnxruntime.InferenceSession(model).run(None, {"x": np.zeros((3, 4), np.float32)})
    said = first_words(caught.value)
    assert cause in said
    assert not any(noise in said for noise in ("::", "onnxruntime_src", "ONNXRuntimeError"))


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (
            "Exception from src/inference/src/cpp/infer_request.cpp:67:\n"
            "Check 'shape.compatible(ov::PartialShape(tensor->get_shape()))' failed at "
            "src/plugins/intel_cpu/src/infer_request.cpp:386:\nCan't set the input tensor\n\n",
            "Can't set the input tensor",
        ),
        (
            "It failed in the interpreter.\nTraceback of TorchScript (most recent call last):\n"
            + '  File "code/net.py", line 9, in forward\n    x = f(x)\n   ~~~~ <--- HERE\n' * 40
            + "RuntimeError: shapes cannot be multiplied\n",
            "It failed in the interpreter. RuntimeError: shapes cannot be multiplied",
        ),
        (
            "Graph execution error:\n\nDetected at node a defined at (most recent call last):\n"
            + '  File "/lib/keras/layer.py", line 9, in call\n\n' * 40
            + "Matrix size-incompatible\n\t [[{{node a/MatMul}}]] [Op:__inference_f_12]",
            "Graph execution error: Detected at node a Matrix size-incompatible",
        ),
        ("Bad " + "x" * 100_000 + " here", f"Bad {'x' * 246} ... {'x' * 245} here"),
    ],
    ids=["openvino", "torch", "tensorflow", "long"],
)
def test_other_runtimes_causes(message, said):
    assert first_words(RuntimeError(message)) == said


def test_a_newer_file_is_explained_and_debug_has_the_rest(cli, tmp_path):
    (tmp_path / "newer.onnx").write_bytes(graph("y = Relu(x)", ir_version=99))
    ran = cli("get", tmp_path / "newer.onnx", "--debug")
    details, _, message = ran.err.rpartition("Error: Could not")
    assert "onnxruntime::Model::Model" in details
    assert "IR version: 99" in message
    assert "::" not in message


def test_debug_shows_an_error_that_was_replaced():
    with pytest.raises(SystemFault) as caught:
        try:
            int("the library's " + "words")
        except ValueError:
            raise SystemFault("Ours.") from None
    assert "the library's words" in full_traceback(caught.value)


@pytest.mark.parametrize("is_in_worker", [False, True])
def test_a_full_disk_is_the_one_being_written(tmp_path, home, is_in_worker):
    def error_writing(path):
        with pytest.raises((OSError, SystemFault)) as caught, staged(path):
            raise disk_full() if is_in_worker else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return explain(caught.value)

    outside = error_writing(tmp_path / "out" / "rows.csv")
    assert str(tmp_path / "out" / "rows.csv") in outside.message
    assert str((tmp_path / "out").resolve()) in outside.hint
    assert "TOOLKIT_HOME" not in outside.hint
    assert "TOOLKIT_HOME" in error_writing(home / "store" / "model").hint


INTERRUPTED_IMPORT = """
import runpy, signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:
                raise ImportError("initialization failed") if name == "numpy" else error

module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("toolkit", run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize(
    "arguments",
    [("click", "detect"), ("toolkit.cli.subcommands.run", "--help"), ("numpy", "get", "x.onnx")],
)
def test_ctrl_c_during_start_up(arguments):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
