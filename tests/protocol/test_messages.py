import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pool

from toolkit.errors import SystemFault
from toolkit.protocol import compiler, messages
from toolkit.protocol.tensors import DTYPES


@pytest.fixture
def sources(tmp_path):
    for source in Path(compiler.__file__).parent.glob("*.proto"):
        shutil.copy(source, tmp_path)
    return tmp_path


def test_the_messages_stay_out_of_the_default_pool():
    assert messages.message("ModelInferRequest").DESCRIPTOR.file.name == "inference.proto"
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("inference.ModelInferRequest")


def test_the_compiler_runs_only_when_a_source_has_changed(sources, monkeypatch):
    first = compiler.descriptor_set(sources)
    with (sources / "inference.proto").open("a") as file:
        file.write("message Added {}\n")
    second = compiler.descriptor_set(sources)
    assert b"Added" in second.read_bytes()
    assert not first.exists()
    monkeypatch.delattr(subprocess, "run")
    assert compiler.descriptor_set(sources) == second


def test_a_failed_compilation_leaves_nothing_and_names_the_next_step(sources, monkeypatch):
    (sources / "inference.proto").write_text("message {")
    monkeypatch.setattr(messages, "descriptor_set", lambda: compiler.descriptor_set(sources))
    with pytest.raises(SystemFault, match="Install toolkit again"):
        messages._pool.__wrapped__()
    assert {path.suffix for path in sources.iterdir()} == {".proto"}


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-1, 2]),
        ("INT64", "int64_contents", [-1, 1 << 40]),
        ("UINT16", "uint_contents", [1, 2]),
        ("UINT64", "uint64_contents", [1, 1 << 63]),
        ("FP32", "fp32_contents", [0.5, 2]),
        ("FP64", "fp64_contents", [0.1, 2]),
        ("BYTES", "bytes_contents", [b"a", b"bc"]),
    ],
)
def test_typed_contents_are_read(datatype, field, values):
    request = messages.message("ModelInferRequest")()
    request.inputs.add(name="x", datatype=datatype, shape=[2], contents={field: values})
    found = messages.read_tensors(request.inputs, request.raw_input_contents)["x"]
    np.testing.assert_array_equal(found, np.array(values, DTYPES[datatype]), strict=True)
