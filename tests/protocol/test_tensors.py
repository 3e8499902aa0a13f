import gzip
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from toolkit.errors import InputError
from toolkit.protocol import bodies, messages
from toolkit.protocol.tensors import DTYPES, TooLarge, from_raw, from_values

shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
numbers = st.sampled_from([own for own in DTYPES.values() if own != "str"]).flatmap(
    lambda dtype: arrays.arrays(
        dtype, shapes, elements={"allow_nan": False, "allow_infinity": False}
    )
)
texts = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1).map(
    np.array
)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
)
datatypes = st.sampled_from(list(DTYPES)) | anything
sizes = st.lists(st.integers(-1, 4) | st.integers(), max_size=10) | anything


def assert_same(found, sent):
    assert (found.shape, found.dtype.kind) == (sent.shape, sent.dtype.kind)
    np.testing.assert_array_equal(found, sent)


@given(st.lists(st.tuples(numbers | texts, st.booleans()), max_size=3))
def test_any_tensors_survive_http_in_any_mix_of_forms(drawn):
    sent = {f"t{at}": array for at, (array, _) in enumerate(drawn)}
    binary = {f"t{at}" for at, (_, is_binary) in enumerate(drawn) if is_binary}
    body, headers = bodies.write_body({}, "inputs", sent, binary)
    _, found = bodies.read_body(body, headers.get(bodies.JSON_LENGTH), "inputs")
    for name, array in sent.items():
        assert_same(found[name], array)


@given(numbers | texts)
def test_any_tensor_survives_grpc(array):
    request = messages.message("ModelInferRequest")()
    messages.write_tensors({"x": array}, request.inputs, request.raw_input_contents)
    request = request.FromString(request.SerializeToString())
    assert_same(messages.read_tensors(request.inputs, request.raw_input_contents)["x"], array)


@given(numbers.filter(lambda own: own.size))
def test_nested_data_is_read_as_numpy_reads_it(array):
    datatype = next(name for name, dtype in DTYPES.items() if dtype == array.dtype.name)
    assert_same(from_values("x", datatype, list(array.shape), array.tolist()), array)


@given(datatypes, sizes, anything, st.binary(max_size=40))
def test_anything_else_is_a_tensor_of_its_shape_or_a_named_fault(datatype, shape, data, raw):
    for read, content in ((from_values, data), (from_raw, raw)):
        try:
            assert list(read("x", datatype, shape, content).shape) == shape
        except InputError as error:
            assert "'x'" in error.message


@given(
    st.fixed_dictionaries({"inputs": anything}),
    st.binary(max_size=8),
    st.none() | st.text(max_size=3),
)
def test_any_body_is_read_or_refused(document, tail, length):
    with suppress(InputError):
        assert bodies.read_body(json.dumps(document).encode() + tail, length, "inputs")[1] == {}


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "phrase"),
    [
        ("FP32", [2], [1], "1 values"),
        ("FP32", [2, 3], [[1, 2], [3, 4], [5, 6]], r"nested as \[3, 2\]"),
        ("FP32", [3], [[1, 2], [3]], "different lengths"),
        ("FP32", [1], ["1"], "not FP32"),
        ("FP32", [1], [None], "not FP32"),
        ("FP16", [1], [1e9], "out of range"),
        ("INT64", [1], [1.5], "not INT64"),
        ("INT64", [1], [True], "not INT64"),
        ("UINT8", [1], [-1], "out of range"),
        ("FP32", [1 << 20, 1 << 20], [], "over the limit"),
        ("FP32", [0, 1 << 62], [], "over the limit"),
        ("FP32", [1], [[[[[[[[[[1]]]]]]]]]], "deeper"),
        ("BYTES", [100_001], ["x" * 100_000, *[""] * 100_000], "padded"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_each_fault_is_named(datatype, shape, data, phrase):
    with pytest.raises(InputError, match=phrase):
        from_values("x", datatype, shape, data)


def test_a_body_is_limited_after_decompression():
    assert bodies.decompress(gzip.compress(bytes(100)), "gzip", 100) == bytes(100)
    with pytest.raises(TooLarge):
        bodies.decompress(gzip.compress(bytes(101)), "gzip", 100)
