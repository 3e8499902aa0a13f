import os
from contextlib import closing

import numpy as np
import pytest

from toolkit.execution.shared_memory import SharedBuffer


@pytest.fixture
def ends():
    with (
        closing(SharedBuffer.create()) as writer,
        closing(SharedBuffer.attach(os.dup(writer.fileno()))) as reader,
    ):
        yield writer, reader


@pytest.mark.parametrize(
    "sent",
    [
        np.array(7),
        np.zeros((0, 3), np.float32),
        np.arange(6.0).reshape(2, 3).T,
        np.array([True, False]),
        np.array(["a", "longer"]),
    ],
)
def test_a_tensor_arrives_as_it_was_sent(ends, sent):
    writer, reader = ends
    message, (batch,) = reader.read(writer.write("hello", [[{"x": sent}]]), copy=False)
    assert message == "hello"
    np.testing.assert_array_equal(batch["x"], sent, strict=True)


def test_a_group_is_concatenated_without_cutting_its_texts(ends):
    writer, reader = ends
    group = [{"x": np.array(["a"])}, {"x": np.array(["longer", "b"], object)}]
    _, batches = reader.read(writer.write(None, [group, group[:1]]), copy=False)
    assert [batch["x"].tolist() for batch in batches] == [["a", "longer", "b"], ["a"]]


def test_the_buffer_grows_and_a_copy_outlives_the_next_write(ends):
    writer, reader = ends
    _, (small,) = reader.read(writer.write(None, [[{"x": np.ones(3)}]]), copy=True)
    _, (large,) = reader.read(writer.write(None, [[{"x": np.full(1 << 18, 2.0)}]]), copy=True)
    assert (small["x"].sum(), large["x"].sum()) == (3, 1 << 19)
