from types import SimpleNamespace

from toolkit.backends import BACKENDS
from toolkit.tuning.memory import groups_within, memory_for, room_beside

FLOAT, INT8 = (SimpleNamespace(size_bytes=size) for size in (1.63e9, 0.42e9))
ONNXRUNTIME, OPENVINO = BACKENDS["onnxruntime"], BACKENDS["openvino"]


def test_groups_keep_their_order_and_their_limits():
    assert list(groups_within([3, 3, 9, 1, 1, 1], float, 6, 2)) == [[3, 3], [9], [1, 1], [1]]


def test_with_no_candidates_the_reference_is_still_timed():
    assert list(groups_within([], float, 6, 2)) == [[]]


def test_the_estimates_cover_what_bart_large_takes():
    assert 2.25e9 < memory_for(FLOAT, FLOAT, ONNXRUNTIME) < room_beside(FLOAT, ONNXRUNTIME)
    assert room_beside(FLOAT, ONNXRUNTIME) < 4.78e9 < memory_for(INT8, FLOAT, OPENVINO)
